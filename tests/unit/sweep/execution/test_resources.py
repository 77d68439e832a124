"""The allocation of resources to trials."""

import pytest

from ipd.errors import InputError
from sweep.execution.resources import resolve_resources
from sweep.spec.stage_config import StageConfig


def test_trial_can_reserve_several_gpus_of_one_node():
    nodes = [{"CPU": 32, "GPU": 8}, {"CPU": 12, "GPU": 3}]
    resources = resolve_resources("f", StageConfig(gpus=4), nodes, can_use_gpu=True)
    assert (resources.cpus, resources.count_slots(*nodes)) == (16, 2)
    with pytest.raises(InputError, match=r"f\.gpus"):
        resolve_resources("f", StageConfig(gpus=9), nodes, can_use_gpu=True)
