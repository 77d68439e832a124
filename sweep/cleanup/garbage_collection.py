"""Detection of the objects that can be deleted from the store without losing any result."""

from sweep.storage.layout import (
    CHECKPOINT_FILES,
    CHECKPOINTS,
    CHUNKS,
    FINAL_SNAPSHOT,
    LAST_CHECKPOINT,
)
from sweep.storage.object_store import ObjectStore
from sweep.storage.shards import list_keys_in_use
from sweep.study.reader import StoredSweep
from sweep.study.storage import StudyStorage


def _get_ended_trial_prefixes() -> set[str]:
    storage = StudyStorage()
    return {
        result.get_trial_prefix(record)
        for name in storage.list_sweep_names()
        for result in StoredSweep.open(name, storage).searches.values()
        for record in result.records
        if record.has_ended
    }


def find_garbage(store: ObjectStore) -> dict[str, dict[str, int]]:
    """Find unused shards and obsolete checkpoints, but never a model, artifact or dataset.

    Returns:
        For a description of each kind of object, the objects' sizes in bytes by key.
    """
    # List the shards before the heartbeats: a sweep marks a shard as in use before creating it.
    shards = store.list_sizes("shards")
    keys_in_use, ended_prefixes = list_keys_in_use(store), _get_ended_trial_prefixes()
    trial_files = store.list_sizes("sweeps")
    obsolete_prefixes = {f"{prefix}/{CHECKPOINTS}" for prefix in ended_prefixes}
    chunk_prefixes = {FINAL_SNAPSHOT: CHUNKS, LAST_CHECKPOINT: f"{CHECKPOINT_FILES}/{CHUNKS}"}
    obsolete_prefixes |= {
        f"{prefix}/{chunk_prefix}"
        for prefix in ended_prefixes
        for manifest_name, chunk_prefix in chunk_prefixes.items()
        if f"{prefix}/{manifest_name}" not in trial_files
    }
    return {
        "shards that no running sweep uses": {
            key: size for key, size in shards.items() if key not in keys_in_use
        },
        "checkpoints of finished trials": {
            key: size
            for key, size in trial_files.items()
            if key.rpartition("/")[0] in obsolete_prefixes
        },
    }
