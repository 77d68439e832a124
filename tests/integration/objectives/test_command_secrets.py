"""Secrets in a command's echo, in validation errors, and in what earlier releases stored."""

import functools
from unittest import mock

import pytest

from ipd.errors import InputError
from sweep import redaction
from sweep.storage.logs import LogReader, LogWriter
from sweep.study.masked_storage import MaskedStorage
from sweep.study.migrations import parse_header
from tests.helpers.driver import Driver, create_search, use_sweep_home


@pytest.fixture(autouse=True)
def reset_known_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_get_registered_secrets", functools.cache(set))


def test_the_echo_and_the_error_of_a_command_hold_no_secret(project, capsys):
    project.write_files({"t.sh": 'printf "%s\\n" "$@" > received; tr "\\n" " " < received; exit 1'})
    command = "sh t.sh -p{password} {settings} --token Zq3"
    (record,) = project.run_search(command=command, password="Zq'1", api_key="Zq2")
    assert capsys.readouterr().out.startswith("$ sh t.sh '-p***' '--api_key=***' --token '***'\n")
    assert record.error.endswith("--api_key=*** --token ***")


@pytest.mark.parametrize(
    "stage",
    [
        {"command": ["sh", "--token", "Zq", None]},
        {"command": {"run": "sh", "password": "Zq"}},
        {"command": "sh", "baselines": [{"api_key": "Zq"}]},
        {"command": "sh --password $Zq"},
    ],
)
def test_a_validation_error_holds_no_secret(project, stage):
    with pytest.raises(InputError) as error:
        project.create_pipeline(**stage)
    assert "Zq" not in redaction.redact_text(str(error.value))


def test_a_header_with_an_unmasked_option_is_masked_and_still_resumes(project):
    project.write_files({"t.sh": ""})
    spec = project.create_pipeline(command="sh  t.sh --token Zq").spec.dump_explicit_settings()
    stored = Driver().header.model_dump() | {
        "identity": project.identity.model_dump(),
        "spec": spec,
    }
    header = parse_header(stored, "a")
    assert "Zq" not in header.model_dump_json()
    assert not project.identity.find_differences(header.identity)


def test_unmasked_trials_are_masked_for_the_dashboard_and_erased_by_the_next_run(tmp_path):
    secrets = ["ZqFirst", "ZqSecond"]
    search = create_search(
        lambda trial: 1 / secrets.index(trial.settings["password"]),
        password={"choice": secrets},
        sampler="grid",
    )

    def find_files_with_secrets():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return {
            path.name
            for path in files
            if any(secret.encode() in path.read_bytes() for secret in secrets)
        }

    with use_sweep_home(tmp_path):
        driver = Driver(mirrored=True)
        with mock.patch.object(redaction, "_is_named_secret", return_value=False):  # as format 1
            driver.start(search)
            LogWriter(driver.store, f"{driver.result.prefix}/1").write(b"$ t --password ZqSecond\n")
            driver.finish()
        assert {"studies.db-wal", "mlflow.db-wal", "trial-output.txt"} <= find_files_with_secrets()
        trials = MaskedStorage(driver.storage.optuna).get_all_trials(driver.study.id)
        assert len(trials) == 2 and "Zq" not in repr(trials)

        driver.header.spec = {"password": "***"}
        driver.start(search)
        result = driver.finish()
        driver.mirror.stop()
        assert not find_files_with_secrets()
        assert [record.params["password"] for record in result.records[:2]] == ["***", "*** (2)"]
        assert driver.get_runs()[1].data.params == {"password": "*** (2)"}
        assert LogReader(driver.store, f"{result.prefix}/1").read() == b"$ t --password ***\n"
