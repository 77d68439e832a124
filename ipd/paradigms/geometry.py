"""Triangle meshes: primitives, random objects and rooms. The z axis points up."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation


class Mesh(NamedTuple):
    vertices: np.ndarray
    """(V, 3) positions."""
    faces: np.ndarray
    """(F, 3) vertex indices."""
    uv: np.ndarray
    """(V, 2) texture coordinates, in scene units."""

    @classmethod
    def from_vertices(cls, vertices: np.ndarray, faces: np.ndarray) -> "Mesh":
        """Return a compact mesh whose texture coordinates are its x and y."""
        positions = vertices.astype(np.float32)
        return cls(positions, faces.astype(np.int32), positions[:, :2])

    def transform(self, translation: np.ndarray, yaw_rad: float = 0.0) -> "Mesh":
        """Return a copy that is rotated about the z axis and then translated."""
        cos, sin = np.cos(yaw_rad), np.sin(yaw_rad)
        return self._replace(
            vertices=self.vertices @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]] + translation
        )


def normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return float32 unit vectors along the last axis."""
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None]
    return (vectors / (lengths + 1e-9)).astype(np.float32)


def make_grid_mesh(points: np.ndarray) -> Mesh:
    """Triangulate a (rows, columns, 3) grid of points."""
    row_count, column_count = points.shape[:2]
    top_left = np.arange(row_count * column_count).reshape(row_count, -1)[:-1, :-1].ravel()
    bottom_left = top_left + column_count
    faces = np.r_[
        np.c_[top_left, top_left + 1, bottom_left],
        np.c_[top_left + 1, bottom_left + 1, bottom_left],
    ]
    spacings = [
        np.linalg.norm(np.diff(points, axis=axis), axis=2).mean(axis=1 - axis) for axis in (0, 1)
    ]
    arc_lengths = [np.r_[0, spacing.cumsum()] for spacing in spacings]
    uv = np.stack(np.meshgrid(*arc_lengths, indexing="ij"), axis=-1)
    return Mesh(points.reshape(-1, 3), faces, uv.reshape(-1, 2))


def merge_meshes(meshes: list[Mesh]) -> Mesh:
    offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    return Mesh(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]),
        np.concatenate([mesh.uv for mesh in meshes]),
    )


def make_quads(centres: np.ndarray, half_edge_u: np.ndarray, half_edge_v: np.ndarray) -> Mesh:
    """Return parallelograms around (N, 3) `centres`. The half-edges are (3,) or (N, 3) vectors."""
    signs = ((-1, -1), (1, -1), (-1, 1), (1, 1))
    corners = np.stack([centres + u * half_edge_u + v * half_edge_v for u, v in signs], 1)
    faces = 4 * np.arange(len(centres))[:, None, None] + [[0, 1, 2], [1, 3, 2]]
    vertices = corners.reshape(-1, 3)
    return Mesh(vertices, faces.reshape(-1, 3), vertices @ [[1, 0.3], [1, -0.3], [0, 1]])


def make_ground_plane(half_width: float) -> Mesh:
    """Return a square at z = 0 that is centred on the origin."""
    return make_quads(np.zeros((1, 3)), np.array([half_width, 0, 0]), np.array([0, half_width, 0]))


def _make_box_faces(half_size: np.ndarray) -> list[Mesh]:
    """Return the six faces of a box, in the order -x, +x, -y, +y, -z, +z."""
    square = np.stack(np.meshgrid([-1.0, 1.0], [-1.0, 1.0]), axis=-1)
    return [
        make_grid_mesh(np.insert(square, axis, sign, axis=2) * half_size)
        for axis in range(3)
        for sign in (-1, 1)
    ]


def make_box(half_size: np.ndarray) -> Mesh:
    """Return an axis-aligned box that is centred on the origin."""
    return merge_meshes(_make_box_faces(half_size))


def make_room_walls(half_size: np.ndarray) -> list[Mesh]:
    """Return the floor, the back wall, both side walls, the ceiling and the front wall."""
    faces, offset = _make_box_faces(half_size), np.array([0, 0, half_size[2]])
    return [faces[i]._replace(vertices=faces[i].vertices + offset) for i in (4, 3, 0, 1, 5, 2)]


def sample_waves(
    rng: np.random.Generator, points: np.ndarray, frequency: np.ndarray | float
) -> np.ndarray:
    """Return the mean of five random plane waves at (..., 3) `points`, in [-1, 1]."""
    wave_vectors = rng.normal(size=(5, 3)) * frequency
    return np.sin(points @ wave_vectors.T + rng.uniform(0, 7, 5)).mean(axis=-1)


