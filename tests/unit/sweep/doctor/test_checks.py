"""The checks and remedies that need no server."""

import errno
import socket
import sqlite3
from types import SimpleNamespace

import botocore.exceptions
import pytest
import torch

from ipd.errors import InputError
from sweep import errors
from sweep.doctor import disk, packages
from sweep.doctor.gpu import verify_computation
from sweep.doctor.packages import PackageVersions
from sweep.doctor.remedies import ArtifactUploadError, GpuCountError, get_remedy
from sweep.errors import SweepFailed
from sweep.reporting import ui_servers
from sweep.tracking.client import connect_to_mlflow
from tests.helpers.harness import find_free_port


@pytest.mark.parametrize(
    ("check_name", "cause", "expected"),
    [
        ("store", OSError(errno.ENOSPC, ""), "Free disk space"),
        ("store", botocore.exceptions.EndpointConnectionError(endpoint_url=""), "AWS_ENDPOINT_URL"),
        ("store", PermissionError(), "writable directory"),
        ("database", errors.StudyUrlError(), "unset it"),
        ("database", errors.TransactionPoolerError(), "pool_mode = session"),
        ("database", sqlite3.DatabaseError(), "writable SQLite database"),
        ("database", ConnectionRefusedError(), "host and the port"),
        ("MLflow", errors.DatabricksError(), "MLFLOW_REGISTRY_URI"),
        ("MLflow", ArtifactUploadError(), "--serve-artifacts"),
        ("Ray", errors.UnsharedStoreError(), "shared file system"),
        ("Ray", errors.NodeTimeoutError(), "Ray dashboard"),
        ("GPU", GpuCountError(), "--num-gpus"),
    ],
)
def test_the_remedy_depends_on_the_cause_and_not_on_the_message(check_name, cause, expected):
    error = InputError("any wording")
    error.__cause__ = cause
    assert expected in get_remedy(check_name, error)


def test_another_release_is_a_failure_and_other_differences_are_warnings():
    driver = PackageVersions({"ipd-sweep": "1.0", "torch": "2.16", "mitsuba": None}, "abc")

    def compare_versions(source="abc", **versions):
        result = PackageVersions(driver.versions | versions, source).compare_with_driver(driver)
        return result.status, result.detail

    assert compare_versions(mitsuba="3.10")[0] == "ok"
    assert compare_versions(torch=None) == (
        "warning",
        "torch is not installed on this node, but 2.16 on the driver",
    )
    assert compare_versions("xyz") == ("warning", "the code of ipd-sweep differs from the driver's")
    assert compare_versions(**{"ipd-sweep": "0.9"})[0] == "failed"


def test_an_unsatisfied_requirement_is_reported(monkeypatch):
    declared = ["torch<1", "no-such-library", "absent; extra == 'render'", "numpy>=2"]
    monkeypatch.setattr("importlib.metadata.requires", lambda package: declared)
    with pytest.raises(
        SweepFailed, match=r"^torch<1 is required.*no-such-library is.* none is \w+$"
    ):
        packages.check_installation()


@pytest.mark.parametrize(("free_gb", "status"), [(0.5, "failed"), (5, "warning"), (50, "ok")])
def test_the_disk_check_reports_the_fullest_disk(tmp_path, monkeypatch, free_gb, status):
    def get_disk_usage(directory):
        return SimpleNamespace(free=1e9 * (free_gb if directory == tmp_path else 100))

    monkeypatch.setattr("shutil.disk_usage", get_disk_usage)
    result = disk.check_disk(str(tmp_path / "store"))
    assert result.status == status and str(tmp_path) in result.detail


@pytest.mark.parametrize("error_factor", [0.9, float("nan")])
def test_an_incorrect_compiled_result_is_detected(monkeypatch, error_factor):
    verify_computation("cpu")
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **_: lambda *arguments: error_factor * function(*arguments),
    )
    with pytest.raises(SweepFailed, match="incorrect result"):
        verify_computation("cpu", compiled=True)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("MLFLOW_TRACKING_URI", "databricks"),
        ("MLFLOW_TRACKING_URI", "databricks://profile"),
        ("MLFLOW_TRACKING_URI", "https://team.cloud.databricks.com"),
        ("MLFLOW_REGISTRY_URI", "databricks-uc"),
    ],
)
def test_databricks_is_rejected_before_connecting(monkeypatch, variable, value):
    monkeypatch.setattr("sweep.tracking.client.connect_to_service", pytest.fail)
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=f"{variable} names Databricks"):
        connect_to_mlflow()


def test_the_ui_skips_a_busy_default_port_but_rejects_a_busy_explicit_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        busy_port, free_port = server.getsockname()[1], find_free_port()
        monkeypatch.setattr(ui_servers, "DEFAULT_PORTS", [busy_port, free_port])
        assert ui_servers.choose_port(None) == free_port
        with pytest.raises(InputError, match=f"port {busy_port} is in use"):
            ui_servers.choose_port(busy_port)
