import shutil
import subprocess
import sys

import pytest

from tests.helpers.harness import ROOT


@pytest.fixture(scope="session")
def wheel_env_vars(tmp_path_factory):
    """Install the wheel, and return the variables that make a process import it."""
    source, site = (tmp_path_factory.mktemp(name) for name in ("source", "site"))
    for name in ("ipd", "sweep", "dashboards", "infra"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", site / "site-packages"]
    subprocess.run([*command, source], check=True)
    return {"PYTHONPATH": str(site / "site-packages")}
