"""Ray nodes that exit with their parent process, even if that is killed.

Run as a program, this module starts a node, prints the head's address, and waits for stdin to
close.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sweep import environment
from sweep.errors import SweepFailed
from sweep.execution.processes import kill_session
from sweep.execution.ray_backend import ray_internals
from sweep.redaction import register_secrets


@dataclass(frozen=True)
class NodeOptions:
    """The settings of a Ray node, under Ray's names. Ray detects any resource that is None."""

    gcs_address: str | None = None
    """The address of the head to join. With None, this node is the head."""
    node_ip_address: str | None = None
    """The address at which other nodes reach this one. With None, it is the loopback address."""
    num_cpus: int | None = None
    num_gpus: int | None = None
    memory: int | None = None


def enable_token_authentication() -> None:
    """Put a new token in the environment. Call before importing Ray, which caches its token."""
    token = secrets.token_hex(32)
    register_secrets([token])
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)


class NodeProcess:
    """The subprocess that runs a Ray node. The constructor starts it without waiting."""

    def __init__(self, options: NodeOptions, preloaded_modules: Sequence[str] = ()) -> None:
        # Use Ray's default location: under some systems' TMPDIR, its socket paths are too long.
        temp_root = os.environ.get("RAY_TMPDIR", "/tmp")
        temp_directory = Path(tempfile.mkdtemp(prefix="sweep-", dir=temp_root))
        # Workers import this package before Ray puts the driver's working directory on their path.
        # With that and -P, a user's sweep.py cannot shadow it.
        arguments = [str(temp_directory), json.dumps(asdict(options)), "sweep", *preloaded_modules]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            env=environment.create_ray_head_env_vars(temp_directory),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Only the driver gets Ctrl-C: it must update its runs first.
        )

    def wait_for_address(self) -> str:
        """Block until the node is up, and return the address of its head.

        Raises:
            SweepFailed: The node failed to start.
        """
        assert self.process.stdout is not None
        address = self.process.stdout.readline().strip()
        if not address:
            raise SweepFailed("the local Ray node did not start; see its error above")
        return address

    def stop(self) -> None:
        self.process.communicate()


class LocalCluster(NodeProcess):
    """A private single-node cluster on loopback. Create it before importing Ray."""

    def __init__(self, *, preload_tune: bool) -> None:
        """With `preload_tune`, idle workers import Tune. Use it if they will only run trials."""
        enable_token_authentication()
        super().__init__(NodeOptions(), [f"{__package__}.trial_actor"] if preload_tune else [])


def _run_node(
    temp_directory: Path, node_params: dict[str, Any], preloaded_modules: list[str]
) -> None:
    def shutdown() -> None:
        kill_session(os.getpid())
        shutil.rmtree(temp_directory, ignore_errors=True)
        os._exit(0)

    def watch_parent() -> None:
        sys.stdin.read()
        shutdown()

    # A batch scheduler signals every process. This one must outlive its parent to clean up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    watcher = threading.Thread(target=watch_parent)
    watcher.start()
    try:
        node = ray_internals.start_node(temp_directory, preloaded_modules, node_params)
        print(node.gcs_address, file=address_pipe, flush=True)
    except Exception as error:
        print(f"Ray: {error}", file=sys.stderr, flush=True)
        shutdown()
    watcher.join()


if __name__ == "__main__":
    _run_node(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
