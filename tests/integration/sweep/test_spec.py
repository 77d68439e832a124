"""Loading and validation of specs, which needs no cluster."""

import jsonschema
import pytest
import yaml

from ipd.errors import InputError
from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from sweep.cli.schema import build_spec_schema, render_settings_reference
from sweep.pipeline import Pipeline
from sweep.spec.loader import PRESET_DIRECTORY, list_preset_names, load_spec
from tests.helpers.harness import ROOT, create_isolated_env


@pytest.fixture(autouse=True)
def isolate_sweep_home(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", create_isolated_env({"SWEEP_HOME": str(tmp_path / "home")}))


def create_pipeline(*overrides, source="smoke", **options):
    return Pipeline(load_spec(source, overrides, **options), source)


@pytest.mark.parametrize("preset", list_preset_names())
def test_every_preset_passes_validation_and_the_json_schema(preset):
    assert create_pipeline(source=preset).stages
    jsonschema.validate(
        yaml.safe_load((PRESET_DIRECTORY / f"{preset}.yaml").read_text()), build_spec_schema()
    )


@pytest.mark.parametrize(
    "train", [{"patch": 1}, {"discriminator": {"patch_px": {"choice": [5]}}}, {"sampler": "x"}]
)
def test_the_json_schema_rejects_invalid_settings(train):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"train": train}, build_spec_schema())


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        (
            "train.discriminator.patch_pixels=22",
            "train.discriminator.patch_pixels: unknown setting. Did you mean patch_px?",
        ),
        ("trian.trials=2", "trian: unknown setting. Did you mean train?"),
        ("train.trails=2", "train.trails: unknown setting. Did you mean trials?"),
        ("train.trials=-1", "train.trials: expected a value greater than or equal to 0, got -1"),
        ("train.total_images=959", "total_images: expected at least train.images"),
        ("train.total_reports=2", "total_reports: expected at least train.reports"),
        ("train.trials=true", "train.trials: expected an integer, got true"),
        (
            "train.discriminator.patch_px={int: [10, 200]}",
            "patch_px: expected a value from 10 to 128, got 200",
        ),
        ("train.discriminator.patch_px={uniform: [10, 20]}", "patch_px: expected an integer"),
        ("train.optimiser.rate={log: [0, 1]}", "above 0"),
        ("train.optimiser.rate=.nan", "rate: expected a number"),
        ("train.paradigm.variant={choice: [base, darc]}", "got 'darc'"),
        ("train.cases.c={a: {}, b: {loss: {albdo: 1}}}", "Did you mean albedo?"),
        ("train.baselines.b.batch=1", "batch: expected a value from 2"),
        ("train.scoring.tile=1", "train.scoring.tile: unknown setting"),
        ("train.network.arguments.width=3", "`custom` is not set"),
        ("train.loss={custom: a:b, arguments: {token: hf_abcdefgh}}", "contain a secret"),
        ("train.network.tile_px=100", "a multiple of 32"),
        ("further.refine-1.tiles=3", "refine-1 is not a trial of train"),
        ("refine.weights=ema-0.7", "tracks only last, ema-0.5"),
        ("refine.minimize=speed", "speed is not a metric"),
        ("train=null", "refine needs either"),
        ("name=../x", "name must be"),
        ("custom.f={function: a}", "requires `minimize` or `maximize`"),
        ("train.trials", "KEY=VALUE"),
        ("custom.f={function: a, minimise: x}", "Did you mean minimize?"),
        ("custom.f={function: a, minimize: x, maximize: x}", "maximize: x is also minimised"),
        ("custom.f={function: a, minimize: [x, y], sampler: cmaes}", "supports one objective"),
        ("custom.f={function: a, a.b: 1, a: {b: 2}}", "custom.f.a.b is given twice"),
        ("custom.train={function: a, minimize: x}", "another stage of this spec uses that name"),
        ("refine.constraints.seconds={min: 2, max: 1}", "min <= max"),
        ("train.cases.c={}", "expected a mapping from each label"),
        ("train.compare_baselines=true", "needs at least 2 baselines"),
        ("extends=gpu", "--set cannot change `extends`"),
    ],
)
def test_the_error_for_an_invalid_setting_names_it(override, expected_message):
    with pytest.raises(InputError) as error:
        create_pipeline(override)
    assert expected_message in str(error.value)


