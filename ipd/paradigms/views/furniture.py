"""Sweet Home 3D furniture libraries (`.sh3f`): zip archives of OBJ models with a catalogue."""

import functools
import io
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ipd.errors import InputError
from ipd.paradigms.geometry import Mesh, normalise_vectors

CATALOGUE_NAME = "PluginFurnitureCatalog.properties"
EXCLUDED_CREATORS = ("Jay-Artist",)
"""The author of the kitchen and of a living room that rendering benchmarks often contain. A model
that was trained on their furniture could not be evaluated on those scenes."""
MAX_MODEL_BYTES = 3_000_000
"""Larger OBJ files are skipped, since they would dominate the time to build a scene."""
MIN_SMOOTH_COSINE = 0.85
_PROPERTY = re.compile(r"^(\w+)#(\d+)=(.*?)\s*$", re.MULTILINE)
_OBJ_FACE = re.compile(rb"\n\s*f\s")
_Y_UP_TO_Z_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


@dataclass(frozen=True)
class FurnitureItem:
    """One entry of a catalogue."""

    library: Path
    member: str
    """The OBJ file's name in the archive."""
    category: str
    creator: str
    size_m: tuple[float, ...]
    """The width, depth and height."""
    elevation_m: float
    """The height of its base above the floor, if it hangs on a wall or stands on furniture."""
    top_m: float | None
    """The height of a surface on which other items can stand."""
    rotation: tuple[float, ...]
    """The row-major 3×3 matrix that orients the OBJ file's model."""


def _create_item(library: Path, entry: dict[str, str]) -> FurnitureItem:
    top_m = float(entry.get("dropOnTopElevation", 0)) / 100
    return FurnitureItem(
        library,
        entry["model"].lstrip("/"),
        entry["category"],
        entry.get("creator", ""),
        tuple(float(entry[name]) / 100 for name in ("width", "depth", "height")),
        float(entry.get("elevation", 0)) / 100,
        top_m if top_m > 0 else None,
        tuple(map(float, entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split())),
    )


@functools.cache
def read_catalogue(library: Path) -> tuple[FurnitureItem, ...]:
    """Return the usable items of `library`, or raise InputError if it is invalid."""
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    try:
        with zipfile.ZipFile(library) as archive:
            for key, number, value in _PROPERTY.findall(
                archive.read(CATALOGUE_NAME).decode("latin-1")
            ):
                entries[number][key] = value
            items = [_create_item(library, entry) for entry in entries.values() if "model" in entry]
            usable_items = tuple(
                item
                for item in items
                if item.member.lower().endswith(".obj")
                and archive.getinfo(item.member).file_size <= MAX_MODEL_BYTES
                and not any(creator in item.creator for creator in EXCLUDED_CREATORS)
            )
            # Reading verifies each checksum. Parsing every model would take 30 times as long.
            for item in usable_items:
                if not _OBJ_FACE.search(archive.read(item.member)):
                    raise ValueError(f"{item.member} has no face")
            return usable_items
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        raise InputError(
            f"{library}: cannot read the file as a Sweet Home 3D furniture library ({error})"
        ) from error


def list_items(libraries: Sequence[Path]) -> list[FurnitureItem]:
    return [item for library in libraries for item in read_catalogue(library)]


def find_libraries(directory: Path) -> list[Path]:
    """Return the libraries under `directory`, or raise InputError if they have no usable item."""
    libraries = sorted(directory.rglob("*.sh3f", case_sensitive=False))
    if not list_items(libraries):
        raise InputError(
            f"{directory}: expected Sweet Home 3D furniture libraries (.sh3f) with OBJ models. "
            "Debian's sweethome3d-furniture installs them in /usr/share/sweethome3d/furniture."
        )
    return libraries


def _split_at_creases(mesh: Mesh) -> Mesh:
    """Give separate vertices to the faces at a crease, so that smooth shading leaves them flat."""
    corners = mesh.vertices[mesh.faces]
    face_normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    face_normals = normalise_vectors(1e6 * face_normals)  # the areas are tiny in square metres
    vertex_normals = np.zeros_like(mesh.vertices)
    np.add.at(vertex_normals, mesh.faces, face_normals[:, None])
    cosines = np.einsum("fci,fi->fc", normalise_vectors(vertex_normals)[mesh.faces], face_normals)
    is_creased = cosines.min(axis=1) < MIN_SMOOTH_COSINE
    faces = mesh.faces.copy()
    faces[is_creased] = len(mesh.vertices) + np.arange(3 * is_creased.sum()).reshape(-1, 3)
    return Mesh.from_vertices(np.r_[mesh.vertices, corners[is_creased].reshape(-1, 3)], faces)


def _parse_model(item: FurnitureItem) -> tuple[Mesh, ...]:
    import trimesh

    with zipfile.ZipFile(item.library) as archive:
        file = io.BytesIO(archive.read(item.member))
    scene = trimesh.load_scene(file, "obj", skip_materials=True, process=False)
    parts = [part for part in scene.geometry.values() if isinstance(part, trimesh.Trimesh)]
    for part in parts:
        part.merge_vertices(merge_tex=True)  # otherwise the seams of its textures would be creases
    rotation = _Y_UP_TO_Z_UP @ np.reshape(item.rotation, (3, 3))
    positions = [part.vertices @ rotation.T for part in parts]
    points = np.concatenate(positions)
    low, extent = points.min(axis=0), np.ptp(points, axis=0) + 1e-9
    meshes = (
        Mesh.from_vertices(((vertices - low) / extent - [0.5, 0.5, 0]) * item.size_m, part.faces)
        for vertices, part in zip(positions, parts, strict=True)
    )
    return tuple(map(_split_at_creases, meshes))


@functools.lru_cache(maxsize=1024)
def load_parts(item: FurnitureItem) -> tuple[Mesh, ...]:
    """Return one mesh for each material. The item stands on the origin and faces −y.

    Raises:
        InputError: The item's OBJ file is invalid.
    """
    try:
        return _parse_model(item)
    except (IndexError, ValueError) as error:
        raise InputError(f"{item.library}: cannot read {item.member} ({error})") from error
