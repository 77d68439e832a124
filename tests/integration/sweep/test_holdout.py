"""Tests that splits stay fixed, and that no model is evaluated on its training data."""

import shutil
from dataclasses import replace

import pytest
import safetensors.numpy
from PIL import Image

from ipd.decomposer import Decomposer
from ipd.errors import InputError
from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.evaluation.holdout import record_training
from ipd.images.fingerprints import fingerprint_files
from ipd.inference.model import Model
from ipd.inference.settings import Inference
from ipd.network_settings import Network
from ipd.stacks.dataset import SPLITS
from sweep import environment
from sweep.execution.tasks import run_tasks_locally
from sweep.pipeline import Pipeline
from sweep.spec.loader import load_spec
from sweep.stages.decomposition.comparison import Comparator
from sweep.stages.decomposition.evaluator import Evaluator, ScoringContext
from sweep.stages.decomposition.image_conversion import create_photo_files, index_by_digest
from sweep.storage.backends import open_store
from sweep.study.header import SweepHeader
from sweep.study.storage import StudyStorage
from tests.helpers.harness import copy_rooms
from tests.helpers.stacks import create_frames, write_scene, write_stacks
from tests.helpers.view_assets import write_library, write_sky
from tests.integration.ipd.test_shard_generation import require_mitsuba


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def store(home):
    return open_store(environment.resolve_store_url())


def open_pipeline(*overrides, **directories):
    options = {name: str(path) for name, path in directories.items()}
    pipeline = Pipeline(load_spec("smoke", ["illuminant=null", *overrides], **options), "smoke")
    assert pipeline.name  # loads and validates the data
    return pipeline


def upload_data(pipeline, store):
    inputs = pipeline.stages[0].inputs
    for files in inputs.files.values():
        files.upload(store)
    return inputs.to_stored_data()


def store_sweep(identity, store):
    """Store a header without indexes, as releases without fingerprints did. Return its name."""
    name = identity.compute_default_name("smoke")
    header = SweepHeader(
        identity=identity, store=store.url, prefix="f", spec={}, release="", start_time=0
    )
    StudyStorage().save_header(name, header)
    return name


def get_worker_splits(data, store):
    scenes = {scene.id: split for split in SPLITS for scene in data.list_scenes(store, split)}
    return scenes | {
        item.id: split for split in SPLITS[1:] for item in data.list_benchmark_items(store, split)
    }


def write_resized_copy(source, target):
    target.parent.mkdir(exist_ok=True)
    with Image.open(source) as image:
        image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(target, quality=70)


def create_model(*training_images):
    model = Model(Decomposer(Network("tiny")), Inference(working_px=128, scales=1))
    return record_training(model, fingerprint_files(training_images).values())


@pytest.mark.parametrize("split_source", ["split history", "stored sweep"])
def test_adding_samples_that_sort_first_changes_no_existing_split(
    tmp_path, home, store, split_source
):
    stacks, rooms = write_stacks(tmp_path / "stacks", a=20), tmp_path / "rooms"
    copy_rooms(rooms, 10)
    first = open_pipeline(stacks=stacks, benchmark=rooms)
    expected = get_worker_splits(upload_data(first, store), store)
    if split_source == "stored sweep":
        store_sweep(first.identity, store)
        shutil.rmtree(home / "splits")
    write_scene(stacks / "a/0", create_frames(99, 2))
    for path in ROOMS_DIRECTORY.glob("080.*"):
        shutil.copy(path, rooms / f"000{path.suffix}")

    second = open_pipeline(stacks=stacks, benchmark=rooms)
    actual = get_worker_splits(upload_data(second, store), store)
    assert actual == expected | {"a/0": "test", "000": "test"}
    name = store_sweep(second.identity, store)
    shutil.rmtree(home / "splits")
    assert open_pipeline(stacks=stacks, benchmark=rooms).name == name != first.name


def test_a_split_that_is_empty_after_removing_scenes_is_rejected(tmp_path):
    stacks = write_stacks(tmp_path / "stacks", a=6)
    open_pipeline(stacks=stacks)
    shutil.rmtree(stacks / "a/03")
    with pytest.raises(InputError, match="stacks: the gate split is empty"):
        open_pipeline(stacks=stacks)


def test_resized_copies_are_excluded_from_photos_unless_a_stored_sweep_has_them(tmp_path, store):
    stacks, photos = write_stacks(tmp_path / "stacks", a=4), tmp_path / "photos"
    sources = {
        "test": ROOMS_DIRECTORY / "001.jpg",
        "gate": ROOMS_DIRECTORY / "005.jpg",
        "select": ROOMS_DIRECTORY / "002.jpg",
    }
    for name, source in (sources | {"frame": stacks / "a/00/001.png"}).items():
        write_resized_copy(source, photos / f"{name}.jpg")
    pipeline = open_pipeline(stacks=stacks, photos=photos)
    assert list(pipeline.stages[0].inputs.files["photos"].paths.values()) == [photos / "select.jpg"]

    digests = pipeline.identity.data | {
        "photos": create_photo_files(index_by_digest(photos.iterdir())).dataset.digest
    }
    name = store_sweep(pipeline.identity.model_copy(update={"data": digests}), store)
    assert open_pipeline(stacks=stacks, photos=photos).name == name


