"""Resolution of `train.start_from` to a model file.

The targets of `shipped` and of registry aliases can change, so a resumed sweep uses its copy.
"""

from collections.abc import Mapping
from pathlib import Path

from ipd.errors import InputError
from ipd.files import write_atomically
from ipd.inference.model import SHIPPED_MODEL_PATH
from sweep import environment
from sweep.hashing import compute_file_digest
from sweep.stages.base import StoredHeaders
from sweep.stages.decomposition.datasets import INITIAL_MODEL_KEY
from sweep.storage.backends import open_store
from sweep.storage.datasets import StoredDataset
from sweep.study.header import SweepHeader


def _download_registered_model(uri: str) -> Path:
    # `--dry-run` needs MLflow, which is slow to import, only for a registered model.
    from sweep.tracking.client import connect_to_mlflow
    from sweep.tracking.registry import ModelRegistry, parse_model_uri

    registry = ModelRegistry(connect_to_mlflow())
    cache_directory = environment.get_sweep_home() / "cache"
    with registry.download_version(registry.require_version(*parse_model_uri(uri))) as loaded:
        path = cache_directory / f"{compute_file_digest(loaded.file)}.safetensors"
        write_atomically(path, loaded.file.read_bytes())
    return path


def _fetch_stored_model(header: SweepHeader) -> Path:
    extras = StoredDataset(header.identity.data["extras"])
    path = extras.fetch(open_store(header.store)) / INITIAL_MODEL_KEY
    if not path.exists():
        raise InputError(f"{path}: this sweep's initial model is missing. Use a new --name.")
    return path


def resolve_initial_model(
    source: str, stored_headers: StoredHeaders, data_digests: Mapping[str, str]
) -> Path:
    """Return the local path of the initial model.

    Args:
        source: The value of `train.start_from`: `shipped`, a `models:/` URI or a file path.
        stored_headers: Lists the sweeps that this one may resume.
        data_digests: The digests of the decomposer's other datasets, which a resumed sweep shares.
    """
    if source != "shipped" and not source.startswith("models:/"):
        return Path(source).expanduser()
    for header in stored_headers():
        has_same_data = data_digests.items() <= header.identity.data.items()
        if has_same_data and header.identity.settings.get("train", {}).get("start_from") == source:
            return _fetch_stored_model(header)
    return SHIPPED_MODEL_PATH if source == "shipped" else _download_registered_model(source)
