"""`sweep doctor` on one machine. test_nodes.py runs it on a cluster."""

import pytest

from sweep.doctor.gpu import verify_computation
from tests.helpers.cloud import (
    SECRET,
    add_prefix_scoped_key,
    require_tls,
    use_temporary_credentials,
)
from tests.helpers.harness import find_free_port, run_stack

CREATE_BUCKET = "from infra.tracking_server import prepare_bucket; prepare_bucket()"


def index_checks(document):
    return [{result["check"]: result for result in group["checks"]} for group in document["places"]]


@pytest.mark.long
def test_each_unreachable_server_is_reported_with_a_remedy_and_without_its_secret(users):
    user, closed_address = users(), f"127.0.0.1:{find_free_port()}"
    user.env_vars |= {
        "SWEEP_STORE": "s3://sweep",
        "AWS_ENDPOINT_URL": f"http://{closed_address}",
        "SWEEP_STUDY_DB": f"postgresql://me:hunter2@{closed_address}/sweep",
        "MLFLOW_TRACKING_URI": f"http://me:hunter2@{closed_address}",
        "RAY_ADDRESS": closed_address,
    }
    job = user.start_sweep("doctor", "--json").wait_for_exit(1)
    driver, cluster = index_checks(job.json)
    expected_variables = {
        "store": "AWS_PROFILE",
        "database": "SWEEP_STUDY_DB",
        "MLflow": "MLFLOW_TRACKING_URI",
    }
    for name, variable in (expected_variables | {"Ray": "RAY_ADDRESS"}).items():
        result = (driver | cluster)[name]
        assert result["status"] == "failed" and variable in result["advice"]
    assert driver["package"]["status"] == "ok" and not job.json["ready"]
    assert "hunter2" not in job.log and "Traceback" not in job.log


@pytest.mark.long
@pytest.mark.parametrize("credential_source", ["role", "profile"])
def test_the_cloud_recipes_pass_the_doctor_and_run_a_sweep(users, tmp_path, credential_source):
    with run_stack(tmp_path / "stack", ["postgres", "s3"]) as stack:
        user = users(stack)
        user.start("python", "-c", CREATE_BUCKET).wait_for_exit()
        add_prefix_scoped_key(stack)
        user.env_vars |= require_tls(stack)
        with use_temporary_credentials(user, credential_source):
            job = user.start_sweep("doctor", "--json").wait_for_exit()
            driver, _, node = index_checks(job.json)
            assert job.json["ready"] and "with TLS" in driver["database"]["detail"]
            assert node["store"]["status"] == node["database"]["status"] == "ok"
            spec, name = user.write_spec("count_steps", trials=2, pruner="none")
            run = user.start_sweep("run", spec).wait_for_exit()
            assert "(2 complete)" in run.log and name in user.run_cli("list")
        assert SECRET not in job.log + run.log


@pytest.mark.long
def test_the_compilers_check_passes_with_inductor_on_a_cpu():
    from torch._dynamo.utils import counters

    graph_count = counters["stats"]["unique_graphs"]
    verify_computation("cpu", compiled=True)
    assert counters["stats"]["unique_graphs"] == graph_count + 1
