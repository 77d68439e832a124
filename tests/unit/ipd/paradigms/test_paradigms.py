"""Tests of the individual generators."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from scipy import ndimage

from ipd.images import write_image
from ipd.inference.model import Model
from ipd.paradigms import paper
from ipd.paradigms.materials import MaterialLibrary
from ipd.paradigms.noise import sample_smooth_noise
from ipd.paradigms.partitions import sample_kd_leaves
from ipd.paradigms.settings import (
    AlbedoParadigm,
    Paradigm,
    RelitParadigm,
    ShadingParadigm,
    Shadows,
    Surfaces,
)
from ipd.paradigms.shards import Shard, ShardSources, make_shard, plan_shards
from ipd.paradigms.sun import sample_sun_shading


def measure_edge_fraction(tiles):
    """Return the fraction of horizontally adjacent pixels that differ by more than 12 levels."""
    return (np.abs(np.diff(tiles.astype(int), axis=3)).max(axis=1) > 12).mean()


@given(st.integers(0, 10), st.integers(16, 16384), st.integers(0, 1000))
def test_kd_leaves_partition_the_tile_within_depth_and_area_limits(depth, min_pixels, seed):
    leaves = sample_kd_leaves(default_rng(seed), 3, depth, min_pixels)
    coverage = np.zeros((3, 128, 128), int)
    for tree_index, top, left, bottom, right in leaves:
        coverage[tree_index, top:bottom, left:right] += 1
        assert (bottom - top) * (right - left) >= min_pixels
    assert (coverage == 1).all() and len(leaves) <= 3 * 2**depth


@pytest.mark.parametrize("sigma_px", [3.0, 6.0])
def test_smooth_noise_has_the_statistics_of_blurred_white_noise(sigma_px):
    white_noise = default_rng(0).normal(size=(1024, 1024))
    blurred = ndimage.gaussian_filter(white_noise, sigma_px, mode="wrap")
    noise = sample_smooth_noise(default_rng(0), 200, sigma_px)
    assert noise.std() == pytest.approx(1, abs=0.03)
    for lag_px in (2, 8):
        expected = np.mean(blurred * np.roll(blurred, lag_px, 0)) / blurred.var()
        assert np.mean(noise[:, lag_px:] * noise[:, :-lag_px]) == pytest.approx(expected, abs=0.05)


def test_albedo_palette_is_photo_colour_divided_by_root_of_intensity():
    colours = np.array([[0.25, 0.25, 0.25], [0.6, 0.3, 0.18]])
    tiles = paper.generate_albedo_tiles(default_rng(0), 20, AlbedoParadigm(), colours)
    pixels = tiles[..., ::5, ::5].transpose(0, 2, 3, 1).reshape(-1, 3)
    assert set(map(tuple, pixels)) == {(128, 128, 128), (255, 128, 76)}


def test_shading_spans_its_range_and_has_edges_only_at_masks():
    settings = ShadingParadigm(darkest=0.4, brightest=0.8)
    tiles = paper.generate_shading_tiles(default_rng(0), 50, settings)
    assert set(tiles.min((1, 2, 3))) == {102} and set(tiles.max((1, 2, 3))) == {204}
    unmasked_tiles = paper.generate_shading_tiles(default_rng(0), 50, replace(settings, masks=0))
    assert measure_edge_fraction(unmasked_tiles) < measure_edge_fraction(tiles) / 20


def test_variants_darken_or_fragment_only_one_layer(sources):
    def generate_layers(variant):
        shards = plan_shards(Paradigm(variant=variant, dictionary_size=100), real=False)
        return {
            name: tiles for shard in shards for name, tiles in make_shard(shard, sources).items()
        }

    base, dark = generate_layers("base"), generate_layers("dark")
    assert dark["shading"].min() < base["shading"].min() / 3
    assert np.array_equal(dark["albedo"], base["albedo"])
    for layer, unchanged_layer in (("albedo", "shading"), ("shading", "albedo")):
        fragmented = generate_layers(f"fragmented_{layer}")
        assert measure_edge_fraction(fragmented[layer]) > 1.3 * measure_edge_fraction(base[layer])
        assert np.array_equal(fragmented[unchanged_layer], base[unchanged_layer])


def test_shadows_have_the_configured_level_and_are_usually_blue():
    settings = Shadows(sharpest_px=0.5, softest_px=0.5, darkest=0.2, lightest=0.2)
    samples = [sample_sun_shading(default_rng(seed), settings).reshape(-1, 3) for seed in range(60)]
    shadow_colours = np.array(
        [np.median(rgb[is_shadow], 0) for rgb in samples if (is_shadow := rgb[:, 1] < 0.35).any()]
    )
    assert 45 < len(shadow_colours) < 60
    assert np.median(shadow_colours[:, 1]) == pytest.approx(0.2, abs=0.02)
    assert 0.7 < np.mean(shadow_colours[:, 2] > shadow_colours[:, 0]) < 1


def test_photographed_texture_retains_its_colours(tmp_path):
    colours = np.float32([[0.1, 0.2, 0.6], [0.5, 0.1, 0.1]])
    write_image(path := tmp_path / "t.npy", colours[1 - np.indices((128, 128)).sum(0) // 32 % 2])
    materials = MaterialLibrary(default_rng(0), Surfaces(textured=1, photographed=1), [path])
    surface_ids = np.zeros((200, 200), int)
    albedo = materials.paint_surfaces(surface_ids, *np.indices((200, 200), np.float32))
    assert np.allclose(np.unique(albedo.reshape(-1, 3), axis=0), colours, atol=1e-4)


@pytest.mark.parametrize("context", ["tile", "photo"])
def test_relighting_changes_shading_but_not_albedo(sources, context):
    sources = replace(sources, photos=sources.photos[:1], initial_model=Model.load(device="cpu"))

    def generate_layers(shadow_level):
        settings = RelitParadigm(context, Shadows(darkest=shadow_level, lightest=shadow_level))
        return make_shard(Shard("relit", settings, 0, 0, 8), sources)

    light, dark = generate_layers(0.9), generate_layers(0.05)
    assert np.array_equal(light["albedo"], dark["albedo"])
    assert dark["shading"].mean() < 0.93 * light["shading"].mean()


def test_render_tiles_recover_known_albedo_and_shading(tmp_path):
    patches = default_rng(0).uniform(0.2, 0.9, (8, 8, 3)).astype(np.float32)
    albedo = patches.repeat(16, 0).repeat(16, 1)
    shading = np.linspace(0.2, 1, 128, dtype=np.float32)[None, :, None]
    write_image(image_path := tmp_path / "image.exr", albedo * shading)
    write_image(albedo_path := tmp_path / "albedo.exr", albedo)
    sources = ShardSources(renders=((image_path, albedo_path),))
    tiles = make_shard(Shard("renders", None, 0, 0, 1), sources)
    for layer, expected in (("albedo", albedo), ("shading", shading)):
        assert np.abs((tiles[layer][0].transpose(1, 2, 0) / 255) ** 2.2 - expected).max() < 0.015
