"""Workloads for `benchmarks.scale`.

Each function writes the inputs of one size to a directory, and yields the commands to time there.
"""

import json

import cv2
import numpy as np
import yaml

from benchmarks.sweeps import create_trials_spec
from ipd.evaluation.benchmark import ROOMS_DIRECTORY

PHOTOS = [cv2.imread(str(path)) for path in sorted(ROOMS_DIRECTORY.glob("*.jpg"))]
ONE_TRAINING = (
    "--set train.trials=1 --set train.images=32 --set train.reports=1 --set illuminant=null"
)


def _write_photos(directory, count):
    """Write `count` distinct photos of 512×384 pixels, the size of IIW's."""
    directory.mkdir()
    for number in range(count):
        photo = cv2.resize(PHOTOS[number % len(PHOTOS)], (512, 384))
        photo[0, : 1 + number // len(PHOTOS)] = 0
        cv2.imwrite(str(directory / f"{number}.jpg"), photo)


def _write_benchmark(directory, image_count, judgements_per_image):
    _write_photos(directory, image_count)
    documents = [
        json.loads(path.read_text()) for path in sorted(ROOMS_DIRECTORY.glob("[0-9]*.json"))
    ]
    for number in range(image_count):
        document = documents[number % len(documents)]
        comparisons = np.resize(document["intrinsic_comparisons"], judgements_per_image).tolist()
        (directory / f"{number}.json").write_text(
            json.dumps(document | {"intrinsic_comparisons": comparisons})
        )


def prepare_megapixels(directory, size):
    width = int((size * 1.5e6) ** 0.5)
    photo = cv2.resize(PHOTOS[2], (width, int(width / 1.5)))
    noise = np.random.default_rng(0).integers(8, size=photo.shape, dtype=np.uint8)
    cv2.imwrite(str(directory / "photo.jpg"), cv2.add(photo, noise))
    yield "ipd decompose photo.jpg --out out"
    yield "ipd decompose photo.jpg --out out --format exr"
    yield "ipd illuminant photo.jpg --out out"


def prepare_photos(directory, size):
    _write_photos(directory / "photos", size)
    yield "ipd decompose photos --out out"
    yield "ipd illuminant photos"


def prepare_training_photos(directory, size):
    _write_photos(directory / "photos", size)
    yield f"sweep run smoke --photos photos --set refine=null {ONE_TRAINING}"


def prepare_judgements(directory, size):
    _write_benchmark(directory / "set", 80, size // 80)
    yield "ipd evaluate set --baseline photo --split all"


def prepare_benchmark_images(directory, size):
    _write_benchmark(directory / "set", size, 170)
    yield "ipd evaluate set"
    yield f"sweep run smoke --name a --benchmark set {ONE_TRAINING}"
    yield "sweep rescore a --benchmark set --set refine.trials=1"
    best = json.loads((yield "sweep status a --json"))["stages"]["train"]["best"]
    yield f"sweep promote {best['run_id']} --force"
    yield "sweep rollback"
    yield "sweep export"


def prepare_dictionary(directory, size):
    yield f"ipd train --out model --set images=320 --set paradigm.dictionary_size={size}"


def prepare_samples(directory, size):
    yield f"ipd paradigms --out samples.png --count {size} --set paradigm.mixture.shapes=1"


def prepare_trials(directory, size):
    (directory / "spec.yaml").write_text(yaml.safe_dump(create_trials_spec(size)))
    yield "sweep run spec.yaml"
    yield f"sweep run spec.yaml --set custom.quick.trials={size + 1}"
    yield f"sweep run quick --dry-run --set train.trials={size}"
    for command in ("status", "report", "trials", "clean", "schema", "ui --no-browser"):
        yield f"sweep {command}"


BASE_SIZES = {
    prepare_megapixels: 2.4,
    prepare_photos: 20,
    prepare_training_photos: 300,
    prepare_judgements: 40_000,
    prepare_benchmark_images: 50,
    prepare_dictionary: 4000,
    prepare_samples: 6,
    prepare_trials: 500,
}
