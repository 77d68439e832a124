"""A regular u′v′ grid on which likelihoods are computed once, and point estimates on that grid.

In this module a table is float32 log-likelihoods of shape (rows, nodes), with one row per draw, and
`log_prior` has shape (nodes,).
"""

import functools

import cv2
import numpy as np

from ipd.illuminant.colorimetry import D65_UV, compute_feasible_polygon

_STENCIL = np.array([(du, dv) for du in (-1, 0, 1) for dv in (-1, 0, 1)])
_BATCH_ROWS = 32  # Keeps the working set in the CPU cache.
_TRUST_REGION_CELLS = 1.5
_MIN_CURVATURE = 1e-4
MEDIAN_ITERATIONS = 8
MEDIAN_SMOOTHING_CELLS = 0.25
"""Added in quadrature to each distance, so that the median does not collapse onto a node."""
LEARNED_POLYGON_UV = np.array(
    [(0.15, 0.38), (0.23, 0.38), (0.35, 0.52), (0.31, 0.542), (0.2, 0.55), (0.15, 0.5)]
)
"""The vertices, anticlockwise, of the learned likelihood's feasible region. It extends beyond the
paper's towards yellow and green, to include some real lamps."""


def _build_difference_matrix() -> np.ndarray:
    """Build the (9, 5) central differences from the stencil to the derivatives u, v, uu, uv, vv."""
    du, dv = _STENCIL.T
    second_u, second_v = (3 * du**2 - 2) * (dv == 0), (3 * dv**2 - 2) * (du == 0)
    return np.stack(
        [du * (dv == 0) / 2, dv * (du == 0) / 2, second_u, du * dv / 4, second_v], axis=1
    )


