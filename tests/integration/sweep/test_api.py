"""`sweep.search`, up to the start of its driver process. The end-to-end tests run the rest."""

import runpy
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import sweep
from sweep.api.function_digest import FunctionHasher
from sweep.api.request import create_request
from tests.helpers.harness import ROOT

SPACE = {"x": {"uniform": [0, 1]}}
SCRIPT = """
import dataclasses, enum, functools, logging, pathlib, re, numpy, pandas, pydantic, torch
from sweep.api.function_digest import FunctionHasher

@dataclasses.dataclass
class Options:
    scale: float = 2

class Layer(pydantic.BaseModel):
    width: int = pydantic.Field(3, gt=0)

class Config(pydantic.BaseModel):
    layers: list[Layer] | None = [Layer()]
    _cache: dict = pydantic.PrivateAttr(default_factory=dict)

    @pydantic.field_validator("layers")
    @classmethod
    def check_layers(cls, layers):
        return layers

@pydantic.dataclasses.dataclass
class Schedule:
    config: Config

class Kind(enum.Enum):
    ONE = 1

class Net(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)

FRAME = pandas.DataFrame({"a": [1.5, 2], "b": ["u", "v"]})
DATA = numpy.arange(6).reshape(2, 3).T, torch.ones(3, dtype=torch.bfloat16), {"p", "q", "r"}
OTHER = logging.getLogger("a"), re.compile("a"), pathlib.Path("a"), numpy.random.default_rng(0)

@functools.cache
def helper(n):
    return helper(n - 1) if n in {"a", "b", "c"} else Options().scale

def fit(x):
    return helper(x), FRAME, DATA, OTHER, Kind.ONE, Net(), Schedule(Config())

print(FunctionHasher(fit).digest)
"""


def test_a_function_has_the_same_digest_in_another_process_and_at_other_lines():
    def compute_digest(source, hash_seed):
        command = ["env", f"PYTHONHASHSEED={hash_seed}", sys.executable, "-c", source]
        return subprocess.check_output(command, cwd=ROOT)

    assert compute_digest(SCRIPT, 1) == compute_digest("UNUSED = [1]\n\n# moved\n" + SCRIPT, 2)


def test_the_digest_changes_with_the_code_and_with_the_data():
    def compute_digest(source):
        namespace = {"__name__": "__main__", "numpy": np}
        exec(source, namespace)
        return FunctionHasher(namespace["fit"]).digest

    source = (
        "DATA = numpy.zeros(5000)\n"
        "class Net:\n  def size(self): return 3\n"
        "def make(k): return lambda: k\n"
        "inner = make(4)\n"
        "def fit(x, y=5): return [DATA + inner() for _ in range(6)], Net()"
    )
    edits = [source, source + "\nDATA[2500] = 1", *(source.replace(digit, "9") for digit in "3456")]
    assert len(set(map(compute_digest, edits))) == len(edits)


DEFINITIONS = """
import abc, collections, contextlib, dataclasses, enum, functools, pathlib, typing
from sweep import Report
from sweep.api.function_digest import FunctionHasher

@dataclasses.dataclass(frozen=True)
class Options:
    scale: float | None = 101
    sizes: list[int] = dataclasses.field(default_factory=lambda: [102])

class Kind(enum.IntEnum):
    ONE = 103

class Point(typing.NamedTuple):
    x: int = 104

class Base(abc.ABC):
    LIMIT = 105

    @contextlib.contextmanager
    def __call__(self):
        yield 106

    @property
    def size(self):
        return 107

@functools.cache
def cached(n):
    return n + 108

@functools.singledispatch
def dispatched(value):
    return 109

@dispatched.register
def _(value: int):
    return 110

PATH, FUNCTIONS = pathlib.Path("111"), [lambda: 1, lambda: 112]
CHOSEN = FUNCTIONS[113 % 2]

def fit(x, y=114):
    assert all(f"{item}" for item in (Options, Kind.ONE, Point(), Base, PATH))
    return Report({"loss": cached(x) + dispatched(x) + CHOSEN() + 115})

DIGEST = FunctionHasher(fit).digest
"""
PYDANTIC_DEFINITIONS = """
import pydantic
from sweep.api.function_digest import FunctionHasher

class Config(pydantic.BaseModel):
    model_config = {"str_max_length": 101}
    width: int = pydantic.Field(102, lt=103)
    kind: __import__("typing").Literal[104]
    _offset: int = 105

    @pydantic.field_validator("width")
    @classmethod
    def scale(cls, width):
        return width * 106

DIGEST = FunctionHasher(lambda: Config()).digest
"""


