"""Every use of Ray's private or unstable interfaces.

pyproject.toml bounds Ray's version because of this module, and tests run each function on a real
cluster. Ray is imported inside the functions, because `LocalCluster` imports this module before it
sets the authentication token, which Ray reads only once.
"""

import functools
import logging
import os
from pathlib import Path
from typing import Any

TUNE_ENV_VARS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_WARN_THRESHOLD_S": "1e9",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1e9",
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def configure_tune() -> None:
    """Disable Tune's logs, snapshots and SIGINT handler, and let it start trials immediately."""
    from ray.tune.experiment import trial

    os.environ.update(TUNE_ENV_VARS)
    # Otherwise Tune queries the cluster for the actor's class once per trial.
    trial.validate_trainable = lambda trainable_name: None
    # Tune would log lost actors under its internal trial names. The runner logs them instead.
    logging.getLogger("ray.tune.tune").setLevel(logging.CRITICAL)


def start_node(
    temp_directory: Path, preloaded_modules: list[str], node_params: dict[str, Any]
) -> Any:
    """Start a node whose prestarted workers import `preloaded_modules`, and return it.

    Unlike `ray.init`, it omits the autoscaler and dashboard processes, which take 0.5 s each.
    Unlike `ray start`, it can join another host without querying a public DNS server.

    Args:
        temp_directory: The directory of the node's sockets and logs.
        preloaded_modules: The module names. Those of the head node apply to the whole cluster.
        node_params: Arguments of `RayParams`. Without a `gcs_address`, the node is a head.
    """
    from ray._private import node, parameter, utils

    class MinimalNode(node.Node):
        def start_api_server(self, **_options: Any) -> None:
            pass

    os.environ.update(TUNE_ENV_VARS, PL_DISABLE_FORK="1")  # See `reuse_prestarted_workers`.
    # The dashboard agent then loads none of its modules, as in a minimal installation of Ray.
    utils.get_dashboard_dependency_error = ImportError  # type: ignore[assignment]
    system_config: dict[str, Any] = {
        "enable_worker_prestart": True,
        "prestart_worker_first_driver": False,
        "preload_python_modules": preloaded_modules,
        "enable_metrics_collection": False,
    }
    is_head = not node_params.get("gcs_address")
    ray_params = parameter.RayParams(
        temp_dir=str(temp_directory),
        include_dashboard=False,
        no_monitor=True,
        object_store_memory=200 * 2**20,  # Bulk data goes through the sweep's object store.
        _system_config=system_config if is_head else None,
        **node_params,
    )
    return MinimalNode(ray_params, head=is_head, shutdown_at_exit=False, spawn_reaper=False)


def reuse_prestarted_workers() -> None:
    """Stop Tune from requesting a runtime environment, which needs a new process for each actor.

    The workers of `start_node` already have the environment variables that Tune would set.
    """
    import ray
    from ray.tune.execution import class_cache

    remote = functools.cache(ray.remote)
    class_cache._ActorClassCache.get = staticmethod(remote)  # type: ignore[method-assign]


def list_autoscaler_groups() -> list[tuple[dict[str, float], int]]:
    """Return the node resources and the maximum node count (-1 if unlimited) of each group."""
    from ray._private.state import state

    config = state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return [(dict(group.resources), group.max_count) for group in groups if group.resources]


def get_trial_error(tune_trial: Any) -> BaseException | None:
    """Return the error with which the actor of `tune_trial` failed."""
    error = tune_trial.get_pickled_error()
    return getattr(error, "cause", None) or error


def kill_trial_actor(tune_trial: Any) -> None:
    """Kill the actor immediately. Tune's API for stopping a trial waits for its current step."""
    import ray

    ray.kill(tune_trial.temporary_state.ray_actor)
