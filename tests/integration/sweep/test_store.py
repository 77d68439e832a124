"""Contract tests of the object store, for a directory and for a real S3 server."""

import json
import os
import pickle
import random
import subprocess
import sys
import time
from unittest import mock

import pytest
from botocore.exceptions import ClientError

from infra.tracking_server import prepare_bucket
from sweep import environment
from sweep.cleanup.garbage_collection import find_garbage
from sweep.errors import SweepFailed
from sweep.execution.checkpoints import CheckpointStore
from sweep.storage import backends, snapshots
from sweep.storage.backends import open_store
from sweep.storage.datasets import LocalFiles
from sweep.storage.shards import ShardRequest
from tests.helpers.cloud import add_prefix_scoped_key, use_temporary_credentials
from tests.helpers.harness import create_isolated_env, run_stack
from tests.helpers.proxy import FaultProxy


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with run_stack(tmp_path_factory.mktemp("s3"), ["s3"]) as stack:
        with mock.patch.dict(os.environ, create_isolated_env(stack.get_env_vars()), clear=True):
            prepare_bucket()
        add_prefix_scoped_key(stack)
        yield stack


@pytest.fixture
def s3_proxy(users, s3):
    """Route S3 requests through a proxy, and yield it."""
    user = users(s3)
    with FaultProxy(s3.ports["s3"]) as fault_proxy:
        user.env_vars["AWS_ENDPOINT_URL"] = fault_proxy.url
        with user.activate_env():
            yield fault_proxy


@pytest.fixture(params=["directory", "s3"])
def store(request, users, tmp_path):
    user = users(request.getfixturevalue("s3") if request.param == "s3" else None)
    with user.activate_env():
        object_store = open_store(
            f"s3://sweep/{tmp_path.name}" if request.param == "s3" else str(tmp_path / "store")
        )
        yield object_store


def test_objects_are_written_listed_and_deleted(store):
    for key in ("a/1", "a/b/é 2", "ab/3"):
        store.write(key, b"four")
    assert store.list_sizes("a") == {"a/1": 4, "a/b/é 2": 4} and store.list_sizes("none") == {}
    store.delete("a/1")
    store.delete("a/1")
    assert (store.read("a/1"), store.exists("a/1"), store.exists("ab/3")) == (None, False, True)


def test_file_is_stored_in_chunks_and_a_corrupt_chunk_is_detected(store, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "CHUNK_BYTES", 1000)
    source, content = tmp_path / "source", random.Random(0).randbytes(2500)
    source.write_bytes(content)
    entry = snapshots.ChunkStore(store, "trial").upload({source: source.stat()})[source]
    snapshots.ChunkStore(store, "trial").download({tmp_path / "copy": entry})
    assert len(entry.chunks) == 3 and (tmp_path / "copy").read_bytes() == content
    store.write(f"trial/chunks/{entry.chunks[1]}", b"damaged")
    with pytest.raises(SweepFailed, match="missing or corrupt"):
        snapshots.ChunkStore(store, "trial").download({tmp_path / "other": entry})


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b""]
)
def test_shard_is_regenerated_only_if_it_is_corrupt(store, corrupt):
    generate_calls = []
    shard = ShardRequest("shards/x", lambda _: generate_calls.append(1) or b"payload")
    assert shard.load(store) == shard.load(store) == b"payload" and len(generate_calls) == 1
    store.write(shard.key, corrupt(store.read(shard.key)))
    assert shard.load(store) == store.get(shard.key) == b"payload" and len(generate_calls) == 2


def test_datasets_are_addressed_by_content(store, tmp_path):
    (file := tmp_path / "photo").write_bytes(b"one")
    first = LocalFiles({"sub/é.png": file}).upload(store)
    file.write_bytes(b"two")
    second = LocalFiles({"sub/é.png": file}).upload(store)
    assert [(dataset.fetch(store) / "sub/é.png").read_bytes() for dataset in (first, second)] == [
        b"one",
        b"two",
    ]


def test_garbage_excludes_models_and_the_shards_of_running_sweeps(store):
    for key in (
        "shards/live",
        "shards/dead",
        "mlflow/s/model",
        "sweeps/s/train/0/keep/last",
        "sweeps/s/train/1/checkpoints/1",
    ):
        store.put(key, b"")
    for name, age_s in (("live", 5), ("dead", 500)):
        store.put(
            f"live/{name}",
            json.dumps({"time": time.time() - age_s, "keys": [f"shards/{name}"]}).encode(),
        )
    assert [key for sizes in find_garbage(store).values() for key in sizes] == ["shards/dead"]


