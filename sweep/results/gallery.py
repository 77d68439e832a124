"""Images of the same samples from several models, for the HTML report's image viewer."""

import base64
from dataclasses import dataclass
from typing import Any, Self


def encode_image(image: bytes) -> str:
    """Encode an image file as base64 text."""
    return base64.b64encode(image).decode()


@dataclass(frozen=True)
class GallerySample:
    """Every model's output for one input, such as a photo."""

    name: str
    images: list[list[bytes]]
    """PNG or JPEG files, indexed by model and then by layer. A model without output has `[]`."""
    captions: list[str]
    """One caption per model."""
    label: str = ""
    """The thumbnail's text, such as "worst". It defaults to `name`."""

    def to_json(self) -> dict[str, Any]:
        """Return the stored representation."""
        return {
            "name": self.name,
            "images": [list(map(encode_image, layers)) for layers in self.images],
            "captions": self.captions,
            "note": self.label,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        images = [list(map(base64.b64decode, layers)) for layers in stored["images"]]
        return cls(stored["name"], images, stored["captions"], stored["note"])


@dataclass(frozen=True)
class Gallery:
    """A set of samples, each with the output of every model."""

    title: str
    text: str
    models: list[str]
    """The models' names. The viewer initially shows the first three side by side."""
    layers: list[str]
    """The names of the images that a model produces for one sample."""
    samples: list[GallerySample]

    def to_json(self) -> dict[str, Any]:
        """Return the stored representation."""
        return {
            "title": self.title,
            "text": self.text,
            "models": self.models,
            "layers": self.layers,
            "exhibits": [sample.to_json() for sample in self.samples],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        samples = list(map(GallerySample.from_json, stored["exhibits"]))
        return cls(stored["title"], stored["text"], stored["models"], stored["layers"], samples)