class ChromaticityGrid:
    """Grid nodes that cover a convex polygon of feasible illuminants.

    Attributes:
        step: The node spacing in u′v′.
        uv: The nodes' chromaticities, shape (nodes, 2).
        feasible_count: The number of leading nodes that are inside the polygon. The remaining nodes
            are a margin where the likelihood's formula is also evaluated, so that finite
            differences are defined up to the boundary.
    """

    def __init__(self, step: float, vertices_uv: np.ndarray) -> None:
        self.step = step
        polygon = (vertices_uv - D65_UV) / step
        low, high = np.floor(polygon.min(axis=0)) - 4, np.ceil(polygon.max(axis=0)) + 4
        self._origin_uv = D65_UV + low * step
        cells = np.moveaxis(np.indices(tuple((high - low + 1).astype(int))), 0, -1)
        self._vertices = polygon - low
        self._edges = np.roll(self._vertices, -1, axis=0) - self._vertices
        is_inside = ~self._is_outside(cells[..., None, :] - self._vertices)
        is_near = cv2.dilate(is_inside.astype(np.uint8), np.ones((7, 7), np.uint8)) > 0
        node_cells = np.concatenate([cells[is_inside], cells[is_near & ~is_inside]])
        self.uv = self._origin_uv + node_cells * step
        self.feasible_count = int(is_inside.sum())
        self._node_cells = node_cells.astype(float)
        self._node_indices = np.zeros(is_inside.shape, int)
        self._node_indices[tuple(node_cells.T)] = np.arange(len(node_cells))
        self._difference_matrix = _build_difference_matrix()
        # The rows are (u′ − u′_D65, v′ − v′_D65, 1), so one product gives sums and total weight.
        self._homogeneous_offsets = np.c_[
            self.uv[: self.feasible_count] - D65_UV, np.ones(self.feasible_count)
        ].astype(np.float32)

    def _is_outside(self, offsets: np.ndarray) -> np.ndarray:
        """Test points against the polygon, given their offsets (..., vertices, 2) in cells."""
        return (self._edges[:, 0] * offsets[..., 1] < self._edges[:, 1] * offsets[..., 0]).any(-1)

    def find_modes(self, table: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
        """Find each row's feasible posterior mode in u′v′ (rows, 2), to sub-cell precision."""
        feasible_log_prior = log_prior[: self.feasible_count].astype(np.float32)
        best_nodes = [
            (table[row : row + _BATCH_ROWS, : self.feasible_count] + feasible_log_prior).argmax(1)
            for row in range(0, len(table), _BATCH_ROWS)
        ]
        position = self._node_cells[np.concatenate(best_nodes)]
        # The maximum of a narrow, oblique ridge can be more than one cell from the best node, so
        # the quadratic is fitted twice.
        for _ in range(2):
            centre = position.round()
            stencil_cells = centre.astype(int)[:, None] + _STENCIL
            nodes = self._node_indices[stencil_cells[..., 0], stencil_cells[..., 1]]
            log_posterior = np.take_along_axis(table, nodes, 1) + log_prior[nodes]
            update = self._maximise_quadratic(centre, log_posterior) - position
            position = position + update / np.maximum(
                1, np.abs(update).max(axis=1, keepdims=True) / _TRUST_REGION_CELLS
            )
        return self._origin_uv + position * self.step

    def _maximise_quadratic(self, centre: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the feasible maximum, in cells, of the quadratic fit to each 3×3 stencil."""
        grad_u, grad_v, h_uu, h_uv, h_vv = (values @ self._difference_matrix).T
        max_eigenvalue = (h_uu + h_vv) / 2 + np.hypot((h_uu - h_vv) / 2, h_uv)
        # Make the Hessian negative definite, so that the maximum is unique.
        damping = np.maximum(0, max_eigenvalue + _MIN_CURVATURE)
        h_uu, h_vv = h_uu - damping, h_vv - damping
        maximum = (
            centre
            + np.stack([h_uv * grad_v - h_vv * grad_u, h_uv * grad_u - h_uu * grad_v], 1)
            / (h_uu * h_vv - h_uv**2)[:, None]
        )
        offsets = maximum[:, None] - self._vertices
        is_outside = self._is_outside(offsets)
        if is_outside.any():
            # The constrained maximum is the nearest boundary point in the Hessian's metric.
            metric = -np.stack([h_uu, h_uv, h_uv, h_vv], axis=1)[is_outside].reshape(-1, 2, 2)
            offsets, weighted_edges = offsets[is_outside], self._edges @ metric
            fractions = (weighted_edges * offsets).sum(-1) / (weighted_edges * self._edges).sum(-1)
            corrections = fractions.clip(0, 1)[..., None] * self._edges - offsets
            nearest_edges = (corrections @ metric * corrections).sum(-1).argmin(axis=1)
            maximum[is_outside] += corrections[np.arange(len(corrections)), nearest_edges]
        return maximum

    def compute_posterior(
        self, table: np.ndarray, log_prior: np.ndarray, likelihood_exponent: float = 1.0
    ) -> np.ndarray:
        """Compute the posterior (rows, feasible nodes), scaled so that each row's maximum is 1."""
        logits = table[:, : self.feasible_count] * np.float32(likelihood_exponent)
        logits += log_prior[: self.feasible_count].astype(np.float32)
        logits -= logits.max(axis=1, keepdims=True)
        # The floor avoids subnormal numbers, which are slow.
        return np.exp(np.maximum(logits, -60, out=logits), out=logits)

    def compute_centres(
        self, table: np.ndarray, log_prior: np.ndarray, likelihood_exponent: float, *, median: bool
    ) -> np.ndarray:
        """Compute each row's posterior mean in u′v′, shape (rows, 2).

        If `median` is set, continue from the mean to the geometric median by Weiszfeld's algorithm.
        """
        u, v = self._homogeneous_offsets[:, :2].T.copy()
        smoothing = np.float32((MEDIAN_SMOOTHING_CELLS * self.step) ** 2)
        batches = []
        for row in range(0, len(table), _BATCH_ROWS):
            posterior = self.compute_posterior(
                table[row : row + _BATCH_ROWS], log_prior, likelihood_exponent
            )
            sums = posterior @ self._homogeneous_offsets
            for _ in range(MEDIAN_ITERATIONS if median else 0):
                centre = sums[:, :2] / sums[:, 2:]
                squared_distances = (u - centre[:, :1]) ** 2 + (v - centre[:, 1:]) ** 2 + smoothing
                sums = (posterior / np.sqrt(squared_distances)) @ self._homogeneous_offsets
            batches.append(sums[:, :2].astype(float) / sums[:, 2:])
        return D65_UV + np.concatenate(batches)


@functools.cache
def get_grid(step: float, *, learned: bool = False) -> ChromaticityGrid:
    """Return the cached grid for the learned likelihood, or by default for the paper's.

    In the paper's model a light is feasible if its daylight-basis spectrum has no negative power.
    """
    return ChromaticityGrid(step, LEARNED_POLYGON_UV if learned else compute_feasible_polygon())
