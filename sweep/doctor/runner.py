"""The implementation of `sweep doctor`: runs every check on the driver and on each node type.

Modules that import Ray are imported late, so that a local cluster starts in the meantime.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ipd.errors import InputError
from sweep import environment
from sweep.doctor import services
from sweep.doctor.disk import check_disk
from sweep.doctor.gpu import check_gpus
from sweep.doctor.node_checks import DriverEnvironment, run_full_checks
from sweep.doctor.packages import PackageVersions, check_installation
from sweep.doctor.results import CheckGroup, CheckResult, run_check
from sweep.errors import SweepFailed
from sweep.execution.ray_backend.local_cluster import LocalCluster
from sweep.storage.backends import open_store

if TYPE_CHECKING:
    from sweep.execution.ray_backend.cluster import Cluster

NODE_TIMEOUT_S = 300
"""The first compilation on a GPU takes most of a minute."""


def _check_driver(store_url: str) -> list[CheckResult]:
    """Check everything but the GPU, which the driver does not use. The node checks cover it."""
    package_result = run_check("package", check_installation)
    store_result = run_check("store", lambda: services.check_store(store_url))
    database_result = run_check("database", services.check_database_writes)
    if store_result.status == "ok":
        mlflow_result = run_check("MLflow", lambda: services.check_mlflow_writes(store_url))
    else:  # artifacts may go to the store, and one fault should not be reported twice
        mlflow_result = run_check("MLflow", lambda: services.check_mlflow_connection({}))
    return [package_result, store_result, database_result, mlflow_result, check_disk(store_url)]


def _check_cluster(cluster: Cluster, store_url: str) -> str:
    if "://" not in store_url:
        cluster.check_store(open_store(store_url))
    nodes = cluster.list_nodes()
    gpu_count = sum(node.get("GPU", 0) for node in nodes)
    name = "a local cluster"
    if not cluster.is_private:
        name = f"the cluster at {environment.get_ray_address()}"
    size = f"{len(nodes)} nodes" if len(nodes) > 1 else "1 node"
    return f"{name}: {size}, with {cluster.count_cores()} CPU and {gpu_count:g} GPU in total"


def _check_node_types(
    cluster: Cluster, store_url: str, timeout_s: float, log: Callable[[str], None]
) -> Iterator[CheckGroup]:
    from sweep.doctor.nodes import check_nodes
    from sweep.execution.ray_backend import node_types

    driver = DriverEnvironment(
        PackageVersions.from_environment(),
        store_url,
        environment.get_study_url(),
        environment.get_tracking_env_vars(),
    )
    absent_resources = node_types.list_absent_node_resources(cluster) if timeout_s else []
    for resources in absent_resources:
        log(
            f"Asking the autoscaler for a node with {resources}, "
            f"for up to {timeout_s / 60:g} minutes."
        )
    with node_types.provision_nodes(absent_resources, timeout_s):
        check_factories = (
            lambda node_type: functools.partial(run_full_checks, driver),
            lambda node_type: functools.partial(check_gpus, int(node_type.resources.gpus)),
        )
        yield from check_nodes(node_types.list_node_types(), check_factories, NODE_TIMEOUT_S)
        for resources in node_types.list_absent_node_resources(cluster):
            detail = "no node of this type is running, so it is not checked"
            remedy = "Start one, or increase --wait-minutes. `ray status` shows pending nodes."
            result = CheckResult("Ray", "warning", detail, remedy)
            yield CheckGroup(f"The autoscaler's nodes with {resources}", [result])


def run_checks(store_url: str, wait_s: float, log: Callable[[str], None]) -> Iterator[CheckGroup]:
    """Yield the results for the driver, the cluster and one node of each type.

    Args:
        store_url: The object store to check.
        wait_s: How long to wait for the autoscaler to add node types that are not running. With 0,
            no node is requested.
        log: Receives progress messages.
    """
    with contextlib.ExitStack() as stack:
        local_cluster = None
        if not environment.get_ray_address():
            local_cluster = LocalCluster(preload_tune=False)
            stack.callback(local_cluster.stop)
        services.shorten_timeouts()
        yield CheckGroup("The driver", _check_driver(store_url))
        from sweep.execution.ray_backend.cluster import Cluster

        try:
            cluster = Cluster.connect(local_cluster)
        except (InputError, SweepFailed) as error:
            yield CheckGroup("The cluster", [CheckResult.from_error("Ray", error)])
            return
        stack.callback(cluster.close)
        cluster_result = run_check("Ray", lambda: _check_cluster(cluster, store_url))
        yield CheckGroup("The cluster", [cluster_result])
        yield from _check_node_types(cluster, store_url, wait_s, log)
