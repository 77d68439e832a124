"""Tests of rendering views, and of composing and training on them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ipd.errors import InputError
from ipd.images import GAMMA
from ipd.paradigms.geometry import make_box, make_ground_plane
from ipd.paradigms.settings import VIEW_FAMILIES, Paradigm
from ipd.paradigms.shards import (
    ShardSources,
    check_shard_requirements,
    check_sources_used,
    make_shard,
    plan_shards,
)
from ipd.paradigms.tracing import PinholeCamera
from ipd.paradigms.views import encoding
from ipd.paradigms.views.assets import SceneObject, ViewScene
from ipd.paradigms.views.encoding import SurfaceClass
from ipd.paradigms.views.lights import create_distant_light
from ipd.paradigms.views.renderer import render_view
from ipd.training.dictionaries import get_sample_shape
from ipd.training.views.composition import ViewBatch, compose_views
from ipd.training.views.development import DEVELOPMENT_RANGES, develop_layers
from ipd.training.views.materials import MATERIAL_CHANNELS
from tests.helpers.view_assets import write_library, write_sky
from tests.integration.ipd.test_shard_generation import require_mitsuba

VIEW_PX = 64
VIEW_RECIPE = {
    "network.tile_px": 64,
    "paradigm.mixture": {"paper": 1, "object_views": 1, "ground_views": 1},
    "paradigm.views": {"count": 2, "patterns": {"count": 4}, "tracing": {"samples": 1}},
    "paradigm.views.development": 1,
    "paradigm.camera": {"noise": 0.01, "exposure": 0.3, "in_albedo": True},
}


@pytest.fixture(autouse=True, scope="module")
def mitsuba():
    require_mitsuba()


def render_from_above(*objects):
    """Render 4×4 m of ground. The lights are overhead, and at 45° towards +x and towards −x."""
    fov_deg = 2 * np.degrees(np.arctan(2 / 100))
    camera = PinholeCamera.look_at(np.array([0, -0.01, 100]), np.zeros(3), 0, fov_deg, VIEW_PX)
    lights = [create_distant_light(np.array([x, 0, 1.0]), 0.001) for x in (0, 1, -1)]
    ground = SceneObject([make_ground_plane(500)], SurfaceClass.GROUND)
    return render_view(ViewScene([ground, *objects], camera, lights), 16)


def decode_irradiance(encoded):
    return encoding.MAX_IRRADIANCE * (encoded / 255) ** 3


def test_cube_casts_its_shadow_away_from_each_light():
    view = render_from_above(SceneObject([make_box(np.full(3, 0.5)).transform([0, 0, 0.5])]))
    x_m = np.linspace(-2, 2, VIEW_PX)
    for light_index, side in ((1, -1), (2, 1)):
        direct = decode_irradiance(view["lights"][light_index, 1, VIEW_PX // 2])
        assert direct[(side * x_m > 0.7) & (side * x_m < 1.3)].max() < 0.02
        assert direct[(side * x_m < 0.3) | (side * x_m > 1.7)] == pytest.approx(1, abs=0.12)
    classes = view["surfaces"][0][view["geometry"][0]]
    assert (classes == SurfaceClass.OBJECT).mean() == pytest.approx(1 / 16, abs=0.01)


def test_indirect_light_matches_the_view_factor_of_a_wall():
    # Beside a tall wall, half of the ground's hemisphere is wall. At 45° both are lit equally, and
    # the wall's second bounce has half of its hemisphere on the ground.
    wall = SceneObject([make_box(np.array([0.1, 400, 400])).transform([-2.6, 0, 0])])
    direct, indirect = decode_irradiance(render_from_above(wall)["lights"][1, 2:4]).mean((1, 2))
    reflectance = encoding.TRACED_REFLECTANCE
    expected = reflectance / 2 + reflectance**2 / (1 - reflectance) / 4
    assert indirect / direct == pytest.approx(expected, rel=0.08)


def compose_ground(light_index, slope, albedo=0.25):
    """Return the linear albedo and shading of flat ground with a relief of constant `slope`."""
    view = {name: torch.from_numpy(x)[None] for name, x in render_from_above().items()}
    values = {"log_colour": np.log(albedo), "relief_depth": 1, "relief_scale": 1}
    material = [values.get(name, 0) for name, n in MATERIAL_CHANNELS.items() for _ in range(n)]
    patterns = torch.zeros(get_sample_shape("patterns", VIEW_PX), dtype=torch.uint8)
    patterns[4:6] = 128
    patterns[4, 128:] = int(encoding.encode_slopes(np.array(slope)))  # only where x < 0
    views = ViewBatch(
        view["geometry"],
        view["lights"][:, [light_index, 0]],
        torch.tensor(material, dtype=torch.float32)[None, :, None].expand(-1, -1, 256),
        torch.tensor([[light_index, 0, 1, 1, 1, 0, 0, 0, 1, 0]], dtype=torch.float32),
        torch.zeros(1, 2, 1, 1),
        torch.zeros(1, 1, VIEW_PX, VIEW_PX),
        torch.nn.functional.affine_grid(torch.eye(2, 3)[None], (1, 1, 32, 32), align_corners=False),
        torch.ones(1, 1, 1, 1),
        torch.zeros(1, len(DEVELOPMENT_RANGES), 1, 1, 1),
    )
    return ((layer[0] / 255) ** GAMMA for layer in compose_views(views, patterns[None]))


@pytest.mark.parametrize("light_index, light_angle_deg", [(1, 45), (2, -45)])
def test_relief_is_shaded_by_lamberts_law(light_index, light_angle_deg):
    albedo, shading = compose_ground(light_index, slope=-0.4)  # the normal leans towards +x
    assert albedo.numpy() == pytest.approx(0.25, rel=1e-3)
    incidence_rad = np.radians(light_angle_deg) - np.arctan(0.4)
    expected = np.cos(incidence_rad) / np.cos(np.radians(45))
    # The stored light direction is regularised for grazing angles, which weakens relief a little.
    assert shading[..., :14].mean() / shading[..., 18:].mean() == pytest.approx(expected, rel=0.15)


def test_sharpening_of_dark_texture_adds_no_outlier_to_the_shading():
    albedo = 0.05 + 0.9 * torch.rand((1, 3, 64, 64), generator=torch.manual_seed(0)) ** 3
    shading = torch.linspace(0.2, 1, 64)
    strengths = torch.tensor([high for _, high in DEVELOPMENT_RANGES.values()]).view(1, -1, 1, 1, 1)
    developed_albedo, developed_image = develop_layers(albedo, albedo * shading, strengths)
    assert (developed_image / developed_albedo / shading).max() < 15


def test_development_changes_the_image_but_leaves_no_shadow_in_the_albedo():
    albedo = torch.tensor([0.7, 0.5, 0.3])[None, :, None, None].expand(1, 3, 8, 8)
    image = albedo * torch.tensor([0.3] * 4 + [1.0] * 4)
    strengths = torch.tensor([high for _, high in DEVELOPMENT_RANGES.values()]).view(1, -1, 1, 1, 1)
    developed_albedo, developed_image = develop_layers(albedo, image, strengths)
    assert developed_albedo.std((2, 3)).max() < 1e-6
    assert developed_image[0, 1, 0, 4] > developed_image[0, 1, 0, 7] + 0.02  # the edge has a halo
    unchanged_layers = develop_layers(albedo, image, 0 * strengths)
    assert all(map(torch.allclose, unchanged_layers, (albedo, image)))


@pytest.mark.parametrize("family", [*VIEW_FAMILIES, "patterns"])
def test_shard_is_determined_by_its_seed_index_and_sources(family, tmp_path):
    sky = write_sky(tmp_path / "sky.hdr")
    entries = [{}, {"category": "Characters", "height": 180}, {"width": 30, "height": 30}]
    library = write_library(tmp_path / "a.sh3f", *entries)
    sources = ShardSources(furniture=(library,), skies=(sky,), textures=(sky,))
    views = {"count": 1, "patterns": {"count": 3, "photographed": 0.5}}
    views["tracing"] = {"samples": 1, "furniture": 0.7, "skies": 0.5}
    paradigm = Paradigm.from_dict({"mixture": dict.fromkeys(VIEW_FAMILIES, 1), "views": views})
    (shard,) = (s for s in plan_shards(paradigm, real=False, tile_px=64) if s.family == family)
    layers, repeated_layers = make_shard(shard, sources), make_shard(shard, sources)
    for name, array in layers.items():
        assert array.dtype == np.uint8 and array.shape[1:] == get_sample_shape(name, 64)
        assert (array != repeated_layers[name]).mean() < 1e-4  # rounding can change a rare byte
    next_layers = make_shard(replace(shard, index=1), sources)
    assert not all(np.array_equal(layers[name], next_layers[name]) for name in layers)


@pytest.mark.parametrize("source", ["furniture", "skies"])
def test_source_and_its_fraction_require_each_other(source):
    settings = {"mixture": {"room_views": 1}, "views": {"tracing": {source: 0.5}}}
    with pytest.raises(
        InputError, match=rf"views\.tracing\.{source} is greater than 0.*--{source}"
    ):
        check_shard_requirements(plan_shards(Paradigm.from_dict(settings), real=False), [])
    with pytest.raises(InputError, match=f"no paradigm uses {source}"):
        check_sources_used([Paradigm.from_dict({"mixture": {"room_views": 1}})], [source])


def test_material_settings_change_no_shard():
    def plan(materials):
        settings = {"mixture": {"room_views": 1}, "views": {"materials": materials}}
        return plan_shards(Paradigm.from_dict(settings), real=False)

    assert plan({"relief": 0}) == plan({"relief": 1})


def test_each_step_draws_new_samples_that_multiply_to_their_images(make_trainer):
    overrides = VIEW_RECIPE | {"batch": 12, "real_share": 0, "loss.adversarial": 0}
    batches = make_trainer(overrides).batches
    albedos = []
    for step in range(6):
        images, true = batches.draw(torch.tensor(step))
        assert images.shape == (12, 3, 64, 64) and true.shading.isfinite().all()
        assert (true.product().clamp(max=1) - images).abs().mean() < 1e-3
        albedos += true.albedo[4:].mean((2, 3)).tolist()
    assert len(set(map(tuple, albedos))) == len(albedos)


def test_resumed_training_on_views_matches_uninterrupted_training(make_trainer):
    uninterrupted, resumed = make_trainer(VIEW_RECIPE), make_trainer(VIEW_RECIPE)
    uninterrupted.train_until(2)
    resumed.restore_checkpoint(uninterrupted.create_checkpoint())
    for trainer in (uninterrupted, resumed):
        trainer.train_until(4)
    assert resumed.create_checkpoint() == uninterrupted.create_checkpoint()


def test_paradigms_command_draws_views_from_furniture_and_skies(ipd, tmp_path):
    write_library(tmp_path / "furniture/a.sh3f"), write_sky(tmp_path / "skies/a.hdr")
    settings = ["mixture={paper: 0, object_views: 1}", "views.patterns.count=2"]
    settings += ["views.tracing={furniture: 1, skies: 1, samples: 1}"]
    options = [f"--set=paradigm.{setting}" for setting in settings]
    options += ["--count=2", "--out=batch.png", "--skies=skies"]
    assert "--furniture" in ipd("paradigms", *options, status=2)
    ipd("paradigms", *options, "--furniture=furniture")
    assert (tmp_path / "batch.png").stat().st_size > 10_000
