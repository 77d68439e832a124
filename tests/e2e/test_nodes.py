"""Tests on a Ray cluster whose nodes share no files, including the examples.

The head node runs no trials.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

import sweep
from infra.services import SERVICES, get_ray_temp_directory
from ipd.onnx_export.model import TOLERANCE, create_onnx_session
from sweep.execution.processes import kill_session
from sweep.storage.backends import open_store
from tests.helpers.harness import (
    FUNCTIONS_FILE,
    ROOT,
    copy_rooms,
    create_isolated_env,
    is_alive,
    run_stack,
    skip_unless,
    wait_until,
)

LOAD_MODEL_SCRIPT = """
import pathlib, mlflow, numpy
model_uri = "models:/ipd-decomposer/2"
model = mlflow.pyfunc.load_model(model_uri)
assert model.predict(numpy.ones((9, 9, 3)))["albedo"].shape == (9, 9, 3)
print(pathlib.Path(mlflow.pyfunc.get_model_dependencies(model_uri)).read_text())
"""
EXTRA_FILES = {
    "helper.py": "OFFSET = 30",
    "offset.txt": "400",
    "rank.py": """
import json
from os import environ

gpus = len(environ["CUDA_VISIBLE_DEVICES"].split(","))
unique_port = environ["MASTER_PORT"] != "29500"
if environ["RANK"] == "0":
    print(json.dumps({"ranks": environ["WORLD_SIZE"], "gpus": gpus, "unique_port": unique_port}))
""",
    "f.py": """
import os, pathlib, helper, mlflow, sweep
from sklearn.linear_model import Ridge

mlflow.sklearn.autolog(log_models=False, log_datasets=False)
OFFSET = int(pathlib.Path(__file__).with_name("offset.txt").read_text())

def fit(x):
    Ridge().fit([[0], [1], [2]], [0, 1, 2])
    mlflow.log_metric("user_metric", 5)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "", "expected no GPU to be assigned"
    return {"loss": x + helper.OFFSET + OFFSET, "is_from_wheel": "site-packages" in sweep.__file__}
""",
}
FAKE_AUTOSCALER_SCRIPT = """
import os
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig
groups = [NodeGroupConfig(name="gpu", resources={"CPU": 2, "GPU": 1}, max_count=2)]
GcsClient(os.environ["RAY_ADDRESS"]).report_cluster_config(ClusterConfig(node_group_configs=groups).SerializeToString())
"""
SCALE_FROM_ZERO_SCRIPT = """
import json, os, ray, sys, time
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig
from sweep.execution.ray_backend import shard_pool
from sweep.execution.ray_backend.cluster import Cluster
from sweep.execution.resources import Resources
from sweep.storage.backends import open_store

class Request:
    def __init__(self, key):
        self.key = key
    def load(self, store):
        store.write(self.key, ray.get_runtime_context().get_node_id().encode())

def poll_until(condition):
    while not (value := condition()):
        pool.poll(0.1)
        time.sleep(0.05)
    return value

def count_requested_cores():
    return sum(item.count for item in get_cluster_resource_state(gcs).pending_resource_requests)

def count_live_actors():
    return sum(actor["State"] != "DEAD" for actor in ray._private.state.actors().values())

gcs, cluster = GcsClient(os.environ["RAY_ADDRESS"]), Cluster.connect(None)
groups = [
    NodeGroupConfig(name="cpu", resources={"CPU": 2}, max_count=2),
    NodeGroupConfig(name="gpu", resources={"CPU": 4, "GPU": 1}, max_count=8),
]
gcs.report_cluster_config(ClusterConfig(node_group_configs=groups).SerializeToString())
sizes = (Resources(1, 0), Resources(4, 0), Resources(1, 1))
slot_counts = [size.count_slots(*cluster.list_potential_nodes(size)) for size in sizes]

shard_pool.IDLE_TIMEOUT_S = 1
store, results = open_store(os.environ["SWEEP_STORE"]), []
pool = shard_pool.ShardPool(store, cluster, results.append)
pool.submit(Request(f"scale/{index}") for index in range(9))
poll_until(lambda: count_requested_cores() == 4)
print("requested", count_live_actors(), "actors", file=sys.stderr, flush=True)
poll_until(lambda: len(results) == 9 and not count_live_actors() and not count_requested_cores())
head_id = ray.get_runtime_context().get_node_id().encode()
head_count = sum(store.read(result.key) == head_id for result in results)
errors = [result.error for result in results if result.error]
print(json.dumps({"slots": slot_counts, "shards_on_head": head_count, "errors": errors}))
"""
TWO_GPU_TASKS_SCRIPT = """
import os
from sweep.execution.ray_backend.cluster import Cluster
from sweep.execution.resources import Resources
cluster = Cluster.connect(None)
print(len({cluster.run_function(Resources(1, 1), os.getpid) for _ in range(2)}), "processes")
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory, wheel_env_vars):
    home = tmp_path_factory.mktemp("stack")
    with run_stack(home, SERVICES, cpus=0, **wheel_env_vars) as stack:
        yield stack


