import json
import math
import random
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ipd.errors import InputError
from sweep.cli.importing import import_sweep
from sweep.objectives.command.template import CommandTemplate
from sweep.spec.loader import load_spec
from sweep.spec.wandb.converter import import_wandb_sweep

BASE_SWEEP = {"program": "train.py", "method": "random", "metric": {"name": "loss"}, "run_cap": 5}
UNCONDITIONAL_NOTE_COUNT = 2
EXPECTED_ARGUMENTS = {
    "${args}": lambda name, value: [f"--{name}={value}"],
    "${args_no_equals}": lambda name, value: [f"--{name}", str(value)],
    "${args_no_hyphens}": lambda name, value: [f"{name}={value}"],
    "${args_append_hydra}": lambda name, value: [f"+{name}={value}"],
    "${args_override_hydra}": lambda name, value: [f"++{name}={value}"],
    "${args_no_boolean_flags}": lambda name, value: (
        [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    ),
}
NAMES = st.sampled_from(
    ["lr", "a.b", "a", "a/b", "+x", "1st", "cases", "log", "min", "max", "trials", "seed", "{x}"]
)
SCALARS = st.sampled_from(
    [None, True, False, 0, -3, 1e-5, 2.0, "adam", "1e-3", "no", "{lr}", "a'é"]
)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(NAMES, SCALARS, max_size=2)


def convert_sweep(**keys):
    """Import a W&B sweep and load the saved spec. Return its stage and its specific notes."""
    with tempfile.TemporaryDirectory() as directory:
        source_path, spec_path = Path(directory, "wandb.yaml"), Path(directory, "spec.yaml")
        source_path.write_text(json.dumps(BASE_SWEEP | {"parameters": {}} | keys))
        imported = import_wandb_sweep(source_path, Path(directory))
        spec_path.write_text(imported.to_yaml())
        (stage,) = load_spec(str(spec_path)).custom.values()
    return stage, imported.notes[UNCONDITIONAL_NOTE_COUNT:]


def render_command(stage):
    settings = stage.space.to_settings(stage.space.draw_params(random.Random(0)))
    return CommandTemplate(stage.command, settings).render(settings, {})


@pytest.mark.parametrize("macro", EXPECTED_ARGUMENTS)
@given(config=st.dictionaries(NAMES, VALUES, min_size=1, max_size=5), key=st.booleans())
def test_script_receives_the_arguments_that_a_wandb_agent_passes(macro, config, key):
    parameters = {
        name: {"value": value} if key else {"values": [value]} for name, value in config.items()
    }
    stage, notes = convert_sweep(parameters=parameters, command=["${program}", "{raw}", macro, 7])
    arguments = [word for item in config.items() for word in EXPECTED_ARGUMENTS[macro](*item)]
    assert render_command(stage) == ["train.py", "{raw}", *arguments, "7"] and notes == []


@given(group=st.dictionaries(NAMES, VALUES, min_size=1, max_size=4))
def test_nested_parameters_are_passed_as_a_python_literal_or_as_json(group):
    parameters = {"g": {"parameters": {name: {"values": [value]} for name, value in group.items()}}}
    stage, _ = convert_sweep(parameters=parameters)
    assert render_command(stage) == ["python", "train.py", f"--g={group}"]
    stage, _ = convert_sweep(parameters=parameters, command=["run", "${args_json}"])
    assert render_command(stage) == ["run", json.dumps({"g": group})]


@pytest.mark.parametrize(
    ("distribution", "keys", "expected"),
    [
        (None, {"min": 1, "max": 4}, {"int": [1, 4]}),
        (None, {"min": 1, "max": 4.0}, {"uniform": [1, 4]}),
        ("uniform", {"min": 0, "max": 1}, {"uniform": [0, 1]}),
        ("q_uniform", {"min": 13, "max": 33, "q": 8}, {"int": [16, 32], "step": 8}),
        ("q_uniform", {"min": 0.1, "max": 0.3, "q": 0.1}, {"uniform": [0.1, 0.3], "step": 0.1}),
        ("log_uniform", {"min": -2, "max": 0}, {"log": [math.exp(-2), 1]}),
        ("inv_log_uniform", {"min": -2, "max": 0}, {"log": [1, math.exp(2)]}),
        ("log_uniform_values", {"min": 1e-4, "max": 1}, {"log": [1e-4, 1]}),
        ("inv_log_uniform_values", {"min": 1e-4, "max": 1}, {"log": [1e-4, 1]}),
        ("q_log_uniform", {"min": 0, "max": 3}, {"int": [1, 20], "log": True}),
        (
            "q_log_uniform_values",
            {"min": 32, "max": 256, "q": 8},
            {"int": [32, 256], "log": True, "step": 8},
        ),
    ],
)
def test_distribution_has_an_exact_equivalent(distribution, keys, expected):
    stage, notes = convert_sweep(parameters={"x": {"distribution": distribution, **keys}})
    assert stage.settings == {"x": expected} and notes == []


def test_search_keys_are_converted():
    grid = {"a": {"values": [1, 2, 3]}, "gpus": {"min": 1, "max": 4}}
    stage, _ = convert_sweep(method="grid", run_cap=None, parameters=grid)
    assert (stage.sampler, stage.trials, stage.pruner, stage.gpus) == ("grid", 12, "none", "auto")
    stage, notes = convert_sweep(
        method="bayes",
        metric={"name": "val/acc", "goal": "maximize", "target": 0.9},
        early_terminate={"type": "hyperband", "max_iter": 27, "s": 2},
        parameters=grid,
    )
    assert (stage.sampler, stage.maximize, stage.target) == ("auto", ["val/acc"], 0.9)
    assert (stage.trials, stage.pruner, stage.grace, stage.reduction) == (5, "halving", 3, 3)
    assert notes == []


def test_every_key_without_an_equivalent_is_named():
    stage, notes = convert_sweep(
        entity="lab",
        run_cap=None,
        metric={"name": "loss", "impute": "best"},
        early_terminate={"type": "hyperband", "min_iter": 1, "eta": 2.5, "strict": True},
        command=["${program}", "${args_json_file}", "--data=${envvar:DATA}"],
        parameters={
            "a": {"values": [1, 2], "probabilities": [0.1, 0.9]},
            "b": {"distribution": "normal", "mu": 10, "sigma": 1},
            "c": {"distribution": "log_uniform", "min": 0.001, "max": 0.1},
        },
    )
    expected_words = ["entity", "run_cap", "impute", "eta", "strict", "args_json_file", "envvar"]
    expected_words += ["appended", "a: probabilities", "b: normal", "c: W&B reads"]
    assert all(word in "\n".join(notes) for word in expected_words)
    assert len(notes) == len(expected_words)
    assert stage.settings["b"]["uniform"] == pytest.approx([8.04, 11.96], abs=1e-3)


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ({"min": 1}, "parameters.x: expected value, values, or both min and max"),
        ({"min": 2, "max": 1}, r"min \(2\) is above max \(1\)"),
        ({"min": "a", "max": 1}, "parameters.x.min: expected a number, got 'a'"),
        ({"distribution": "gamma"}, "parameters.x.distribution: expected 'constant'"),
        ({"distribution": "log_uniform_values", "min": 0, "max": 1}, "requires values above 0"),
        ({"distribution": "log_uniform", "min": 1, "max": 1000}, "overflow"),
        ({"distribution": "q_uniform", "min": 0, "max": 1, "q": 0}, "q must be above 0"),
        ({"values": []}, "parameters.x.values"),
        (0.1, "parameters.x: expected a mapping"),
    ],
)
def test_invalid_parameter_is_rejected_by_name(parameter, message):
    with pytest.raises(InputError, match=message):
        convert_sweep(parameters={"x": parameter})


def test_command_keeps_its_directory_and_never_overwrites_a_file(tmp_path):
    source_path, spec_path = tmp_path / "wandb.yaml", tmp_path / "specs/new.yaml"
    source_path.write_text(yaml.safe_dump(BASE_SWEEP | {"parameters": {"x": {"value": 1}}}))
    with pytest.raises(InputError, match=r"is a W&B sweep file.*sweep import"):
        load_spec(str(source_path))
    import_sweep(source_path, spec_path)
    assert Path(load_spec(str(spec_path)).custom["train"].folder).resolve() == tmp_path
    with pytest.raises(InputError, match="exists"):
        import_sweep(source_path, source_path)
    with pytest.raises(InputError, match="is not a W&B sweep file"):
        import_sweep(spec_path)
