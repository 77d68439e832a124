"""The commands that start sweeps: `run`, `further` and `rescore`."""

import logging
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ipd.errors import InputError
from sweep.cli import slurm
from sweep.cli.arguments import JsonOption, SweepOption, TrialArgument, open_trial
from sweep.cli.output import print_json, reserve_stdout
from sweep.redaction import MASK, mask_secrets

if TYPE_CHECKING:
    from sweep.pipeline import Pipeline

logger = logging.getLogger(__name__)


def _create_directory_option(help_text: str) -> Any:
    return typer.Option(metavar="DIR", help=help_text)


SpecArgument = Annotated[
    str | None,
    typer.Argument(
        help="A YAML spec file, or a preset: smoke, quick, adapt, gpu, paper, ablations, "
        "paradigms, views, illuminant or rendered. Default: quick, or adapt if --stacks is set."
    ),
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting with a YAML value, as in train.trials=20. Can be repeated.",
    ),
]
NameOption = Annotated[
    str | None,
    typer.Option(
        "--name",
        metavar="NAME",
        help="The sweep's name. Reusing a name resumes that sweep. Default: derived from the "
        "spec, data and code.",
    ),
]
BenchmarkOption = Annotated[
    str | None,
    typer.Option(metavar="DIR|iiw", help="Labelled images on which decomposers are evaluated."),
]
DryRunOption = Annotated[
    bool,
    typer.Option("--dry-run", help="Print the resolved spec and the planned work, then exit."),
]
AcceptCodeChangeOption = Annotated[
    bool,
    typer.Option(
        "--accept-code-change",
        help="Resume the sweep in --name even though your code has changed since it started.",
    ),
]
SlurmOption = Annotated[
    str | None,
    typer.Option(
        "--slurm",
        metavar="OPTIONS",
        help="Submit the sweep as a Slurm job with these sbatch options, as in "
        "'--nodes=2 --gpus-per-node=4 --time=4:00:00'. It is requeued until the sweep finishes.",
    ),
]
PhotosOption = Annotated[
    str | None,
    _create_directory_option("Unlabelled photos, for real training tiles and the colour palette."),
]
ScenesOption = Annotated[
    str | None, _create_directory_option("Scenes to which the illuminant prior is fitted.")
]
RendersOption = Annotated[
    str | None, _create_directory_option("Rendered training images with ground-truth albedo.")
]
StacksOption = Annotated[
    str | None,
    _create_directory_option(
        "Aligned photos of each scene under several lights, for training and evaluation."
    ),
]
TexturesOption = Annotated[
    str | None, _create_directory_option("Albedo textures for the synthetic training images.")
]
FurnitureOption = Annotated[
    str | None, _create_directory_option("Sweet Home 3D libraries for the rendered training views.")
]
SkiesOption = Annotated[
    str | None, _create_directory_option("Environment maps for the rendered training views.")
]


def run_sweep(
    spec: SpecArgument = None,
    name: NameOption = None,
    overrides: OverridesOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    photos: PhotosOption = None,
    benchmark: BenchmarkOption = None,
    scenes: ScenesOption = None,
    renders: RendersOption = None,
    stacks: StacksOption = None,
    textures: TexturesOption = None,
    furniture: FurnitureOption = None,
    skies: SkiesOption = None,
    accept_code_change: AcceptCodeChangeOption = False,
    sbatch_options: SlurmOption = None,
) -> None:
    """Run a sweep. Repeat the command to resume it, or raise its budget to extend it."""
    from sweep.pipeline import Pipeline
    from sweep.spec.loader import load_spec

    source = spec or ("adapt" if stacks else "quick")
    loaded_spec = load_spec(
        source,
        overrides,
        name=name,
        photos=photos,
        benchmark=benchmark,
        scenes=scenes,
        renders=renders,
        stacks=stacks,
        textures=textures,
        furniture=furniture,
        skies=skies,
    )
    if accept_code_change and not loaded_spec.name:
        raise InputError("--accept-code-change requires the --name of the sweep to resume")
    pipeline = Pipeline(loaded_spec, source)
    _run_pipeline(
        pipeline, as_json, sbatch_options, dry_run=dry_run, accept_code_change=accept_code_change
    )


def continue_trial(
    reference: TrialArgument,
    sweep_name: SweepOption = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a setting of the trial. Give the new total length, as in epochs=20.",
        ),
    ] = None,
    as_json: JsonOption = False,
    sbatch_options: SlurmOption = None,
) -> None:
    """Continue training a complete trial from its last checkpoint, as a new trial."""
    from ipd.config.nested_dict import merge_dicts
    from ipd.config.overrides import parse_overrides
    from sweep.pipeline import Pipeline
    from sweep.spec.loader import build_spec

    trial = open_trial(reference, sweep_name)
    name, raw_spec = trial.sweep.name, dict(trial.sweep.header.spec)
    trial_key = f"{trial.result.short_name}-{trial.record.number}"
    function = raw_spec.get("custom", {}).get(trial.result.stage, {}).get("function")
    # `sweep.search` stores a bare function name, which cannot be imported from here.
    if function is not None and not {":", "."}.intersection(function):
        example = f"further={{{trial.record.number}: {{'epochs': 20}}}}"
        raise InputError(f"{name} was started from Python. Call sweep.search again with {example}.")
    if MASK in str(raw_spec):
        raise InputError(
            f"the secrets of {name} are not stored. Run its spec again, "
            f"with --name {name} --set further.{trial_key}.KEY=VALUE."
        )
    raw_spec["further"] = {trial_key: merge_dicts({}, *parse_overrides(overrides))}
    raw_spec["store"] = trial.sweep.header.store
    _run_pipeline(Pipeline(build_spec(raw_spec, name, name=name), name), as_json, sbatch_options)