@pytest.fixture
def user(users, stack, wheel_env_vars):
    user = users(stack)
    user.env_vars |= wheel_env_vars
    shutil.copytree(ROOT / "examples", user.directory / "examples")
    return user


def submit_job(user, *command):
    """Submit a Ray job without --working-dir, so that Ray uploads no files."""
    command_line = shlex.join(["env", "--chdir", str(user.directory), *map(str, command)])
    return user.start("ray", "job", "submit", "--", "sh", "-c", command_line)


def run_job(user, *command):
    """Submit a Ray job, wait until it succeeds and return its log."""
    return submit_job(user, *command).wait_for_exit().log


@pytest.fixture
def add_node(stack, tmp_path, wheel_env_vars):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    skip_unless(subprocess.run([*unshare_command, "true"]).returncode == 0, "a mount namespace")
    nodes = []

    def start_node(gpus=0, hidden_paths=(), **env_vars):
        gcs_address = stack.get_env_vars()["RAY_ADDRESS"]
        hidden_paths = [*hidden_paths, stack.home, tmp_path, get_ray_temp_directory(stack.secrets)]
        script = ROOT / "tests/helpers/second_node.py"
        node = subprocess.Popen(
            [*unshare_command, sys.executable, script, gcs_address, str(gpus), *hidden_paths],
            env=create_isolated_env(stack.get_env_vars() | wheel_env_vars | env_vars),
            cwd="/",
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        nodes.append(node)
        assert node.stdout.readline() == b"joined\n"
        return node

    yield start_node
    for node in nodes:
        # After SIGTERM, a raylet deregisters. After SIGKILL, the head still lists it as alive.
        children = psutil.Process(node.pid).children()
        raylets = [child for child in children if is_alive(child) and child.name() == "raylet"]
        for raylet in raylets:
            raylet.terminate()
        wait_until(lambda raylets=raylets: not any(map(is_alive, raylets)), 30)
        kill_session(node.pid)
        node.wait()


@pytest.mark.long
def test_encoder_example_trains_continues_and_exports_without_its_source_files(user, add_node):
    weights = Path(os.environ.get("HF_HUB_CACHE", ""), "models--timm--resnet18.a1_in1k")
    skip_unless(weights.is_dir(), "timm with its weights (`make test-long`)")
    add_node()
    job = user.start_sweep("run", "examples/descent.yaml", "--set=store=local")
    assert "s3://" in job.wait_for_exit(2).log
    (photos := user.directory / "photos").mkdir()
    (photo := photos / "Küche 1.JPG").write_bytes((ROOT / "ipd/data/rooms/002.jpg").read_bytes())
    overrides = ["trials=1", "images=32", "batch=4", "reports=2", "paradigm.dictionary_size=8"]
    args = [
        "-m",
        "sweep.run",
        "examples/encoder/encoder.yaml",
        "--name=encoder",
        "--photos",
        photos,
    ]
    args += ["--benchmark", copy_rooms(user.directory / "rooms", 5), "--set=train.real_share=0.5"]
    run_job(user, sys.executable, *args, *(f"--set=train.{item}" for item in overrides))
    user.start_sweep("further", "train-0", "--set=images=64").wait_for_exit()
    original, continued = user.audit_sweep("encoder").stages["train"].records
    assert [report.step for report in continued.reports] == [16, 32, 64]
    assert continued.state == "complete"
    assert continued.reports[1].metrics == original.reports[1].metrics
    parents = [run.data.tags.get("continues") for run in user.list_runs("encoder")]
    assert parents.count("train-0") == 1

    shutil.rmtree(user.directory / "examples")
    user.env_vars["HF_HUB_CACHE"] = str(user.directory / "no weights")
    for name in ("m.safetensors", "m.onnx"):
        user.run_cli("export", "ipd-decomposer/2", "--out", name)
    decompose = ["ipd", "decompose", photo, "--model=m.safetensors", "--out=.", "--format=npy"]
    user.start(*decompose, "--trust-code", "--set=precision=fp32").wait_for_exit()
    session = create_onnx_session((user.directory / "m.onnx").read_bytes())
    albedo, _ = session.run(None, {"photo": np.asarray(Image.open(photo))})
    assert np.abs(albedo - np.load(user.directory / "Küche 1_albedo.npy")).max() < TOLERANCE
    assert "timm==" in user.start("python", "-c", LOAD_MODEL_SCRIPT).wait_for_exit().log


@pytest.mark.long
def test_script_example_and_function_run_on_a_node_without_their_files(user, add_node):
    add_node(gpus=2)
    spec = yaml.safe_load((user.directory / "examples/script/spirals.yaml").read_text())
    overrides = {"trials": 2, "epochs": 3, "finalists": 1, "lr": {"log": [0.01, 0.02]}, "width": 64}
    spec["custom"]["spirals"] |= overrides
    spec["custom"]["f"] = {"function": "f.py:fit", "minimize": "loss", "x": 2}
    command = "torchrun --nproc-per-node {gpus} rank.py"
    spec["custom"]["ranks"] = {"command": command, "minimize": "ranks", "gpus": 2}
    for name, text in (EXTRA_FILES | {"s.yaml": yaml.safe_dump(spec)}).items():
        (user.directory / "examples/script" / name).write_text(text)
    log = run_job(user, sys.executable, "-m", "sweep.run", "examples/script/s.yaml", "--name=s")
    assert "spirals: the finalists" in log
    searches = user.audit_sweep("s").searches
    assert searches["spirals"].rank_trials()[0].metrics["accuracy"] > 0.8
    assert searches["spirals-seeds"].records[0].settings["seed"] == 1
    assert searches["f"].records[0].metrics == {"loss": 2 + 30 + 400, "is_from_wheel": 1}
    assert searches["ranks"].records[0].metrics == {"ranks": 2, "gpus": 2, "unique_port": 1}
    (run,) = (run for run in user.list_runs("s") if run.data.tags["stage"] == "f")
    assert "training_r2_score" in run.data.metrics and run.data.metrics["user_metric"] == 5
    user.run_cli("show", "spirals-best", "--save", "best")
    assert (user.directory / "best/checkpoints/last.pt").stat().st_size > 10_000
    assert "on the MLflow server" in user.run_cli("delete", "s", "--yes")
    with user.activate_env():
        assert not any(run.info.run_id in key for key in open_store("s3://sweep").list_sizes(""))


@pytest.mark.long
def test_notebook_example_displays_progress_and_extends_its_search(user, add_node):
    add_node()
    execute = Path(sys.executable).with_name("jupyter-execute")
    run_job(user, execute, "examples/notebook.ipynb", "--output=done")
    cells = json.loads((user.directory / "examples/done.ipynb").read_text())["cells"]
    first, second = (cell["outputs"] for cell in cells if "sweep.search(" in str(cell["source"]))
    assert "display_data" in {output["output_type"] for output in first}
    assert "<table>" in str(first[-1]["data"]["text/html"]) and "Best: trial" in str(first[-1])
    assert "Resuming" in str(second) and "is widened" in str(second)
    with user.activate_env():
        trials = sweep.trials()
    assert len(trials) == 30 and trials["metrics.accuracy"].max() > 0.93
    assert set(trials.state) == {"complete", "pruned"}


def run_gpu_function(user, function, **settings):
    """Run a search over `function` from gpu_functions.py, and return its trial records."""
    shutil.copy(ROOT / "tests/helpers/gpu_functions.py", user.directory)
    spec, name = user.write_spec(function, **settings)
    spec.write_text(spec.read_text().replace(str(FUNCTIONS_FILE), "gpu_functions.py"))
    user.start_sweep("run", spec).wait_for_exit()
    return user.audit_sweep(name).stages["f"].records


@pytest.mark.long
def test_function_gets_a_gpu_by_default_and_cuda_error_replaces_its_actor(user, add_node):
    add_node(gpus=2)
    first, second, third = run_gpu_function(
        user, "raise_errors", trials=3, concurrency=1, sampler="random"
    )
    assert [record.state for record in (first, second, third)] == ["failed", "complete", "complete"]
    old_pid, new_pid = (report.metrics["pid"] for report in second.reports)
    assert first.metrics["pid"] == old_pid != new_pid == third.metrics["pid"]
    assert third.metrics["visible_gpus"] == 1
    assert "CUDNN_STATUS_EXECUTION_FAILED" in user.run_cli("log", "1")


@pytest.mark.long
def test_new_worker_reuses_the_compilation_cache(user, add_node):
    add_node(gpus=1)
    (record,) = run_gpu_function(user, "compile_twice", trials=1)
    assert [report.metrics["cache_hits"] for report in record.reports] == [0, 1]
    assert record.metrics["is_under_home"]


@pytest.mark.long
def test_each_gpu_task_gets_a_new_process_to_release_gpu_memory(user, add_node):
    add_node(gpus=1)
    assert "2 processes" in user.start("python", "-c", TWO_GPU_TASKS_SCRIPT).wait_for_exit().log


@pytest.mark.long
def test_sweep_is_rejected_if_a_node_lacks_the_driver_release(user, add_node, wheel_env_vars):
    add_node(hidden_paths=[Path(wheel_env_vars["PYTHONPATH"], "sweep/doctor")])
    log = user.start_sweep("run", user.write_spec("count_steps")[0]).wait_for_exit(2).log
    assert "The node 127.0.0.1, with 2 CPU" in log and "Install the driver's versions" in log


@pytest.mark.long
def test_sweep_waits_for_the_autoscaler_shares_a_gpu_and_survives_node_loss(user, add_node):
    user.start("python", "-c", FAKE_AUTOSCALER_SCRIPT).wait_for_exit()
    spec, name = user.write_spec("check_shared_gpu", trials=2, gpus=0.5)
    job = user.start_sweep("run", spec)
    job.wait_for("waiting for the autoscaler to add a node with 1 CPU and 0.5 GPU")
    node = add_node(gpus=1)
    job.wait_for_exit()
    records = user.audit_sweep(name).stages["f"].records
    assert [record.metrics["loss"] for record in records] == [0, 0]

    spec, name = user.write_spec("count_steps", trials=1, steps=12, pause=0.3)
    job = user.start_sweep("run", spec)
    job.wait_for(lambda: (0, 3) in user.read_marks(name))
    kill_session(node.pid)
    add_node()
    job.wait_for_exit()
    assert len(user.audit_sweep(name).stages["f"].records[0].reports) == 12
    assert user.read_marks(name).count((0, 0)) == 1


@pytest.mark.long
def test_doctor_requests_a_node_and_both_doctor_and_sweep_report_its_faults(user, add_node, stack):
    user.start("python", "-c", FAKE_AUTOSCALER_SCRIPT).wait_for_exit()
    job = submit_job(user, "sweep", "doctor", "--json")
    job.wait_for("Asking the autoscaler for a node with 2 CPU and 1 GPU")
    add_node(gpus=1, CUDA_VISIBLE_DEVICES="99", CC="absent", AWS_ACCESS_KEY_ID="invalid")
    log = job.wait_for_exit(1).log
    result = json.loads(re.search(r'^{"ready.*', log, re.MULTILINE)[0])
    driver, cluster, head, node = (
        {check["check"]: check["status"] for check in location["checks"]}
        for location in result["places"]
    )
    passed = dict.fromkeys(("package", "store", "database", "MLflow"), "ok")
    failed = dict.fromkeys(("store", "GPU", "compiler"), "failed")
    assert passed.items() <= driver.items() & head.items() and cluster == {"Ray": "ok"}
    assert (passed | failed).items() <= node.items()
    assert not result["ready"] and "Fix: Install gcc" in log
    assert not any(secret in log for secret in stack.secrets.values())
    with user.activate_env():
        assert not re.search(r"\bcheck[-.]", " ".join(open_store("s3://sweep").list_sizes("")))

    spec, name = user.write_spec("count_steps")
    log = user.start_sweep("run", spec).wait_for_exit(2).log
    assert "with 2 CPU and 1 GPU" in log and "Correct AWS_ACCESS_KEY_ID" in log
    assert name not in user.run_cli("list")


@pytest.mark.long
def test_cluster_without_workers_adds_only_cpu_nodes_for_shards_and_releases_them(user, add_node):
    job = user.start("python", "-c", SCALE_FROM_ZERO_SCRIPT)
    job.wait_for("requested 0 actors")
    add_node()
    # CPU trials use both CPU nodes, or else one GPU node. GPU trials use all 8 GPU nodes.
    assert job.wait_for_exit().json == {"slots": [4, 1, 8], "shards_on_head": 0, "errors": []}
