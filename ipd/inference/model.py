"""`Model` and `decompose`: the public interface to a trained decomposer and its file format."""

import contextlib
import copy
import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, get_args, overload

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ipd.compilation import COMPILED_DEVICE_TYPE
from ipd.decomposer import Decomposer
from ipd.devices import choose_device, configure_malloc, enforce_precision, has_fast_bf16
from ipd.errors import InputError
from ipd.inference.averaging import count_network_pixels
from ipd.inference.conversion import (
    ArrayPhoto,
    Encoding,
    TensorDecomposition,
    to_linear_photo,
    to_tensor_layers,
)
from ipd.inference.full_size import Decomposition
from ipd.inference.pipeline import decompose_photos
from ipd.inference.prediction import predict_layers, predict_layers_compiled
from ipd.inference.settings import Inference
from ipd.network_settings import Network
from ipd.usercode.importer import SourceBundle
from ipd.usercode.plugins import deserialize_bundle, load_entry_point, serialize_bundle

FORMAT_VERSION = 2
"""Version 2 added a custom network's source and arguments, and the tile size."""
SHIPPED_MODEL_PATH = Path(__file__).parent.parent / "data" / "decomposer.safetensors"
MIN_COMPILED_PIXELS = 5e10
"""On a GPU, compilation saves time if the network processes more than about this many pixels."""


def _resolve_network_code(
    network: Network, embedded_code: dict[str, Any] | None, *, trust_code: bool
) -> SourceBundle | None:
    """Return the source of a model file's custom network, or None for the built-in network.

    Without `trust_code`, a file may only name a class that is importable here, with no arguments.
    """
    if not network.custom:
        return None
    if trust_code and embedded_code:
        return deserialize_bundle(embedded_code)
    installed_code = SourceBundle(network.custom, {}, "")
    if trust_code or not (embedded_code or network.arguments):
        return installed_code
    if not network.arguments and ".py:" not in network.custom:
        with contextlib.suppress(InputError):
            load_entry_point(installed_code)
            return installed_code
    raise InputError(
        f"loading this model would run the code of its network, {network.custom}. If you trust "
        "its author, add --trust-code (trust_code=True in Python, train.trust_code in a spec)."
    )


