"""The checks that a worker runs on its node."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sweep.doctor import services
from sweep.doctor.disk import check_disk
from sweep.doctor.packages import PackageVersions, check_installation
from sweep.doctor.remedies import CheckName
from sweep.doctor.results import CheckResult, run_check


@dataclass(frozen=True)
class DriverEnvironment:
    """The versions that a node is compared with, and the servers that it must reach."""

    versions: PackageVersions
    store_url: str
    study_url: str = field(default="", repr=False)
    mlflow_env_vars: dict[str, str] = field(default_factory=dict, repr=False)


def run_basic_checks(driver: DriverEnvironment) -> list[CheckResult]:
    """Check what every trial needs, without importing a large library."""
    services.shorten_timeouts()
    return [
        PackageVersions.from_environment().compare_with_driver(driver.versions),
        run_check("store", lambda: services.check_store(driver.store_url)),
        check_disk(driver.store_url),
    ]


def _check_optional_server(
    check_name: CheckName, url: str, required_by: str, check: Callable[[], str]
) -> CheckResult:
    """Report a failure as a warning, since the nodes of most sweeps do not use this server."""
    if not url.startswith(("postgresql", "http")):
        return CheckResult(check_name, "skipped", "not a server, so only the driver checks it")
    result = run_check(check_name, check)
    if result.status == "ok":
        return result
    return replace(result, status="warning", advice=f"Only {required_by} needs it. {result.advice}")


def run_full_checks(driver: DriverEnvironment) -> list[CheckResult]:
    """Run every node check except those of the GPU and the compiler."""
    version_result, store_result, disk_result = run_basic_checks(driver)
    installation_result = run_check("package", check_installation)
    database_result = _check_optional_server(
        "database",
        driver.study_url,
        "a driver on this node",
        functools.partial(services.check_postgresql_connection, driver.study_url),
    )
    mlflow_result = _check_optional_server(
        "MLflow",
        driver.mlflow_env_vars["MLFLOW_TRACKING_URI"],
        "a function that logs to MLflow itself",
        functools.partial(services.check_mlflow_connection, driver.mlflow_env_vars),
    )
    package_result = version_result if installation_result.status == "ok" else installation_result
    return [package_result, store_result, database_result, mlflow_result, disk_result]
