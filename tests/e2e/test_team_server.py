"""Two users of one MLflow server that has passwords, and may be behind nginx."""

import os
import uuid

import mlflow
import pytest
import yaml

from sweep.doctor.results import run_check
from sweep.doctor.services import check_mlflow_writes
from sweep.storage.backends import open_store
from sweep.study.reader import StoredSweep
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.experiment import MlflowExperiment
from tests.helpers import model_functions
from tests.helpers.harness import User, run_stack
from tests.helpers.mlflow_servers import (
    PASSWORD,
    create_auth_client,
    get_login_env_vars,
    run_mlflow_server,
    run_nginx,
)

LARGE_BYTES = 12 * 2**20


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with run_mlflow_server(tmp_path_factory.mktemp("mlflow")) as port:
        yield port


@pytest.fixture
def admin(port, tmp_path):
    user = User(tmp_path / "admin")
    user.env_vars |= get_login_env_vars(port, "admin")
    return user


@pytest.fixture
def create_member(users, admin, port):
    def create():
        user, user_name = users(), uuid.uuid4().hex
        with admin.activate_env():
            create_auth_client().create_user(user_name, PASSWORD)
        user.env_vars |= get_login_env_vars(port, user_name)
        return user

    return create


def check_mlflow(user):
    with user.activate_env():
        return run_check("MLflow", lambda: check_mlflow_writes(str(user.directory / "store")))


def write_spec(user, model_name, **keys):
    stage = {"function": f"{model_functions.__file__}:fit", "minimize": "loss", "offset": 1}
    spec = {"name": model_name, "custom": {"f": stage | {"register": model_name} | keys}}
    (path := user.directory / "spec.yaml").write_text(yaml.safe_dump(spec))
    return path


def load_records(user, name):
    with user.activate_env():
        stages = StoredSweep.open(name).stages
    return stages["f"].records if stages else []


