"""No GPL library is installed by default, or required by a registered model."""

import importlib.metadata
import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sweep.stages.decomposition import promotion as decomposer_promotion
from sweep.stages.illuminant import promotion as illuminant_promotion

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
GPL_LICENCE = re.compile(r"\bA?GPL|GNU (Affero )?General Public")
GPL_LIBRARY = re.compile(r"\blib(x26[45]|xvidcore|postproc|fftw3|gsl|readline|jbig|imagequant)\b")


def collect_distributions(requirements):
    """Return `requirements` and their dependencies, as installed distributions by name."""
    distributions, visited = {}, set()
    pending = [(text, "") for text in requirements]
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        name = canonicalize_name(requirement.name)
        if name not in distributions:
            distributions[name] = importlib.metadata.distribution(name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += [(text, extra) for text in distributions[name].requires or ()]
    return distributions


def find_gpl_distributions(requirements):
    """Return the distributions that declare a GPL licence, or that bundle a known GPL library."""
    names = []
    for name, distribution in collect_distributions(requirements).items():
        metadata = distribution.metadata
        licences = metadata.get_all("License-Expression", []) + metadata.get_all("Classifier", [])
        files = distribution.read_text("RECORD") or ""
        if GPL_LICENCE.search(" ".join(licences)) or GPL_LIBRARY.search(files):
            names.append(name)
    return names


def test_only_the_heic_extra_has_a_gpl_library():
    model_requirements = [*decomposer_promotion.REQUIREMENTS, *illuminant_promotion.REQUIREMENTS]
    assert find_gpl_distributions([*PROJECT["dependencies"], *model_requirements]) == []
    assert find_gpl_distributions(PROJECT["optional-dependencies"]["heic"]) == ["pillow-heif"]
