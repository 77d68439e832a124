import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from sweep.pipeline import Pipeline
from sweep.spec.loader import load_spec
from sweep.storage.exports import TrialExport
from sweep.tuning.search_definition import SearchDefinition
from tests.helpers.driver import Driver, use_sweep_home


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


class Project:
    """A user's project directory, whose stage `f` runs on the real trial runner without Ray."""

    def __init__(self, directory):
        self.directory, self.driver = directory, None

    def write_files(self, files):
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(text)

    def create_pipeline(self, **stage):
        spec = {"custom": {"f": {"minimize": "loss", "trials": 1, **stage}}}
        self.write_files({"spec.yaml": yaml.safe_dump(spec, sort_keys=False)})
        pipeline = Pipeline(load_spec(str(self.directory / "spec.yaml")), "spec.yaml")
        self.identity = pipeline.identity
        return pipeline

    def start_search(self, *, mirrored=False, further=None, **stage):
        pipeline = self.create_pipeline(**stage)
        config = pipeline.spec.custom["f"]
        driver = self.driver = self.driver or Driver(mirrored=mirrored)
        options = {"final_checkpoint_count": 2, "continuations": further or {}}
        objective_spec = config.create_objective_spec()
        driver.start(SearchDefinition("f", "f", config, objective_spec, None, **options))
        mirror = driver.mirror or SimpleNamespace(experiment=SimpleNamespace(id="0"))
        session = SimpleNamespace(store=driver.store, mirror=mirror)
        driver.set_objective(pipeline.stages[0].factories["f"].create_objective(session))
        return driver

    def run_search(self, slots=1, **stage):
        return self.start_search(**stage).finish(slots).records

    def export_files(self, record):
        """Return the content of each file that `sweep show --save` writes, by name."""
        export = TrialExport(self.driver.store, self.driver.result.get_trial_prefix(record))
        with tempfile.TemporaryDirectory() as directory:
            export.write_to(Path(directory))
            return {name: Path(directory, name).read_bytes() for name in export.names}


@pytest.fixture
def project(home, tmp_path):
    (tmp_path / "project").mkdir()
    with use_sweep_home(home):
        yield Project(tmp_path / "project")