@pytest.mark.parametrize(("source", "count"), [(DEFINITIONS, 15), (PYDANTIC_DEFINITIONS, 6)])
def test_the_digest_covers_every_kind_of_definition(tmp_path, source, count):
    def compute_digest(text):
        (path := tmp_path / f"{uuid.uuid4().hex}.py").write_text(text)
        return runpy.run_path(str(path), run_name="__main__")["DIGEST"]

    edits = [source.replace(str(101 + index), "200") for index in range(count)]
    digest = compute_digest(source)
    assert [edit for edit in edits if compute_digest(edit) == digest] == []
    assert compute_digest(f"# a comment\n{source}") == digest


def test_the_digest_is_the_same_under_a_later_python(tmp_path):
    version = f"3.{sys.version_info.minor + 1}"
    pyenv_path = Path(sys.base_prefix).parent / version / "bin"
    other_python = shutil.which("python", path=pyenv_path) or shutil.which(f"python{version}")
    if not other_python or subprocess.run([other_python, "-V"], capture_output=True).returncode:
        pytest.skip(f"Python {version} is not installed")
    (tmp_path / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    (script := tmp_path / "main.py").write_text(f"{DEFINITIONS}\nprint(DIGEST)")
    digests = {
        subprocess.check_output(["env", f"PYTHONPATH={ROOT}:{tmp_path}", python, "-B", *arguments])
        for python in (sys.executable, other_python)
        for arguments in ([script], ["-c", script.read_text()])
    }
    assert len(digests) == 1


def test_a_function_whose_file_was_edited_after_loading_is_hashed_as_loaded(tmp_path):
    def compute_digest(name, loaded_source):
        (path := tmp_path / name).write_text(loaded_source)
        function = runpy.run_path(str(path))["fit"]
        path.write_text("def fit(): return 3")
        return FunctionHasher(function).digest

    assert compute_digest("a.py", "def fit(): return 1") != compute_digest("b.py", "def fit(): 2")


def test_the_digest_of_a_function_that_uses_the_public_classes_matches_stored_sweeps():
    source = (
        "from sweep import BadInput, Report, SweepFailed, Trial\n"
        "from sweep.api.function_digest import FunctionHasher\n"
        "def fit(): return BadInput, Report, SweepFailed, Trial\n"
        "print(FunctionHasher(fit).digest)"
    )
    digest = subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True)
    assert digest.strip() == "8373bbd26902ba65c639e5b384a8b562"


def test_a_space_may_use_python_values_and_the_names_of_options():
    space = {"trials": {"choice": np.arange(2)}, "reduction": {"int": (1, 3)}, "a.b": range(2)}
    request = create_request(lambda **settings: 0, space, {"minimize": "loss", "trials": 4})
    config = request.spec.custom["lambda"]
    assert (config.trials, config.reduction) == (4, 2)
    assert next(config.iter_probe_settings()) == {"trials": 0, "reduction": 1, "a": {"b": [0, 1]}}


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("function", "space", "options", "expected_message"),
    [
        (lambda x: 0, SPACE, {"trails": 3}, "no option trails. Did you mean trials?"),
        (lambda x: 0, SPACE, {"trials": -1}, "trials: expected a value greater"),
        (lambda x: 0, [1], {}, "space: expected a dict"),
        (lambda x: 0, {"x": {"choice": [min, max]}}, {}, "got <built-in function min>"),
        (lambda x: 0, {"x": {"log": [0, 1]}}, {}, "x: log requires both bounds to be above 0"),
        (lambda x: LOCK, SPACE, {}, "cannot be sent to a worker"),
        ("fit", SPACE, {}, "expected a function, got str"),
        (lambda x, y: 0, SPACE, {}, "the function requires y"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_process_starts(
    function, space, options, expected_message, monkeypatch
):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(sweep.BadInput) as error:
        sweep.search(function, space, **options)
    assert expected_message in str(error.value)