def rescore_sweep(
    source_name: Annotated[
        str, typer.Argument(metavar="SWEEP", help="A sweep whose `train` stage has finished.")
    ],
    benchmark: BenchmarkOption = None,
    name: NameOption = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
    sbatch_options: SlurmOption = None,
) -> None:
    """Refine and evaluate an earlier sweep's finalists on another benchmark, without training."""
    from sweep.pipeline import Pipeline
    from sweep.spec.loader import build_spec
    from sweep.study.reader import require_header
    from sweep.study.storage import StudyStorage

    header = require_header(StudyStorage(), source_name)
    inherited_keys = ["seed", "metric", "benchmark_margin", "promote", "score_test"]
    if benchmark is None:
        inherited_keys += ["benchmark", "stacks"]
    raw_spec = {key: header.spec[key] for key in inherited_keys if key in header.spec}
    refine = header.spec.get("refine", {})
    raw_spec["refine"] = refine | {"finalists_from": refine.get("finalists_from") or source_name}
    raw_spec["store"] = header.store
    spec = build_spec(raw_spec, source_name, overrides, name=name, benchmark=benchmark)
    _run_pipeline(Pipeline(spec, f"{source_name}-rescored"), as_json, sbatch_options)


def run_submitted_sweep(name: str) -> None:
    """Run the sweep that `--slurm` submitted, unless its code or data have changed since then."""
    from sweep.pipeline import Pipeline
    from sweep.slurm.submission import Submission
    from sweep.spec.identity import SweepIdentity
    from sweep.spec.loader import build_spec

    submission = Submission.load(name)
    pipeline = Pipeline(build_spec(submission.spec, submission.source), submission.source)
    identity, submitted = pipeline.identity, SweepIdentity.model_validate(submission.identity)
    changes = [*identity.find_changed_code(submitted), *identity.find_differences(submitted)]
    if changes or pipeline.name != name:
        raise InputError(
            f"the code or data of {name} changed after its submission "
            f"({', '.join(changes) or 'a file that its trials read'}). Submit it again."
        )
    _run_pipeline(
        pipeline,
        as_json=False,
        accept_code_change=submission.accept_code_change,
        interrupt_message="Interrupted.",
    )


def _run_pipeline(
    pipeline: Pipeline,
    as_json: bool,
    sbatch_options: str | None = None,
    *,
    dry_run: bool = False,
    accept_code_change: bool = False,
    interrupt_message: str = "Interrupted. Run the same command to resume the sweep.",
) -> None:
    from sweep.reporting.progress import TerminalDisplay

    json_stream = reserve_stdout() if as_json else None
    for warning in pipeline.warnings:
        logger.warning("Warning: %s", warning)
    if dry_run:
        document = _print_dry_run(pipeline)
        if json_stream:
            print_json(document, json_stream)
        return
    if sbatch_options is not None:
        job = slurm.submit_pipeline(pipeline, sbatch_options, accept_code_change=accept_code_change)
        if json_stream:
            print_json(job, json_stream)
        return
    try:
        finished = pipeline.run(TerminalDisplay(), accept_code_change=accept_code_change)
    except KeyboardInterrupt:
        print(interrupt_message, file=sys.stderr)
        raise typer.Exit(130) from None
    # Importing these only now lets Ray start sooner.
    from sweep.reporting.json_output import serialize_sweep
    from sweep.reporting.terminal import print_summary

    print_summary(finished.stored)
    if json_stream:
        print_json(serialize_sweep(finished.stored, finished.find_run_id), json_stream)


def _print_dry_run(pipeline: Pipeline) -> dict[str, Any]:
    """Print the resolved spec and the planned work, and return them as a JSON document."""
    import yaml

    from sweep.reporting.progress import build_table, create_console
    from sweep.results.formatting import format_duration

    name, spec = pipeline.name, mask_secrets(pipeline.spec.dump_explicit_settings())
    costs = [cost for stage in pipeline.stages for cost in stage.estimate_costs()]
    total_s = sum(cost.core_seconds or 0 for cost in costs)
    console = create_console()
    spec_yaml = yaml.safe_dump(spec | {"name": name}, sort_keys=False, default_flow_style=None)
    console.print(spec_yaml, soft_wrap=True)
    rows = [
        {
            "step": cost.search,
            "trials": cost.trials or "",
            **({"CPU time": format_duration(cost.core_seconds)} if total_s else {}),
            "work": cost.basis,
        }
        for cost in costs
    ]
    console.print(build_table(rows))
    if total_s:
        is_partial = any(cost.core_seconds is None for cost in costs)
        console.print(
            f"\n{'The steps with an estimate take' if is_partial else 'This takes'} about "
            f"{format_duration(total_s)} on one CPU core, without early stopping. "
            "GPU time is not estimated.",
            soft_wrap=True,
        )
    return {"name": name, "spec": spec, "plan": list(map(asdict, costs)), "core_seconds": total_s}
