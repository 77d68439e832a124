"""The illuminant estimator (a prior, a likelihood and a point estimate) and its JSON format."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.chroma_filter import ChromaFilter, compute_histogram_spectra
from ipd.illuminant.colorimetry import DATA_DIRECTORY
from ipd.illuminant.grid import ChromaticityGrid, get_grid
from ipd.illuminant.likelihood import Likelihood
from ipd.illuminant.prior import Prior
from ipd.illuminant.sampling import SceneView, sample_points
from ipd.illuminant.settings import ImageKind, PointEstimate, ResolutionSettings, SamplingSettings
from ipd.illuminant.surfaces import SurfaceModel, load_nickerson_model

FORMAT_VERSION = 2
"""The version that is written. It adds the filter, the median and rendered photos to version 1."""
_READABLE_VERSIONS = (1, FORMAT_VERSION)
NOMINAL_COVERAGE = 0.9
MAX_FILE_BYTES = 5_000_000
_MAX_LIKELIHOOD_EXPONENT = 1000
SHIPPED_PRIOR_PATHS: dict[ImageKind, Path] = {
    "raw": DATA_DIRECTORY / "prior.json",
    "rendered": DATA_DIRECTORY / "rendered-prior.json",
}


def compute_paper_log_likelihoods(
    views: Sequence[SceneView],
    sampling: SamplingSettings,
    surfaces: SurfaceModel,
    grid: ChromaticityGrid,
) -> np.ndarray:
    """Compute the paper's log-likelihoods, which do not depend on the illuminant prior.

    Returns:
        Float32 tables of shape (views, draws, nodes), with a single draw if `sampling.pooled`. Each
        row is shifted so that its maximum over the feasible nodes is 0.
    """
    # Training imports this module to sample lights, and must work without threadpoolctl.
    from threadpoolctl import threadpool_limits

    draw_count = 1 if sampling.pooled else sampling.draws
    tables = np.empty((len(views), draw_count, len(grid.uv)), np.float32)
    # The matrix products are small, and on a busy machine BLAS threads can wait for minutes.
    with threadpool_limits(1):
        likelihood = Likelihood(grid.uv, surfaces, sampling.noise)
        for view, table in zip(views, tables, strict=True):
            for points, row in zip(sample_points(view, sampling), table, strict=True):
                log_likelihoods = likelihood(points, sampling.points)
                row[:] = log_likelihoods - log_likelihoods[: grid.feasible_count].max()
    return tables


@dataclass(frozen=True, eq=False)
class Estimator:
    """A Bayesian estimator of a scene's illuminant. A prior's JSON file holds one of these."""

    prior: Prior
    loss: PointEstimate = "map"
    likelihood_exponent: float = 1.0
    """The power to which the likelihood is raised for a posterior mean or median."""
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    resolution: ResolutionSettings = field(default_factory=ResolutionSettings)
    surfaces: SurfaceModel = field(default_factory=load_nickerson_model)
    metadata: dict[str, Any] = field(default_factory=dict)
    """A description of the training data and the errors. Estimates do not depend on it."""
    chroma_filter: ChromaFilter | None = None
    """The learned likelihood. If it is set, `sampling` and `surfaces` are ignored."""
    kind: ImageKind = "raw"
    credible_mass: float = NOMINAL_COVERAGE
    """The posterior mass whose credible region covers the true light 90% of the time."""

    @property
    def grid(self) -> ChromaticityGrid:
        return get_grid(self.resolution.grid_step, learned=self.chroma_filter is not None)

    def compute_log_likelihoods(self, views: Sequence[SceneView]) -> np.ndarray:
        """Compute the float32 tables (views, draws, nodes) that the other methods take."""
        if self.chroma_filter:
            spectra = compute_histogram_spectra(views)
            return self.chroma_filter.compute_log_likelihoods(spectra, self.grid)
        return compute_paper_log_likelihoods(views, self.sampling, self.surfaces, self.grid)

    def estimate_uv(self, tables: np.ndarray) -> np.ndarray:
        """Estimate each view's illuminant in u′v′ (views, 2), as the mean over its draws."""
        rows = tables.reshape(-1, tables.shape[-1])
        log_prior = self.prior.compute_log_density(self.grid.uv)
        if self.loss == "map":
            estimates = self.grid.find_modes(rows, log_prior)
        else:
            estimates = self.grid.compute_centres(
                rows, log_prior, self.likelihood_exponent, median=self.loss == "median"
            )
        return estimates.reshape(len(tables), -1, 2).mean(axis=1)

    def compute_posterior(self, table: np.ndarray) -> np.ndarray:
        """Compute each feasible node's probability, averaged over the draws in one view's table."""
        log_prior = self.prior.compute_log_density(self.grid.uv)
        posterior = self.grid.compute_posterior(table, log_prior, self.likelihood_exponent)
        return (posterior / posterior.sum(axis=1, keepdims=True)).mean(axis=0, dtype=float)

    def to_json(self) -> str:
        """Serialise to the current format, with one top-level key per line."""
        likelihood: dict[str, Any] = (
            {"filter": self.chroma_filter.weights.tolist()}
            if self.chroma_filter
            else {"sampling": self.sampling.to_dict(), "surfaces": self.surfaces.to_dict()}
        )
        document = {
            "format": FORMAT_VERSION,
            "kind": self.kind,
            **self.prior.to_dict(),
            "loss": self.loss,
            "evidence": self.likelihood_exponent,
            "mass": self.credible_mass,
            "resolution": self.resolution.to_dict(),
            "about": self.metadata,
            **likelihood,
        }
        lines = (
            f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}"
            for key, value in document.items()
        )
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse a prior of format 1 or 2.

        Only `format`, `mean` and `covariance` are required. The defaults are the paper's model.

        Raises:
            InputError: If `text` is not a valid prior.
        """
        try:
            return cls._from_document(json.loads(text))
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"not an illuminant prior: the key {error} is missing") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"not an illuminant prior ({error})") from None

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> Self:
        if document["format"] not in _READABLE_VERSIONS:
            raise InputError(
                f"unsupported format {document['format']!r}: "
                f"this release reads formats 1 and {FORMAT_VERSION}"
            )
        loss, kind = document.get("loss", "map"), document.get("kind", "raw")
        exponent = float(document.get("evidence", 1))
        credible_mass = float(document.get("mass", NOMINAL_COVERAGE))
        if loss not in get_args(PointEstimate):
            raise InputError(f"loss: expected map, mean or median, got {loss!r}")
        if kind not in get_args(ImageKind):
            raise InputError(f"kind: expected raw or rendered, got {kind!r}")
        if not 0 < exponent <= _MAX_LIKELIHOOD_EXPONENT:
            raise InputError(
                f"evidence: expected a number above 0 and at most {_MAX_LIKELIHOOD_EXPONENT}, "
                f"got {exponent:g}"
            )
        if not 0 < credible_mass < 1:
            raise InputError(f"mass: expected a number between 0 and 1, got {credible_mass:g}")
        has_filter, has_surfaces = "filter" in document, "surfaces" in document
        return cls(
            prior=Prior.from_dict(document),
            loss=loss,
            likelihood_exponent=exponent,
            sampling=SamplingSettings.from_dict(document.get("sampling", {})),
            resolution=ResolutionSettings.from_dict(document.get("resolution", {})),
            surfaces=(
                SurfaceModel.from_dict(document["surfaces"])
                if has_surfaces
                else load_nickerson_model()
            ),
            metadata=dict(document.get("about", {})),
            chroma_filter=ChromaFilter.from_list(document["filter"]) if has_filter else None,
            kind=kind,
            credible_mass=credible_mass,
        )

    @classmethod
    def load(cls, path: Path = SHIPPED_PRIOR_PATHS["raw"]) -> Self:
        """Load a prior's JSON file, by default the shipped prior for raw images.

        Raises:
            InputError: If the file is unreadable, larger than 5 MB or not a valid prior.
        """
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise InputError(
                    f"the file exceeds the size limit of {MAX_FILE_BYTES // 10**6} MB for a prior"
                )
            return cls.from_json(path.read_text(encoding="utf-8-sig"))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: cannot read the prior ({error})") from error


@functools.cache
def load_shipped_estimator(kind: ImageKind) -> Estimator:
    """Load and cache the estimator that ships with the package for images of `kind`."""
    return Estimator.load(SHIPPED_PRIOR_PATHS[kind])
