"""Run a second Ray node on this machine, in which each HIDDEN_DIRECTORY is empty.

Usage: unshare --mount python second_node.py GCS_ADDRESS GPU_COUNT HIDDEN_DIRECTORY...
"""

import subprocess
import sys
import time
from pathlib import Path

from sweep import environment

if __name__ == "__main__":
    environment.configure_libraries()
    gcs_address, gpu_count, *hidden_directories = sys.argv[1:]
    for directory in (*hidden_directories, "/dev/shm"):
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", directory], check=True)
    # torchrun does a reverse lookup of this address, which would otherwise query a DNS server.
    hosts_path = Path("/dev/shm/hosts")
    hosts_path.write_text(Path("/etc/hosts").read_text() + "\n::ffff:127.0.0.1 localhost\n")
    subprocess.run(["mount", "--bind", hosts_path, "/etc/hosts"], check=True)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    params = RayParams(
        gcs_address=gcs_address,
        node_ip_address="127.0.0.1",
        num_cpus=2,
        num_gpus=int(gpu_count),
        object_store_memory=100 * 2**20,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = Node(params, head=False)
    print("joined", flush=True)
    time.sleep(900)