def use_port(user, port):
    user.env_vars["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"


def test_doctor_reports_a_builtin_model_that_only_another_user_may_change(create_member):
    owner, second_user = create_member(), create_member()
    with owner.activate_env():
        connect_to_mlflow().create_registered_model("ipd-rendered-prior")
    assert check_mlflow(owner).status == "ok"
    result = check_mlflow(second_user)
    assert result.status == "failed" and "ipd-rendered-prior" in result.detail
    assert "EDIT permission" in result.advice
    with owner.activate_env():
        client = connect_to_mlflow()
        assert [(model.name, model.tags) for model in client.search_registered_models()] == [
            ("ipd-rendered-prior", {})
        ]
        client.delete_registered_model("ipd-rendered-prior")


def test_doctor_reports_the_default_upload_limit_of_nginx(admin, port, tmp_path):
    with run_nginx(tmp_path / "nginx", port) as proxy_port:
        use_port(admin, proxy_port)
        result = check_mlflow(admin)
    assert result.status == "failed" and "client_max_body_size" in result.advice


@pytest.mark.parametrize("is_created_by_a_sweep", [True, False])
def test_sweeps_of_two_users_with_one_name_have_separate_experiments(
    create_member, tmp_path, is_created_by_a_sweep
):
    name, experiment_ids = uuid.uuid4().hex, []
    first_user, second_user = create_member(), create_member()
    if not is_created_by_a_sweep:
        with first_user.activate_env():
            connect_to_mlflow().create_experiment(name)
    order = (first_user, second_user) if is_created_by_a_sweep else (second_user, first_user)
    for user in order * 2:
        with user.activate_env():
            prefix = f"sweeps/{name}-{user.directory.name}"
            arguments = connect_to_mlflow(), name, prefix, open_store(str(tmp_path))
            experiment = MlflowExperiment.find_or_create(*arguments)
            experiment.get_or_create_report_run(prefix, "")
            experiment_ids.append(experiment.id)
    assert experiment_ids[0] != experiment_ids[1] and experiment_ids[:2] == experiment_ids[2:]


@pytest.mark.long
def test_second_user_is_refused_before_training_and_registers_once_permitted(create_member, admin):
    owner, second_user = create_member(), create_member()
    owner.start_sweep("run", write_spec(owner, "shared", offset=2)).wait_for_exit()
    spec = write_spec(second_user, "shared")
    assert "EDIT permission" in second_user.start_sweep("run", spec).wait_for_exit(2).log
    assert load_records(second_user, "shared") == []
    with admin.activate_env():
        create_auth_client().grant_user_permission(
            second_user.env_vars["MLFLOW_TRACKING_USERNAME"], "registered_model", "shared", "EDIT"
        )
    log = second_user.start_sweep("run", spec).wait_for_exit().log
    assert "Version 2 was promoted" in log and "In MLflow" not in log
    assert len(owner.list_runs("shared")) == 1
    second_user.run_cli("rollback", "shared")
    second_user.run_cli("export", "shared", "--out", "model")
    assert (second_user.directory / "model/files/checkpoint").read_text() == "2"


@pytest.mark.long
def test_builtin_stage_uploads_a_file_of_its_model_size_before_training(admin, port, tmp_path):
    with run_nginx(tmp_path / "nginx", port, "9m") as proxy_port:
        use_port(admin, proxy_port)
        options = ("--set", "train.start_from=null", "--set", "train.network.size=large")
        log = admin.start_sweep("run", "smoke", *options).wait_for_exit(2).log
    assert "client_max_body_size" in log and "per trial" not in log


@pytest.mark.long
def test_logged_model_is_loaded_through_the_server(admin):
    function = f"{model_functions.__file__}:fit_and_log_models"
    admin.start_sweep("run", write_spec(admin, "logged", function=function)).wait_for_exit()
    admin.run_cli("delete", "logged", "--yes")
    with admin.activate_env():
        connect_to_mlflow()
        assert mlflow.pyfunc.load_model("models:/logged@champion").predict([[0]]) == 2


@pytest.mark.long
def test_upload_limit_stops_a_sweep_at_the_start_or_after_its_first_trial(admin, port, tmp_path):
    keys = {"offset": {"uniform": [1, 2]}, "size_bytes": LARGE_BYTES, "concurrency": 1}
    spec = write_spec(admin, "large", **keys)
    for limit, status, complete_count in (("1m", 2, 0), ("10m", 1, 1)):
        with run_nginx(tmp_path / limit, port, limit) as proxy_port:
            use_port(admin, proxy_port)
            assert "413" in admin.start_sweep("run", spec).wait_for_exit(status).log
        states = [record.state for record in load_records(admin, "large")]
        assert states.count("complete") == complete_count


@pytest.mark.long
def test_failed_registration_is_retried_without_training(admin, port, tmp_path):
    baselines = {"small": {"offset": 2, "size_bytes": 0}}
    spec = write_spec(admin, "retried", size_bytes=LARGE_BYTES, baselines=baselines, concurrency=1)
    with run_nginx(tmp_path / "nginx", port, "10m") as proxy_port:
        use_port(admin, proxy_port)
        assert "no trial is repeated" in admin.start_sweep("run", spec).wait_for_exit(1).log
    records = load_records(admin, "retried")
    use_port(admin, port)
    assert "Version 1 was promoted" in admin.start_sweep("run", spec).wait_for_exit().log
    assert load_records(admin, "retried") == records


@pytest.mark.long
def test_mlflow_2_server_registers_exports_and_deletes(users, tmp_path):
    executable = os.environ.get("IPD_TEST_MLFLOW_2")
    if not executable:
        pytest.skip("set IPD_TEST_MLFLOW_2 to the `mlflow` command of an MLflow 2.22 environment")
    user = users()
    with run_mlflow_server(tmp_path / "mlflow", executable, requires_login=False) as port:
        use_port(user, port)
        assert check_mlflow(user).status == "ok"
        spec = write_spec(user, "old", offset={"choice": [1, 2]})
        assert "In MLflow" not in user.start_sweep("run", spec).wait_for_exit().log
        user.run_cli("delete", "old", "--yes")
        user.run_cli("export", "old", "--out", "model")
    assert (user.directory / "model/files/checkpoint").read_text() == "1"


@pytest.mark.long
def test_server_with_artifacts_on_s3_registers_and_exports(users, tmp_path):
    with run_stack(tmp_path / "stack", ["postgres", "s3", "mlflow"]) as stack:
        user = users(stack)
        assert check_mlflow(user).status == "ok"
        user.start_sweep("run", write_spec(user, "net")).wait_for_exit()
        user.run_cli("export", "net", "--out", "model")
        with user.activate_env():
            keys = open_store("s3://sweep").list_sizes("mlflow")
    assert (user.directory / "model/files/checkpoint").read_text() == "1"
    assert keys and not any("upload-check" in key for key in keys)
