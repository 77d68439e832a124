import pytest

from ipd.errors import InputError
from sweep.errors import SweepFailed
from sweep.slurm.client import NodeAllocation, parse_node_allocations
from sweep.slurm.submission import Submission, parse_sbatch_options
from sweep.slurm.supervisor import record_time_limit

JOB_DETAILS = """
   NumNodes=4 NumCPUs=16 NumTasks=4 CPUs/Task=4 ReqB:S:C:T=0:0:*:*
   JOB_GRES=gpu:9
     Nodes=a[1-2] CPU_IDs=0-3 Mem=4000 GRES=gpu:2(IDX:0-1)
     Nodes=b CPU_IDs=0,2-4 Mem=0 GRES=gpu:2080ti:1(IDX:0),gpu:1g.10gb:4(IDX:1-4),nic:1(IDX:0)
     Nodes=c CPU_IDs=0-3 Mem=8000 GRES=
"""


def test_gpus_of_every_type_are_counted_for_each_group_of_nodes():
    assert parse_node_allocations(JOB_DETAILS) == {
        "a[1-2]": NodeAllocation(gpu_count=2, memory_mib=4000),
        "b": NodeAllocation(gpu_count=5, memory_mib=0),
        "c": NodeAllocation(gpu_count=0, memory_mib=8000),
    }


@pytest.mark.parametrize("text", ["nodes=2", "--comment='a", "-N2 --array=1-4"])
def test_invalid_sbatch_options_are_rejected(text):
    with pytest.raises(InputError, match="--slurm"):
        parse_sbatch_options(text)


def test_job_is_not_requeued_after_three_consecutive_runs_without_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path))
    Submission("s", "spec.yaml", {}, {}, accept_code_change=False).save()
    # A trial without checkpoints restarts in each run, and reaches a varying number of steps.
    for progress in (5, 5, 4, 6, 4, 5):
        record_time_limit(Submission.load("s"), progress)
    with pytest.raises(SweepFailed, match="3 runs in a row"):
        record_time_limit(Submission.load("s"), 6)
