"""The `ipd illuminant` command."""

import dataclasses
import functools
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ipd.cli.decompose import OutputFormat
from ipd.errors import InputError
from ipd.files import replace_atomically

if TYPE_CHECKING:
    from ipd.illuminant.photo import Light

logger = logging.getLogger(__name__)


def illuminant(
    photos: Annotated[
        list[Path], typer.Argument(help="Photos, or directories of photos.", metavar="PHOTO...")
    ],
    prior_path: Annotated[
        Path | None,
        typer.Option(
            "--prior", help="A prior's JSON file.", show_default="the shipped prior for the kind"
        ),
    ] = None,
    kind: Annotated[
        Literal["raw", "rendered"] | None,
        typer.Option(
            help="Whether the photos are sensor data (raw) or already white-balanced (rendered).",
            show_default="raw for raw files and with --camera",
        ),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", help="Write each white-balanced photo here as <stem>_balanced, in sRGB."
        ),
    ] = None,
    output_format: Annotated[
        OutputFormat, typer.Option("--format", help="The output format. EXR and NPY are linear.")
    ] = OutputFormat.png,
    camera_name: Annotated[
        str | None,
        typer.Option(
            "--camera",
            help="The photos' colour space: srgb, linear-srgb, lms, xyz or a camera in --cameras.",
            show_default="srgb",
        ),
    ] = None,
    cameras_path: Annotated[
        Path | None,
        typer.Option("--cameras", help="A CSV table of matrices from linear camera RGB to XYZ."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Estimate the illuminant colour of photos, and optionally white-balance them."""
    import numpy as np

    from ipd.illuminant.cameras import read_cameras, resolve_camera, select_camera
    from ipd.illuminant.estimator import Estimator, load_shipped_estimator
    from ipd.illuminant.photo import apply_white_balance, estimate_light
    from ipd.images import expand_image_paths, write_image

    paths = expand_image_paths(photos)
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError("\n".join(f"{path}: no such file" for path in missing))
    output_paths = (
        _choose_output_paths(paths, output_directory, output_format) if output_directory else {}
    )
    selected_camera = select_camera(camera_name, read_cameras(cameras_path))
    user_estimator = Estimator.load(prior_path) if prior_path else None

    @functools.cache
    def warn_once(message: str) -> None:
        logger.warning("%s: %s", prior_path, message)

    if user_estimator and user_estimator.metadata.get("simulated"):
        warn_once("this prior was fitted to simulated scenes and a simulated observer.")

    def process_photo(path: Path) -> dict[str, Any]:
        camera = resolve_camera(path, selected_camera)
        image, photo_kind = camera.read_image(path), kind or camera.kind
        estimator = user_estimator or load_shipped_estimator(photo_kind)
        if estimator.kind != photo_kind:
            warn_once(
                f"this prior is for {estimator.kind} photos, "
                f"and may be inaccurate for {photo_kind} photos."
            )
        try:
            light = estimate_light(image, estimator, camera)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        result = {"photo": str(path), "kind": photo_kind, **dataclasses.asdict(light)}
        if output_path := output_paths.get(path):
            output_path.parent.mkdir(parents=True, exist_ok=True)
            balanced = apply_white_balance(image, np.array(light.uv), camera)
            if output_path.suffix == ".png":
                balanced = balanced.clip(0, max(1, image.max()))
            with replace_atomically(output_path) as temporary_path:
                write_image(temporary_path, balanced)
            result["balanced"] = str(output_path)
        if not as_json:
            output_note = f"; wrote {output_path}" if output_path else ""
            print(f"{path}: {_format_light(light)}; kind: {photo_kind}{output_note}", flush=True)
        return result

    results, error_messages = [], []
    for path in paths:
        try:
            results.append(process_photo(path))
        except InputError as error:
            error_messages.append(str(error))
    if as_json and results:
        print(json.dumps({"photos": results}, indent=2))
    if error_messages:
        raise InputError("\n".join(error_messages))


def _choose_output_paths(
    paths: list[Path], output_directory: Path, output_format: OutputFormat
) -> dict[Path, Path]:
    from ipd.output_paths import choose_output_stems

    suffix = f"_balanced.{output_format}"
    stems = choose_output_stems(paths, output_directory, [suffix])
    return {
        path: output_directory / f"{stem}{suffix}" for path, stem in zip(paths, stems, strict=True)
    }


def _format_light(light: "Light") -> str:
    text = f"u′v′ ({light.uv[0]:.4f}, {light.uv[1]:.4f}), 90% radius {light.radius_90:.4f}"
    if light.cct_k is None or light.cct_interval_k is None:
        return f"{text}; colour temperature undefined (too far from the Planckian locus)"
    low_k, high_k = (round(bound_k, -1) for bound_k in light.cct_interval_k)
    return (
        f"{text}; {round(light.cct_k, -1):.0f} K (90% interval: {low_k:.0f} to {high_k:.0f}), "
        f"Duv {light.duv:+.4f}"
    )