def test_a_resized_benchmark_image_among_the_renders_is_rejected(tmp_path):
    for name in ("renders/x.png", "renders/albedo/x.png"):
        write_resized_copy(ROOMS_DIRECTORY / "001.jpg", tmp_path / name)
    with pytest.raises(InputError, match=r"x\.png is a copy of a benchmark image"):
        open_pipeline(renders=tmp_path / "renders")


def test_frames_of_held_out_scenes_are_excluded_from_training(tmp_path):
    stacks = write_stacks(tmp_path / "stacks", a=5)
    photos = open_pipeline(stacks=stacks, photos=stacks).stages[0].inputs.files["photos"]
    assert {path.parent.name for path in photos.paths.values()} == {"01", "02", "04"}
    shutil.copytree(stacks / "a/00", stacks / "a/duplicate")
    with pytest.raises(InputError, match="also in the scene a/00"):
        open_pipeline(stacks=stacks)


def test_missing_or_unused_data_is_rejected_before_the_sweep_starts(tmp_path):
    stacks = write_stacks(tmp_path / "stacks", many=4, few=3)
    with pytest.raises(InputError, match=r"few: a sweep needs at least 4 scenes .* got 3"):
        open_pipeline(stacks=stacks)
    with pytest.raises(InputError, match="no paradigm uses textures"):
        open_pipeline(textures=stacks)
    for override, message in (
        ("mixture.relit=1", "start_from"),
        ("shapes.surfaces.photographed=0.5", "--textures"),
    ):
        with pytest.raises(InputError, match=message):
            open_pipeline("train.paradigm.mixture.shapes=1", f"train.paradigm.{override}")


def test_furniture_and_skies_reach_the_shards_through_the_store(tmp_path, store):
    require_mitsuba()
    write_library(tmp_path / "furniture/a.sh3f", {"category": "Characters"})
    write_sky(tmp_path / "skies/outdoor/a.hdr")
    directories = {name: tmp_path / name for name in ("furniture", "skies")}
    views = "{count: 1, tracing: {furniture: 1, skies: 1, samples: 1}}"
    overrides = ["train.paradigm.mixture.ground_views=1", f"train.paradigm.views={views}"]

    def request_view_shard():
        pipeline = open_pipeline(*overrides, **directories)
        recipe = pipeline.stages[0].inputs.recipes[0]
        *_, request = upload_data(pipeline, store).create_shard_requests(recipe).values()
        return request

    request = request_view_shard()
    assert len(safetensors.numpy.load(request.load(store))["lights"]) == 1
    write_library(tmp_path / "furniture/b.sh3f")
    assert request_view_shard().key != request.key
    with pytest.raises(InputError, match="--skies"):
        open_pipeline(*overrides, furniture=directories["furniture"])


def test_a_benchmark_or_metric_disables_the_bundled_stacks():
    assert load_spec("quick", photos="p").stacks == "pools"
    assert load_spec("quick", benchmark="iiw").stacks is None
    assert load_spec("quick", ["metric=whdr_difference"]).stacks is None
    assert load_spec("quick", benchmark="iiw", stacks="user-stacks").stacks == "user-stacks"


def test_an_initial_model_trained_on_every_gate_scene_is_rejected(tmp_path):
    stacks, model_path = write_stacks(tmp_path / "stacks", a=4), tmp_path / "initial.safetensors"
    model_path.write_bytes(create_model(stacks / "a/03/000.png").to_bytes())
    with pytest.raises(InputError, match="trained on the entire gate split of the stacks"):
        open_pipeline(f"train.start_from={model_path}", stacks=stacks)


def test_a_comparison_excludes_the_training_images_of_both_models(tmp_path, store):
    rooms = copy_rooms(tmp_path / "rooms", 15)
    data = replace(upload_data(open_pipeline(benchmark=rooms), store), photos=None)
    evaluator = Evaluator(ScoringContext(data, store, 1, "cpu"), run_tasks_locally)
    comparator = Comparator(evaluator, margin=0.1)
    candidate, champion = (
        create_model(rooms / file_name).to_bytes() for file_name in ("005.jpg", "010.jpg")
    )
    comparator.add_candidate(candidate)
    comparator.thresholds |= {candidate: 0.1, champion: 0.1}
    comparison = comparator.compare(candidate, champion, "gate")
    assert list(comparison.candidate.table.index) == ["015"]
    assert list(comparison.reference.table.index) == ["015"]
    assert "training data: 2 of the images" in comparison.describe("version 1", "gate")
    assert comparator.has_unseen_samples("gate", champion)
    fingerprints = list(fingerprint_files([rooms / "015.jpg"]).values())
    comparator.set_training_fingerprints(champion, fingerprints)
    assert not comparator.has_unseen_samples("gate", champion)
    assert comparator.has_unseen_samples("test", champion)