@dataclass(frozen=True)
class Model:
    """A trained decomposer with its inference settings, stored as one safetensors file.

    Create one with `Model.load`, and pass it to `ipd.decompose` or call it on a linear photo. It is
    immutable: `dataclasses.replace` gives a copy with other `inference` settings.

    Attributes:
        decomposer: The network, as a `torch.nn.Module` in evaluation mode.
        inference: The settings for tiling, averaging and post-processing.
        threshold: The WHDR threshold that was best on the `select` split, if the model has one.
        metadata: The model's provenance, such as its recipe and the metric of `threshold`.
        compile: Whether batches of full-size tiles use `torch.compile`. See `optimise_for`.
    """

    decomposer: Decomposer
    inference: Inference = field(default_factory=Inference)
    threshold: float | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    compile: bool = False

    @classmethod
    def from_weights(
        cls,
        network: Network,
        weights: Mapping[str, Tensor],
        *,
        bars: bool,
        device: torch.device,
        code: SourceBundle | None = None,
        **fields: Any,
    ) -> Self:
        """Create a model from a copy of a decomposer's state dict.

        Args:
            network: The architecture.
            weights: The state dict.
            bars: Whether the network predicts the `bars` layer.
            device: The device to run on.
            code: The source of a custom network.
            **fields: Other attributes of the model, such as `inference`.
        """
        configure_malloc()
        decomposer = Decomposer(network, bars=bars, code=code)
        decomposer.load_state_dict(weights)
        decomposer.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return cls(decomposer.eval().requires_grad_(False), **fields)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        device: str | torch.device = "auto",
        *,
        trust_code: bool = False,
    ) -> Self:
        """Read a model file.

        Args:
            path: A file from `sweep export` or `ipd train`. The default is the shipped model.
            device: `cpu`, `cuda`, `cuda:N`, or `auto` for the GPU if torch can use one.
            trust_code: Allow running the source code that a model with a custom network contains.
                Set it only for files from an author that you trust.

        Returns:
            The model, on `device`.

        Raises:
            InputError: The file cannot be read, is not a model, has a newer format or needs
                `trust_code`; or `device` is unavailable.
        """
        file = SHIPPED_MODEL_PATH if path is None else Path(path)
        try:
            return cls.from_bytes(file.read_bytes(), device, trust_code=trust_code)
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}") from error
        except InputError as error:
            raise InputError(f"{file}: {error}") from error

    @classmethod
    def from_bytes(
        cls, data: bytes, device: str | torch.device = "auto", *, trust_code: bool = False
    ) -> Self:
        """Deserialise `data`, the content of a model file. Otherwise this is the same as `load`."""
        try:
            weights = safetensors.torch.load(data)
            safetensors_header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            header = json.loads(safetensors_header["__metadata__"]["ipd"])
        except (safetensors.SafetensorError, KeyError) as error:
            raise InputError(
                "not a decomposer model; create one with `sweep export` or `ipd train`"
            ) from error
        if header["version"] > FORMAT_VERSION:
            raise InputError(
                f"the model has format {header['version']}, which needs a later release"
            )
        network = Network.from_dict(header["network"])
        return cls.from_weights(
            network,
            weights,
            bars=header["bars"],
            device=choose_device(device),
            code=_resolve_network_code(network, header.get("code"), trust_code=trust_code),
            inference=Inference.from_dict(header["inference"]),
            threshold=header["threshold"],
            metadata=header["notes"],
        )

    def to_bytes(self) -> bytes:
        """Return the content of a model file, including the source of a custom network."""
        return self._serialize(FORMAT_VERSION)

    def to_identity_bytes(self) -> bytes:
        """Serialise the model for a digest that must not depend on FORMAT_VERSION.

        The header has the lowest version that can represent this model.
        """
        has_tile_px = "tile_px" in self.decomposer.settings.to_identity_dict()
        return self._serialize(2 if self.decomposer.code or has_tile_px else 1)

    def _serialize(self, version: int) -> bytes:
        header = {
            "version": version,
            "network": self.decomposer.settings.to_identity_dict(),
            "bars": self.decomposer.bars,
            "inference": self.inference.to_identity_dict(),
            "threshold": self.threshold,
            "notes": dict(self.metadata),
        }
        if (code := self.decomposer.code) and code.files:
            header["code"] = serialize_bundle(code)
        weights = {
            key: value.cpu().contiguous() for key, value in self.decomposer.state_dict().items()
        }
        return safetensors.torch.save(weights, {"ipd": json.dumps(header)})

    @property
    def resolved_inference(self) -> Inference:
        """The `inference` settings, with a `tile_px` of 0 replaced by the training tile size."""
        tile_px = self.inference.tile_px or self.decomposer.settings.tile_px
        return replace(self.inference, tile_px=tile_px)

    @property
    def device(self) -> torch.device:
        """The device that the network runs on."""
        return next(self.decomposer.parameters()).device

    def optimise_for(self, photo_count: int) -> Self:
        """Choose between compiled and eager execution.

        Args:
            photo_count: The number of photos that will be decomposed.

        Returns:
            A copy of the model, whose `compile` is True only if it runs on a GPU and compilation
            would reduce the total time.
        """
        settings = self.resolved_inference
        size = (2 * settings.working_px // 3, settings.working_px)
        pixel_count = photo_count * count_network_pixels(size, settings)
        is_compilable = self.device.type == COMPILED_DEVICE_TYPE
        return replace(self, compile=is_compilable and pixel_count > MIN_COMPILED_PIXELS)

    def to_device(self, device: str | torch.device) -> Self:
        """Return this model if it is on `device`, and otherwise a copy that is."""
        target = choose_device(device)
        if target.type == self.device.type and target.index in (None, self.device.index):
            return self
        return replace(self, decomposer=copy.deepcopy(self.decomposer).to(target), compile=False)

    def __call__(self, photo: np.ndarray) -> Decomposition:
        """Decompose a photo that is already linear. `ipd.decompose` also accepts files and sRGB.

        Args:
            photo: A linear RGB float32 array of shape (H, W, 3), with finite, non-negative values.

        Returns:
            The layers, at the photo's size.
        """
        return self.decompose_many([photo])[0]

    def decompose_many(self, photos: Sequence[np.ndarray]) -> list[Decomposition]:
        """Decompose linear photos of any sizes. Those with one aspect ratio run in batches."""
        settings, device = self.resolved_inference, self.device
        bf16 = settings.precision == "auto" and has_fast_bf16(device)

        def predict(tiles: Tensor) -> Tensor:
            # Any other shape depends on the photo, and each would be compiled separately.
            is_full_size = min(tiles.shape[2:]) >= settings.tile_px and len(tiles) > 1
            function = predict_layers_compiled if self.compile and is_full_size else predict_layers
            with enforce_precision(settings.precision):
                return function(self.decomposer, tiles.contiguous(), bf16)

        return decompose_photos(photos, predict, settings, device)


ModelSource = Model | str | os.PathLike[str] | None
_MAX_PENDING_PIXELS = 2**25
"""`decompose` processes the photos that it has decoded once they have this many pixels."""


@functools.cache
def _load_shipped_model(device: torch.device) -> Model:
    return Model.load(device=device)


def _resolve_model(
    model: ModelSource, device: str | torch.device | None, photos: Sequence[Any]
) -> Model:
    """Return `model` on `device`, with the defaults that `decompose` documents."""
    if isinstance(model, Model):
        return model if device is None else model.to_device(device)
    if device is None:
        gpus = (photo.device for photo in photos if isinstance(photo, Tensor) and photo.is_cuda)
        device = next(gpus, choose_device())
    return (
        _load_shipped_model(choose_device(device)) if model is None else Model.load(model, device)
    )


def _decompose_all(model: Model, photos: Sequence[Any], encoding: Encoding) -> list[Decomposition]:
    results: list[Decomposition] = []
    pending: list[np.ndarray] = []
    for index, photo in enumerate(photos):
        try:
            pending.append(to_linear_photo(photo, encoding))
        except InputError as error:
            raise InputError(
                f"photo[{index}]: {error}" if len(photos) > 1 else str(error)
            ) from error
        if sum(image.size // 3 for image in pending) >= _MAX_PENDING_PIXELS:
            results += model.decompose_many(pending)
            pending.clear()
    return results + model.decompose_many(pending)


@overload
def decompose(photo: ArrayPhoto, model: ModelSource = None, **options: Any) -> Decomposition: ...
@overload
def decompose(photo: Tensor, model: ModelSource = None, **options: Any) -> TensorDecomposition: ...
@overload
def decompose(
    photo: list[Any] | tuple[Any, ...], model: ModelSource = None, **options: Any
) -> list[Any]: ...
def decompose(
    photo: ArrayPhoto | Tensor | list[Any] | tuple[Any, ...],
    model: ModelSource = None,
    *,
    device: str | torch.device | None = None,
    encoding: Encoding = "auto",
    **settings: Any,
) -> Decomposition | TensorDecomposition | list[Any]:
    """Decompose photos into linear albedo and shading, whose product is the linear photo.

    | Type of `photo` | Colour encoding by default |
    | --- | --- |
    | Path or PIL image | As its metadata declares, else sRGB. Its orientation tag is applied. |
    | Array, (H, W, 3) or (H, W) | uint8 and uint16 are sRGB, and floats are linear. |
    | Tensor, (3, H, W) or (B, 3, H, W) | sRGB. Floats are from 0 to 1, as in torchvision. |

    Args:
        photo: One of the types above, or a list of single photos of any sizes. A batch or a list is
            faster than a loop.
        model: A `Model`, or the path of a model file, which is read again on every call. The
            default is the shipped model, which is loaded once.
        device: Where the network runs: `cpu`, `cuda`, `cuda:N` or `auto`. The default is the device
            of a `Model`, else the GPU that `photo` is on, else `auto`.
        encoding: `linear` treats the values as linear, and `srgb` those of an array as sRGB.
        **settings: Inference settings that override the model's, such as `working_px=512`.

    Returns:
        A `Decomposition` of (H, W, 3) arrays or, for a tensor, a `TensorDecomposition` of its shape
        on its device. Both are linear RGB in float32. A list gives a list with one for each photo.

    Raises:
        InputError: A photo, a setting or the model file is invalid. A model file that contains a
            custom network's code must first be loaded with `Model.load(path, trust_code=True)`.
    """
    if encoding not in get_args(Encoding):
        raise InputError(f"encoding: expected auto, srgb or linear, got {encoding!r}")
    is_list = isinstance(photo, list | tuple)
    is_batch = isinstance(photo, Tensor) and photo.ndim == 4 and photo.shape[1] in (1, 3, 4)
    photos: list[Any] = list(photo) if is_list or is_batch else [photo]  # type: ignore[arg-type]
    if is_batch and not photos:
        raise InputError("expected a batch of at least 1 photo, got 0")
    model = _resolve_model(model, device, photos)
    model = replace(model, inference=Inference.from_dict(model.inference.to_dict() | settings))
    layers = _decompose_all(model, photos, encoding)
    if isinstance(photo, Tensor):
        return to_tensor_layers(layers, photo)
    results = [
        to_tensor_layers([result], source) if isinstance(source, Tensor) else result
        for source, result in zip(photos, layers, strict=True)
    ]
    return results if is_list else results[0]
