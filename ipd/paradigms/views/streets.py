"""Towns with vehicles, people and street furniture, under a sky and two suns."""

import numpy as np

from ipd.paradigms.geometry import Mesh, make_quads, merge_meshes, normalise_vectors
from ipd.paradigms.outdoors import sample_sky_radiance, sample_sun_directions, sample_town_camera
from ipd.paradigms.towns import SurfaceType, sample_town
from ipd.paradigms.views import lights
from ipd.paradigms.views.assets import AssetSampler, SceneObject, ViewScene
from ipd.paradigms.views.encoding import SurfaceClass
from ipd.paradigms.views.furniture import FurnitureItem

SURFACE_CLASSES = {
    SurfaceType.GROUND: SurfaceClass.GROUND,
    SurfaceType.WALL: SurfaceClass.FACADE,
    SurfaceType.WINDOWS: SurfaceClass.WINDOW,
    SurfaceType.ROOF: SurfaceClass.ROOF,
    SurfaceType.FOLIAGE: SurfaceClass.FOLIAGE,
    SurfaceType.CLUTTER: SurfaceClass.OBJECT,
}


def _is_outdoor_item(item: FurnitureItem) -> bool:
    return item.category in ("Exterior", "Vehicles", "Characters") and max(item.size_m) > 1


def _sample_window_surrounds(rng: np.random.Generator, windows: Mesh) -> Mesh:
    """Return lintels, sills and sometimes jambs that project from the quads of `windows`."""
    corners = windows.vertices.reshape(-1, 4, 3)
    centres = corners.mean(axis=1)
    across, up = ((corners[:, index] - corners[:, 0]) / 2 for index in (1, 2))
    outward = rng.uniform(0.15, 0.9) * normalise_vectors(np.cross(across, up))
    quads = [make_quads(centres + sign * up, 1.3 * across, outward) for sign in (-1, 1)]
    if rng.random() < 0.5:
        quads += [make_quads(centres + sign * across, up, outward) for sign in (-1, 1)]
    return merge_meshes(quads)


def sample_street(rng: np.random.Generator, assets: AssetSampler, view_px: int) -> ViewScene:
    plaza_radius_m = rng.uniform(12, 55)
    objects: list[SceneObject] = []
    for surface_type, mesh in sample_town(rng, plaza_radius_m):
        if surface_type == SurfaceType.WINDOWS and len(mesh.faces) and rng.random() < 0.6:
            facade = objects.pop()  # `sample_town` lists a building's walls before its windows
            parts = [merge_meshes([*facade.parts, _sample_window_surrounds(rng, mesh)])]
            objects.append(facade._replace(parts=parts))
        objects.append(SceneObject([mesh], SURFACE_CLASSES[surface_type]))
    for _ in range(rng.integers(4, 20)):
        position = np.r_[rng.uniform([-0.7, -0.3], [0.7, 1]) * plaza_radius_m, 0]
        item = assets.sample_object(_is_outdoor_item, rng.uniform(1, 4))
        objects.append(item.transform(position, rng.uniform(0, 7)))
    camera = sample_town_camera(rng, plaza_radius_m, view_px)
    suns = [lights.create_distant_light(sun, 0.006) for sun in sample_sun_directions(rng, 2)]
    sky_light = lights.create_sky_light(assets.sample_sky() ** 0.5, has_ground=True)
    sky_radiance = sample_sky_radiance(rng, camera.get_direction_image(), rng.uniform(0, 1.2))
    return ViewScene(objects, camera, [sky_light, *suns], 1.5 * sky_radiance)
