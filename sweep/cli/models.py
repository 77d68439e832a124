"""The model registry commands: `promote`, `rollback` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ipd.errors import InputError
from ipd.files import check_suffix, write_atomically
from sweep.cli.arguments import SweepOption, TrialArgument, open_trial
from sweep.naming import BUILTIN_MODEL_NAMES
from sweep.results.formatting import format_paths

if TYPE_CHECKING:
    from sweep.tracking.registry import ModelRegistry

DEFAULT_MODEL = BUILTIN_MODEL_NAMES[0]
_MODEL_HELP = f"The registered model: {', '.join(BUILTIN_MODEL_NAMES)}, or a stage's `register`."


def _open_registry() -> ModelRegistry:
    from sweep.tracking.client import connect_to_mlflow
    from sweep.tracking.registry import ModelRegistry

    return ModelRegistry(connect_to_mlflow())


def promote_trial(
    reference: TrialArgument,
    sweep_name: SweepOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Promote the model even if it loses the comparison.")
    ] = False,
) -> None:
    """Register a trial's model, and promote it if it beats the current champion.

    The exit status is 1 if the model is registered but not promoted.
    """
    from sweep.stages import promotion

    trial = open_trial(reference, sweep_name)
    winners = promotion.list_winners(trial.result)
    is_custom = trial.sweep.header.is_custom_stage(trial.result.stage)
    if is_custom and reference.strip().endswith("best") and len(winners) > 1:
        names = format_paths(list(map(trial.result.format_trial_name, winners)))
        raise InputError(f"no trial is the best on every objective. Choose from {names}.")
    version = promotion.promote_trial(trial, force=force)
    version_name = f"Version {version.version} of {version.name}"
    reason = version.tags.get("reason", "")
    if version.tags["promoted"] == "true":
        print(f"{version_name} is the champion. {reason}")
        return
    print(f"{version_name} is not the champion. {reason}\nAdd --force to promote it anyway.")
    raise typer.Exit(1)


def roll_back_model(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)] = DEFAULT_MODEL,
) -> None:
    """Restore the champion alias to the version that the current champion replaced."""
    version = _open_registry().roll_back(model)
    print(f"Version {version.version} of {model} is the champion again.")


def export_model(
    model: Annotated[
        str,
        typer.Argument(
            help=f"{_MODEL_HELP} Append @ALIAS or /VERSION to select a version other than the "
            "champion."
        ),
    ] = DEFAULT_MODEL,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out",
            help="The output file or directory. A name that ends in .onnx selects the ONNX "
            "format. Default: the working directory.",
        ),
    ] = None,
    linear: Annotated[
        bool,
        typer.Option("--linear", help="Make the ONNX input linear float32 instead of sRGB uint8."),
    ] = False,
) -> None:
    """Export a registered model.

    A built-in model is one file, for the `ipd` commands or for onnxruntime. A custom stage's model
    is a directory with its settings, lineage and files.
    """
    from sweep.stages.user_models.files import FILES_URI_TAG, export_version
    from sweep.tracking.registry import parse_model_uri

    has_output_path = output_path is not None
    registry, output_path = _open_registry(), output_path or Path()
    is_onnx = output_path.suffix.lower() == ".onnx" and not output_path.is_dir()
    if linear and not is_onnx:
        raise InputError(f"--linear requires an --out that ends in .onnx, got {output_path}")
    version = registry.require_version(*parse_model_uri(model))
    default_name = f"{version.name}-v{version.version}"
    if FILES_URI_TAG in version.tags:
        if is_onnx:
            raise InputError(f"only {DEFAULT_MODEL} can be exported to ONNX, got {version.name}")
        if not has_output_path or (output_path.is_dir() and any(output_path.iterdir())):
            output_path /= default_name
        export_version(version, output_path)
        print(output_path)
        return
    with registry.download_version(version) as downloaded:
        content, suffix = downloaded.file.read_bytes(), downloaded.file.suffix
    if is_onnx and suffix == ".safetensors":
        from sweep.stages.decomposition.onnx_export import convert_to_onnx

        content, suffix = convert_to_onnx(content, linear=linear), ".onnx"
    if output_path.is_dir():
        output_path /= f"{default_name}{suffix}"
    check_suffix(output_path, suffix)
    write_atomically(output_path, content)
    print(output_path)
