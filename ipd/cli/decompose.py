"""The `ipd decompose` command, and the model options that other commands share with it."""

import enum
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ipd.config.nested_dict import merge_dicts
from ipd.config.overrides import parse_overrides
from ipd.errors import InputError
from ipd.files import replace_atomically
from ipd.inference.settings import Inference
from ipd.output_paths import choose_output_stems

if TYPE_CHECKING:
    from ipd.inference.model import Model


class OutputFormat(enum.StrEnum):
    png = "png"
    exr = "exr"
    npy = "npy"


ModelOption = Annotated[
    Path | None, typer.Option("--model", help="A model file. The default is the shipped model.")
]
DeviceOption = Annotated[str, typer.Option(help="The device to run on: auto, cpu or cuda.")]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")
]
TrustCodeOption = Annotated[
    bool, typer.Option("--trust-code", help="Run the code of a custom network in the model file.")
]
ROWS_PER_CONTACT_SHEET = 12


def load_model(
    path: Path | None, device: str, overrides: list[str] | None, trust_code: bool
) -> "Model":
    """Load a model, and apply the `--set` overrides to its inference settings."""
    from ipd.inference.model import Model

    model = Model.load(path, device, trust_code=trust_code)
    settings = merge_dicts(model.inference.to_dict(), *parse_overrides(overrides))
    return replace(model, inference=Inference.from_dict(settings))


def decompose(
    photos: Annotated[
        list[Path], typer.Argument(metavar="PHOTO|DIR...", help="Photos, or directories of photos.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for <stem>_albedo and <stem>_shading.")
    ],
    model_path: ModelOption = None,
    output_format: Annotated[
        OutputFormat, typer.Option("--format", help="PNG is sRGB; EXR and NPY are linear.")
    ] = OutputFormat.png,
    contact_sheet: Annotated[
        bool, typer.Option("--contact-sheet", help="Also write previews to sheet-N.png.")
    ] = False,
    linear: Annotated[
        bool, typer.Option("--linear", help="Treat 8- and 16-bit photos as linear, not sRGB.")
    ] = False,
    overrides: OverridesOption = None,
    device: DeviceOption = "auto",
    trust_code: TrustCodeOption = False,
) -> None:
    """Decompose photos into albedo and shading.

    An invalid photo is reported and skipped, and the exit status is then 2.
    """
    import numpy as np
    from PIL import Image

    from ipd.contact_sheet import make_contact_sheet, render_layer_thumbnails
    from ipd.images import expand_image_paths, read_image, write_image

    photo_paths = expand_image_paths(photos)
    model = load_model(model_path, device, overrides, trust_code).optimise_for(len(photo_paths))
    layer_names = ("albedo", "shading", "bars")[: 2 + model.decomposer.bars]
    suffixes = [f"_{name}.{output_format}" for name in layer_names]
    stems = choose_output_stems(photo_paths, output_directory, suffixes)
    output_directory.mkdir(parents=True, exist_ok=True)
    input_paths = {path.resolve() for path in photo_paths}
    numbered_paths = (output_directory / f"sheet-{number}.png" for number in itertools.count(1))
    sheet_paths = (path for path in numbered_paths if path.resolve() not in input_paths)
    sheet_rows: list[list[np.ndarray]] = []

    def write_layer(name: str, path: Path, layer: np.ndarray) -> None:
        with replace_atomically(path) as temporary_path:
            write_image(temporary_path, layer, brighten=name == "shading")

    def process_photo(path: Path, stem: str) -> None:
        photo = read_image(path, srgb=not linear)
        decomposition = model(photo)
        if contact_sheet:
            sheet_rows.append(render_layer_thumbnails(photo, decomposition))
        del photo
        output_paths = [output_directory / f"{stem}{suffix}" for suffix in suffixes]
        with ThreadPoolExecutor() as pool:
            list(pool.map(write_layer, layer_names, output_paths, decomposition))
        pattern = f"{output_directory / stem}_{{{','.join(layer_names)}}}.{output_format}"
        print(f"{path} -> {pattern}", flush=True)

    failure_count = 0
    for path, stem in zip(photo_paths, stems, strict=True):
        try:
            process_photo(path, stem)
        except InputError as error:
            print(error, file=sys.stderr)
            failure_count += 1
        if len(sheet_rows) == ROWS_PER_CONTACT_SHEET or (sheet_rows and path == photo_paths[-1]):
            with replace_atomically(next(sheet_paths)) as temporary_path:
                Image.fromarray(make_contact_sheet(sheet_rows)).save(temporary_path)
            sheet_rows.clear()
    if failure_count:
        raise InputError(f"{failure_count} of {len(photo_paths)} photos could not be decomposed.")