def test_settings_that_would_have_no_effect_are_rejected():
    with pytest.raises(InputError, match="photos is set, but is used only by train"):
        create_pipeline(source="illuminant", photos="mine")
    with pytest.raises(InputError, match="there is no refine section"):
        create_pipeline("train.seeds=2", "refine=null")
    with pytest.raises(InputError, match="--name and --set name have different values"):
        create_pipeline("name=a", name="b")
    with pytest.raises(InputError, match="whdr_ratio is also minimised"):
        _ = create_pipeline("train.maximize=whdr_ratio").identity
    assert create_pipeline("train=null", "refine=null", photos="mine").warnings
    assert not create_pipeline("train=null", "refine=null", source="quick").warnings


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ("trails: 50", "Did you mean trials?"),
        ("constraint: {x: {max: 1}}", "Did you mean constraints?"),
        ("cases: {c: {a: {trials: 3}}}", "only at the top level of the stage"),
        ("width: {int: [1, 9]}, baselines: {b: {widht: 2}}", "Did you mean width?"),
        ("lr: [1, 2]", "write {choice: [1, 2]}"),
        ("rate: {log: [1, 2]}, epochs: 3, seed: 1, model: {depth: [1, 2]}, batch_size: 8", None),
    ],
)
def test_a_probable_typo_in_a_custom_stage_is_a_warning_and_not_an_error(
    settings, expected_message
):
    warnings = create_pipeline(f"custom.f={{function: a, minimize: x, {settings}}}").warnings
    assert [expected_message in warning for warning in warnings] == (
        [True] if expected_message else []
    )


def test_numeric_strings_and_labels_with_dots_are_parsed_as_intended():
    overrides = ['train.trials="12"', "train.minutes=1e1", 'train.batch="8"', "name=2024"]
    overrides += ["train.baselines={v1.5: {batch: 4}}", "train.baselines.v1.5.seed=1"]
    overrides += ["train.cases.rate={0.1: {optimiser.rate: 0.1}, 0.01: {optimiser.rate: 0.01}}"]
    pipeline = create_pipeline(*overrides)
    train, recipes = pipeline.spec.train, pipeline.stages[0].recipes
    assert (train.trials, train.minutes, pipeline.spec.name) == (12, 10, "2024")
    assert train.baselines == {"v1.5": {"batch": 4, "seed": 1}}
    assert {(recipe.batch, recipe.optimiser.rate) for recipe in recipes[1:]} == {
        (8, 0.1),
        (8, 0.01),
    }


def test_a_custom_paradigms_helper_is_part_of_the_name_and_of_its_shards(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "user_tiles.py").write_text(
        "import user_colours\n"
        "def generate(rng, count):\n"
        "    return tuple(rng.integers(256, size=(2, count, 3, 128, 128), dtype='uint8'))"
    )
    overrides = ["train.paradigm.custom=user_tiles:generate", "train.paradigm.mixture.custom=1"]
    keys = []
    for source in ("RED = 1", "RED = 2"):
        (tmp_path / "user_colours.py").write_text(source)
        pipeline = create_pipeline("illuminant=null", *overrides)
        name, inputs = pipeline.name, pipeline.stages[0].inputs
        data = inputs.to_stored_data()
        requests = data.create_shard_requests(inputs.recipes[0])
        keys.append(
            {"name": name} | {shard.family: request.key for shard, request in requests.items()}
        )
    assert {key for key in keys[0] if keys[0][key] != keys[1][key]} == {"name", "custom"}