def sample_object(rng: np.random.Generator, half_size: np.ndarray) -> Mesh:
    """Return a random object that approximately fills the box from -half_size to half_size."""
    axial, azimuth_rad = np.meshgrid(np.linspace(-1, 1, 25), np.linspace(-np.pi, np.pi, 33))
    kind = rng.choice(
        ["box", "slats", "superellipsoid", "blob", "revolved", "torus", "cloth"],
        p=np.array([9, 2, 3, 2, 2, 1, 2]) / 21,
    )
    if kind == "box":
        return make_box(half_size)
    if kind == "slats":
        count, extent = rng.integers(2, 7), half_size * np.eye(3)[rng.integers(3)]
        slat = make_box(half_size - extent + extent * rng.uniform(0.1, 0.95) / count)
        offsets = [extent * fraction for fraction in np.linspace(-1, 1, count)]
        return merge_meshes([slat._replace(vertices=slat.vertices + offset) for offset in offsets])
    if kind == "cloth":
        points = np.stack([axial, 0 * axial, azimuth_rad / np.pi], axis=-1)
        folds = sample_waves(rng, points, rng.permutation([8, 2, 2]))
        points[..., 1] = folds * rng.uniform(0.05, 0.3) / half_size[1]
        return make_grid_mesh(points * half_size * [1.5, half_size.max(), 1.5])
    if kind == "revolved":
        radius = 0.7 + rng.uniform(0, 0.3) * np.sin(axial * rng.uniform(1, 7) + rng.uniform(0, 7))
        height = axial
    elif kind == "torus":
        tube_radius = rng.uniform(0.08, 0.35)
        radius = 1 - tube_radius + tube_radius * np.cos(axial * np.pi)
        height = tube_radius * np.sin(axial * np.pi)
    else:
        radius, height = np.cos(axial * np.pi / 2).clip(1e-3), np.sin(axial * np.pi / 2)
    points = np.stack([radius * np.cos(azimuth_rad), radius * np.sin(azimuth_rad), height], axis=-1)
    if kind == "superellipsoid":
        exponent = int(rng.choice([2, 3, 5, 10]))
        points /= np.linalg.norm(points, ord=exponent, axis=-1, keepdims=True)
    if kind == "blob":
        amplitude = rng.uniform(0.2, 0.6)
        points *= 1 + amplitude * sample_waves(rng, points, rng.uniform(1.5, 5))[..., None]
    return make_grid_mesh(points * half_size)


def sample_displaced_sphere(rng: np.random.Generator, half_size: np.ndarray) -> Mesh:
    """Return a sphere with lobes, concavities and creases, like a stone or a statue."""
    latitude, longitude = np.meshgrid(np.linspace(-1.57, 1.57, 70), np.linspace(-np.pi, np.pi, 120))
    ring_radius = np.cos(latitude)
    sphere = np.dstack(
        [ring_radius * np.cos(longitude), ring_radius * np.sin(longitude), np.sin(latitude)]
    )
    radius = 1 + rng.uniform(0.2, 0.7) * sample_waves(rng, sphere, 2.0)
    for frequency, max_amplitude in ((4.0, 0.4), (9.0, 0.15)):
        amplitude = rng.uniform(0, max_amplitude)
        waves = sample_waves(rng, sphere, frequency * rng.uniform(0.3, 1.5, 3))
        radius += amplitude * np.abs(waves)
    return make_grid_mesh(sphere * radius[..., None] * half_size)


def sample_room_objects(
    rng: np.random.Generator, count: int, room_half_size: np.ndarray
) -> list[Mesh]:
    """Return objects at y > -1 in a room, each on the floor, against a wall or in mid-air."""
    half_width, half_depth = room_half_size[:2]
    objects = []
    for _ in range(count):
        half_size = np.exp(rng.uniform(np.log(0.12), np.log(0.85)) + rng.normal(0, 0.3, 3))
        if rng.random() < 0.35:  # a plate or a rod
            half_size[rng.integers(3, size=rng.integers(1, 3))] = rng.uniform(0.01, 0.07)
        mesh = sample_object(rng, half_size)
        rotations = [
            Rotation.identity(),
            Rotation.from_euler("z", rng.uniform(0, 7)),
            Rotation.random(rng=rng),
        ]
        vertices = rotations[rng.choice(3, p=[0.45, 0.35, 0.2])].apply(mesh.vertices)
        position = rng.uniform([-half_width, -1, 0], [half_width, half_depth, 2.2])
        support = rng.choice(["floor", "back", "side", "none"], p=[0.45, 0.25, 0.15, 0.15])
        if support == "floor":
            position[2] = -vertices[:, 2].min()
        elif support == "back":
            position[1] = half_depth - vertices[:, 1].max()
        elif support == "side":
            position[0] = np.sign(position[0]) * (half_width - vertices[:, 0].max())
        objects.append(mesh._replace(vertices=vertices + position))
    return objects
