"""A script that calls `sweep.search`: its function runs as under `python main.py`, and resumes."""

import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from ipd.errors import InputError
from sweep.pipeline import Pipeline
from sweep.spec.identity import SweepIdentity
from sweep.study.header import SweepHeader
from sweep.study.storage import StudyStorage
from tests.helpers.releases import extract_commit

WRITE_REQUEST = """
if __name__ == "__main__":
    import pickle, sys
    from sweep.api.request import create_request
    request = create_request(f, SPACE, {"minimize": "loss", "sampler": "grid"})
    pickle.dump(request, sys.stdout.buffer)
"""


def create_request(project, source):
    project.write_files({"main.py": source + WRITE_REQUEST})
    return pickle.loads(subprocess.check_output([sys.executable, "main.py"], cwd=project.directory))


def run_script(project, source):
    request = create_request(project, source)
    pipeline = Pipeline(request.spec, request.stage)
    assert pipeline.identity.code
    project.create_pipeline = lambda: pipeline
    records = project.run_search()
    assert [record.error for record in records if record.state != "complete"] == []
    return records


ORDINARY_CODE = """
import dataclasses, enum, functools, multiprocessing, pathlib, pickle, typing
import pydantic, helper
if typing.TYPE_CHECKING:
    from torch import Tensor

SPACE = {"norm": {"choice": [None, "batch"]}, "cases": {"model": {"gb": {}}}}
Width = typing.NewType("Width", int)
type Sizes = list[int]

class Kind(enum.Enum):
    ONE = 1

class Config(pydantic.BaseModel):
    width: int = 3

@dataclasses.dataclass
class Box:
    value: int

class OnlyInAPickle:
    def count(self):
        return len(CALLS)

class OnlyAnInstance: ...

CALLS, INSTANCE = [], OnlyAnInstance()

@functools.cache
def fibonacci(n: Width, sizes: Sizes = None):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.singledispatch
def unbox(value):
    return value

@unbox.register
def _(value: Box):
    return value.value

def work(box: Tensor):
    return Box(fibonacci(unbox(box)) + helper.OFFSET)

def f(norm, model):
    CALLS.append(norm)
    helper.CALLS.append(norm)
    values = [Kind.ONE, Config(), Box(1), fibonacci, work]
    assert pickle.loads(pickle.dumps(values)) == values and pickle.dumps(INSTANCE)
    assert model == "gb" and pathlib.Path(__file__).name == "main.py"
    stored = pickle.loads(b"c__main__\\nOnlyInAPickle\\n.")()
    metrics = {"loss": stored.count() + len(helper.CALLS), "is_none": norm is None}
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            metrics[method] = unbox(pool.apply_async(work, [Box(10)]).get(60))
    return metrics
"""


def test_the_scripts_definitions_work_in_pickle_and_in_every_start_method(project):
    project.write_files({"helper.py": "CALLS, OFFSET = [], 100"})
    records = run_script(project, ORDINARY_CODE)
    expected = {"loss": 2, "fork": 155, "spawn": 155, "forkserver": 155}
    assert [record.metrics for record in records] == [expected | {"is_none": n} for n in (1, 0)]
    assert records[0].settings == {"norm": None, "model": "gb"}


DATA_LOADER = """
import torch
SPACE = {"x": 1}

class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index**2

def f(x):
    return {"loss": sum(torch.utils.data.DataLoader(Squares(), num_workers=1))}
"""


def test_a_data_loader_worker_finds_the_scripts_dataset(project):
    assert run_script(project, DATA_LOADER)[0].metrics == {"loss": 14}


STORED_SCRIPT = """
import dataclasses, helper
from sweep import BadInput, Report, SweepFailed, Trial
SPACE = {"x": {"choice": [0, 1]}}

@dataclasses.dataclass
class Options:
    scale: float = 2

def f(x):
    assert BadInput and SweepFailed and Trial
    return Report({"loss": x * Options().scale + helper.OFFSET})
"""


@pytest.fixture
def legacy_identity(project, tmp_path):
    """Return the identity that commit 5c8483d computes for STORED_SCRIPT."""
    (release := tmp_path / "release").mkdir()
    extract_commit("5c8483d", release)
    print_identity = """
import pickle, sys
from sweep.core.spec.identity import Identity
from sweep.python_api.request import request_of
from sweep.stages.custom.stage import CustomStage
spec = request_of(f, SPACE, {"minimize": "loss", "sampler": "grid"}).spec
code = CustomStage(spec).open_code()
print(Identity(settings=spec.identity(), data={}, code=code).model_dump_json())
"""
    project.write_files({"helper.py": "OFFSET = 1", "main.py": STORED_SCRIPT + print_identity})
    command = ["env", f"PYTHONPATH={release}", sys.executable, "main.py"]
    return SweepIdentity.model_validate_json(
        subprocess.check_output(command, cwd=project.directory)
    )


def test_a_search_with_a_bytecode_digest_resumes_and_then_survives_a_python_upgrade(
    project, legacy_identity
):
    def store_header(name, identity):
        fields = {"store": "", "prefix": "", "spec": {}, "release": "", "start_time": 0}
        StudyStorage().save_header(name, SweepHeader(identity=identity, **fields))

    def create_pipeline(request, name):
        return Pipeline(request.spec.model_copy(update={"name": name}), "f", request.legacy_code)

    request = create_request(project, STORED_SCRIPT)
    upgraded_request = replace(request, legacy_code={"digest": "of other bytecode"})
    edited_request = create_request(project, STORED_SCRIPT.replace("= 2", "= 3"))
    default_name = legacy_identity.compute_default_name("f")
    for stored_name, name in ((default_name, None), ("named", "named")):
        stored_identity = legacy_identity
        for current_request in (request, upgraded_request):
            store_header(stored_name, stored_identity)
            pipeline = create_pipeline(current_request, name)
            assert pipeline.name == stored_name
            pipeline.identity.check_can_resume(stored_identity, stored_name, accept_code=False)
            stored_identity = pipeline.identity
    assert create_pipeline(edited_request, None).name != default_name
    with pytest.raises(InputError, match="the function or its data"):
        create_pipeline(edited_request, "named").identity.check_can_resume(
            stored_identity, "named", accept_code=False
        )