def test_total_images_converts_to_total_reports_and_does_not_affect_the_name():
    limited_pipeline = create_pipeline("train.total_images=5000", "illuminant=null")
    assert limited_pipeline.spec.train.convert_image_budget(960).total_reports == 15
    assert limited_pipeline.name == create_pipeline("illuminant=null").name


def test_every_setting_has_a_description():
    assert not [line for line in render_settings_reference().splitlines() if line.endswith("|  |")]


def test_a_spec_may_have_a_byte_order_mark_and_crlf_but_no_duplicate_key(tmp_path):
    (file := tmp_path / "s.yaml").write_bytes(
        b"\xef\xbb\xbfextends: smoke\r\n\r\nphotos: mine\r\ntrain.optimiser.rate: 1e-4\r\n"
    )
    spec = load_spec(str(file))
    assert spec.train.space.fixed["optimiser.rate"] == 1e-4 and spec.photos == str(
        tmp_path / "mine"
    )
    file.write_text("train: {trials: 1}\ntrain: {trials: 2}\n")
    with pytest.raises(InputError, match="line 2: train is given twice"):
        load_spec(str(file))


def test_the_default_name_depends_on_the_settings_and_the_data_but_not_the_budget(tmp_path):
    for directory, room in (("a", "002"), ("b", "002"), ("c", "003")):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / f"{directory}.jpg").write_bytes(
            (ROOMS_DIRECTORY / f"{room}.jpg").read_bytes()
        )

    def get_name(directory, *overrides):
        return create_pipeline("illuminant=null", *overrides, photos=str(tmp_path / directory)).name

    assert get_name("a") == get_name("b", "train.trials=50", "train.cpus=2")
    assert len({get_name("a"), get_name("c"), get_name("a", "train.batch=8")}) == 3


def test_training_data_excludes_the_gate_and_test_images(tmp_path):
    (stage,) = create_pipeline("illuminant=null", photos=str(ROOMS_DIRECTORY)).stages
    stage.load_data(list)
    select_photos = {item.photo for item in stage.inputs.benchmark.get_split("select")}
    assert set(stage.inputs.files["photos"].paths.values()) == select_photos
    (tmp_path / "albedo").mkdir()
    for copy in ("x.jpg", "albedo/x.jpg"):
        (tmp_path / copy).write_bytes((ROOMS_DIRECTORY / "002.jpg").read_bytes())
    with pytest.raises(InputError, match="also in the benchmark"):
        _ = create_pipeline(renders=str(tmp_path)).identity
    with pytest.raises(InputError, match="supports whdr_ratio or whdr_difference, not lmse"):
        _ = create_pipeline("metric=lmse").identity


@pytest.mark.parametrize(
    ("photos", "expected_message"), [("absent", "no such directory"), (".", "contains no photos")]
)
def test_a_missing_or_empty_photo_directory_exits_with_status_2(users, photos, expected_message):
    assert (
        expected_message
        in users().start_sweep("run", "smoke", "--photos", photos).wait_for_exit(2).log
    )


def test_a_dry_run_prints_the_plan_and_creates_no_home(users):
    user = users()
    document = user.start_sweep("run", "smoke", "--dry-run", "--json").wait_for_exit().json
    assert {"shards", "train", "refine", "illuminant"} <= {
        step["search"] for step in document["plan"]
    }
    assert document["core_seconds"] > 1 and document["spec"]["train"]["trials"] == 3
    assert not (user.directory / "home").exists()


def test_the_schema_command_prints_json(users):
    train = users().start_sweep("schema").wait_for_exit().json["properties"]["train"]["anyOf"][0]
    assert "patch_px" in train["properties"]["discriminator"]["properties"]


def test_the_settings_reference_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == render_settings_reference(), (
        "run `sweep schema --markdown > docs/settings.md`"
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [({"images": 64}, "must be above 64"), ({"images": 640, "batch": 8}, "can change only images")],
)
def test_a_continued_training_needs_more_images_and_the_same_other_settings(
    overrides, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        create_pipeline().stages[0].check_continuation("train", {"images": 64}, overrides)
