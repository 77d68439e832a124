"""The checks that are fast enough to run at the start of every sweep."""

import functools
from collections.abc import Mapping

from ipd.errors import InputError
from sweep.doctor.disk import check_disk
from sweep.doctor.node_checks import DriverEnvironment, run_basic_checks
from sweep.doctor.nodes import check_nodes
from sweep.doctor.packages import PackageVersions
from sweep.doctor.remedies import get_remedy
from sweep.doctor.results import CheckGroup
from sweep.errors import SweepFailed
from sweep.execution.ray_backend.node_types import list_node_types
from sweep.session import SweepSession
from sweep.tracking.access_checks import check_upload_size, uses_mlflow_server

NODE_TIMEOUT_S = 30


def check_model_registration(session: SweepSession, model_sizes: Mapping[str, int]) -> None:
    """Check that an MLflow server accepts the models that the sweep will register.

    Args:
        session: The sweep, before its first trial.
        model_sizes: The result of `Stage.estimate_model_sizes`, for all stages.

    Raises:
        InputError: The server rejects an upload of that size, or a version of one of the models.
    """
    if not (model_sizes and uses_mlflow_server()):
        return
    run_id = session.mirror.get_or_create_report_run()
    try:
        check_upload_size(session.mirror.client, run_id, max(model_sizes.values()))
        for model_name in model_sizes:
            session.registry.reserve_model(model_name)
    except SweepFailed as error:
        raise InputError(
            f"This sweep would be unable to register its model: {error}\n"
            f"{get_remedy('MLflow', error)}"
        ) from error


def run_preflight_checks(store_url: str) -> list[str]:
    """Check the driver's disks and one node of each type, and return warnings.

    The driver's node is skipped, so a sweep on one machine starts no process for these checks.

    Raises:
        InputError: A node has another release of the package, or cannot use the store.
    """
    groups = [CheckGroup("The driver", [check_disk(store_url)])]
    node_types = [
        node_type
        for node_type in list_node_types()
        if node_type.resources.cpus and not node_type.is_driver_node
    ]
    if node_types:
        driver = DriverEnvironment(PackageVersions.from_environment(), store_url)
        check = functools.partial(run_basic_checks, driver)
        groups += check_nodes(node_types, [lambda node_type: check], NODE_TIMEOUT_S)
    warnings = []
    for group in groups:
        for result in group.checks:
            message = f"{group.place}: {result.detail.rstrip('.')}. {result.advice}"
            if result.status == "failed" and result.check in ("package", "store"):
                raise InputError(message)
            # A small sweep needs little disk space, so only a nearly full disk is reported.
            if result.status == "failed" or (result.status, result.check) == ("warning", "package"):
                warnings.append(message)
    return warnings
