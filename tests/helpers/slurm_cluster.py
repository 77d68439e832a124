"""A real Slurm cluster of two nodes, in private namespaces whose only network is loopback.

The login node and each compute node have their own /dev/shm, which tests use as a local disk.
"""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.helpers.harness import create_isolated_env, is_alive, skip_unless, wait_until

NODE_LOCAL_DIRECTORY = "/dev/shm"
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=16000 Gres=gpu:2
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822
PartitionName=requeue Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE Default=YES
PartitionName=cancel Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
GRES_CONF = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
INIT_SCRIPT = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm's AI_ADDRCONFIG lookups fail with only 127.0.0.1.
hostname localhost
mount -t tmpfs tmpfs /dev/shm
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" \
  --pid-file=munge.pid --seed-file=munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
for node in node1 node2; do
  unshare --mount sh -c "mount -t tmpfs tmpfs /dev/shm && exec slurmd -D -N $node" &
done
wait
"""
NAMESPACE_OPTIONS = ("--net", "--mount", "--pid", "--uts")
DAEMON_NAMES = {"sh", "munged", "slurmctld", "slurmscriptd", "slurmd"}


class SlurmCluster:
    """The daemons, and a way to run commands on the login node."""

    def __init__(self, directory):
        (directory / "slurm.conf").write_text(SLURM_CONF.format(directory=directory))
        (directory / "gres.conf").write_text(GRES_CONF)
        (directory / "munge.key").write_bytes(secrets.token_bytes(64))
        (directory / "munge.key").chmod(0o600)
        self.directory = directory
        self.env_vars = {
            "SLURM_CONF": str(directory / "slurm.conf"),
            "RAY_TMPDIR": NODE_LOCAL_DIRECTORY,
        }
        options = [*NAMESPACE_OPTIONS, "--fork", "--kill-child", "--mount-proc"]
        with (directory / "daemons.log").open("w") as log:
            self._process = subprocess.Popen(
                ["unshare", *options, "sh", "-c", INIT_SCRIPT],
                cwd=directory,
                env=create_isolated_env(self.env_vars),
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self):
        # No client may run before this: it would be outside the private network.
        wait_until((self.directory / "slurmctld.pid").exists, 30)
        (self._init_process,) = psutil.Process(self._process.pid).children()
        wait_until(lambda: self.run("sinfo", "-h", "-purgent", "-o%D %T") == "2 idle", 60)

    def _wrap_command(self, directory, *command):
        target = f"--target={self._init_process.pid}"
        return ["nsenter", target, *NAMESPACE_OPTIONS, "env", f"--chdir={directory}", *command]

    def run(self, *command):
        """Run a Slurm program, and return its output."""
        command = self._wrap_command(self.directory, *command)
        env = create_isolated_env(self.env_vars)
        return subprocess.check_output(command, env=env, text=True).strip()

    def run_sweep(self, user, *arguments, status=0):
        """Run the `sweep` command as `user` on the login node, and return the finished `Job`."""
        user.env_vars |= self.env_vars
        command = self._wrap_command(user.directory, Path(sys.executable).with_name("sweep"))
        return user.start(*command, *arguments).wait_for_exit(status)

    def get_job_field(self, job_id, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job_id))[1]

    def wait_for_empty_queue(self):
        wait_until(lambda: not self.run("squeue", "--noheader"))

    def list_job_processes(self):
        """Return the command lines of the processes that are not Slurm's daemons."""
        processes = filter(is_alive, self._init_process.children(recursive=True))
        with contextlib.suppress(psutil.NoSuchProcess):
            return [
                process.cmdline() for process in processes if process.name() not in DAEMON_NAMES
            ]
        return self.list_job_processes()

    def list_node_local_files(self):
        """Return the names in each node's local directory."""
        daemons = (child for child in self._init_process.children() if child.name() == "slurmd")
        roots = [Path(f"/proc/{daemon.pid}/root{NODE_LOCAL_DIRECTORY}") for daemon in daemons]
        return [sorted(path.name for path in root.iterdir()) for root in roots]

    def count_unroutable_packets(self):
        """Return the number of attempts to reach an address other than loopback."""
        lines = Path(f"/proc/{self._init_process.pid}/net/snmp").read_text().splitlines()
        return int(dict(zip(lines[0].split(), lines[1].split(), strict=True))["OutNoRoutes"])

    def stop(self):
        self._process.kill()  # Every process in the PID namespace ends with its first one.
        self._process.wait()


@contextlib.contextmanager
def run_slurm_cluster():
    """Start a cluster, yield it, and stop it."""
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
    skip_unless(all(map(shutil.which, programs)), "Slurm, with munge and iproute2")
    skip_unless(os.geteuid() == 0, "root access, which slurmd needs")
    # pytest's directories are too long for the paths of sockets.
    with tempfile.TemporaryDirectory(prefix="slurm-") as directory:
        cluster = SlurmCluster(Path(directory))
        try:
            cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.stop()