def test_access_check_leaves_no_object(store):
    store.check_access()
    assert store.list_sizes("") == {}


def test_large_checkpoint_uses_a_multipart_upload(s3_proxy, monkeypatch):
    min_part_bytes = 5 * 2**20  # S3's minimum.
    monkeypatch.setattr(backends, "MULTIPART_CHUNK_BYTES", min_part_bytes)
    checkpoints = CheckpointStore(open_store("s3://sweep/parts"), "trial")
    checkpoint = random.Random(0).randbytes(2 * min_part_bytes + 1)
    checkpoints.save([], checkpoint)
    sizes = [len(body) for method, _, _, body in s3_proxy.requests if method == "PUT"]
    assert len(sizes) == 3 and max(sizes) == min_part_bytes
    assert checkpoints.load_latest() == ([], checkpoint)


@pytest.mark.parametrize("is_in_profile", [False, True])
def test_s3_compatible_server_receives_checksums_only_if_requested(
    s3_proxy, monkeypatch, tmp_path, is_in_profile
):
    if is_in_profile:
        (tmp_path / "config").write_text(f"[profile team]\nendpoint_url = {s3_proxy.url}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_PROFILE", "team")
        monkeypatch.delenv("AWS_ENDPOINT_URL")

    def has_checksum():
        backends.S3Store("s3://sweep").write("summed", b"data")
        return any("checksum" in name.lower() for name in s3_proxy.requests[-1][2])

    assert not has_checksum()
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    assert has_checksum()


@pytest.mark.parametrize(("region", "has_constraint"), [("us-east-1", False), ("eu-west-1", True)])
def test_bucket_is_created_once_in_the_configured_region(
    s3_proxy, monkeypatch, region, has_constraint
):
    monkeypatch.setenv("AWS_DEFAULT_REGION", region)
    monkeypatch.setenv("SWEEP_STORE", f"s3://{region}")
    assert prepare_bucket() == prepare_bucket() == f"s3://{region}"
    (body,) = (body for _, path, _, body in s3_proxy.requests if path == f"/{region}")
    assert (f"<LocationConstraint>{region}<".encode() in body) == has_constraint


def test_access_denied_for_a_missing_object_is_treated_as_missing(s3_proxy):
    store, denied = open_store("s3://sweep"), (403, b"<Error><Code>AccessDenied</Code></Error>")
    s3_proxy.response_overrides[404] = denied
    assert store.read("absent") is None
    s3_proxy.response_overrides[200] = denied
    with pytest.raises(SweepFailed, match="AccessDenied"):
        store.read("absent")


def test_instance_role_needs_access_to_only_one_prefix(users, s3, monkeypatch):
    monkeypatch.setattr(backends, "MULTIPART_CHUNK_BYTES", 5 * 2**20)
    user = users(s3)
    with use_temporary_credentials(user, "role"), user.activate_env():
        store = open_store(prepare_bucket())
        store.check_access()
        store.write("a/large", bytes(6 * 2**20))
        assert store.list_sizes("a") == {"a/large": 6 * 2**20} and store.read("a/absent") is None
        store.delete_prefix("a")
        assert not store.exists("a/large")
        with pytest.raises(ClientError, match="403"):
            store.client.head_bucket(Bucket="sweep")
        with pytest.raises(SweepFailed, match="AccessDenied"):
            open_store("s3://sweep/other").write("a", b"")


def test_cached_sso_login_is_found_under_the_home_of_a_local_ray_cluster(users, s3):
    """Simulate a shard actor, which first imports this package by unpickling a store."""
    user = users(s3)
    with user.activate_env():
        pickled_store = pickle.dumps(open_store("s3://sweep/team"))
    with use_temporary_credentials(user, "profile"), user.activate_env():
        env_vars = environment.create_ray_head_env_vars(user.directory / "ray")
        code = "import pickle, sys; pickle.load(sys.stdin.buffer).write('by profile', b'')"
        subprocess.run([sys.executable, "-c", code], input=pickled_store, env=env_vars, check=True)
    with users(s3).activate_env():
        assert open_store("s3://sweep/team").exists("by profile")
