"""Reference scores, benchmark downloads and archives, and the splits of `ipd evaluate`."""

import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest

from ipd.errors import InputError
from ipd.evaluation.baselines import BASELINES
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark
from ipd.evaluation.download import find_benchmark
from ipd.evaluation.protocols import evaluate_protocols
from ipd.evaluation.scoring import create_method_predictor, score_items
from tests.helpers.stacks import create_frames, write_scene, write_stacks


def evaluate_baseline(directory, baseline):
    items = Benchmark.open(directory).get_split("all")
    scores = score_items(create_method_predictor(BASELINES[baseline]), items)
    return evaluate_protocols(scores, None)[0]


def assert_whdr_percentages(directory, *, constant, photo, photo_oracle):
    assert round(100 * evaluate_baseline(directory, "constant")["whdr"], 2) == constant
    summary = evaluate_baseline(directory, "photo")
    assert round(100 * summary["whdr"], 2) == photo
    assert round(100 * summary["whdr_ratio_oracle"], 1) == photo_oracle


def test_whdr_on_the_rooms_matches_an_independent_implementation():
    assert_whdr_percentages(ROOMS_DIRECTORY, constant=28.12, photo=44.97, photo_oracle=16.8)


def test_whdr_on_the_interiors_matches_an_independent_implementation(shared_data):
    directory = shared_data / "interiors"
    assert_whdr_percentages(directory, constant=36.75, photo=55.40, photo_oracle=31.2)


def test_lmse_matches_an_independent_implementation(shared_data):
    assert round(evaluate_baseline(shared_data / "mit", "photo")["lmse"], 4) == 0.0603
    assert round(evaluate_baseline(shared_data / "mit", "constant")["lmse"], 4) == 0.0726


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Return a zip file of five rooms in IIW's layout. Its contents are also in `source`."""
    monkeypatch.setenv("IPD_CACHE", str(tmp_path / "cache"))
    data_directory = tmp_path / "source" / "iiw-dataset" / "data"
    data_directory.mkdir(parents=True)
    (data_directory.parent / "README.md").write_text("readme")
    for path in sorted(ROOMS_DIRECTORY.iterdir())[:10]:
        shutil.copy(path, data_directory)
    return Path(shutil.make_archive(str(tmp_path / "iiw"), "zip", tmp_path / "source"))


def test_iiw_is_downloaded_once_and_a_truncated_download_leaves_no_files(archive, monkeypatch):
    requested_paths = []

    class TruncatingHandler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            requested_paths.append(self.path)
            output.write(source.read(5000 if len(requested_paths) == 1 else -1))

    handler = functools.partial(TruncatingHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("IPD_IIW_URL", f"http://127.0.0.1:{server.server_port}/iiw.zip")
        with pytest.raises(InputError, match="download of IIW failed"):
            find_benchmark("iiw")
        assert not list((archive.parent / "cache").iterdir())
        monkeypatch.setenv("IPD_IIW_SHA256", "0" * 64)
        with pytest.raises(InputError, match="SHA256"):
            find_benchmark("iiw")
        monkeypatch.delenv("IPD_IIW_SHA256")
        assert len(find_benchmark("iiw").items) == len(find_benchmark("iiw").items) == 5
        server.shutdown()
    assert len(requested_paths) == 3


def test_archive_and_its_extracted_directories_open_as_the_same_benchmark(archive):
    for path in (archive, archive.parent / "source", archive.parent / "source" / "iiw-dataset"):
        assert [item.id for item in find_benchmark(str(path)).get_split("test")] == ["001"]


def test_archive_that_is_corrupted_after_extraction_is_rejected(archive):
    find_benchmark(str(archive))
    content = bytearray(archive.read_bytes())
    content[9000:9100] = bytes(100)
    archive.write_bytes(content)
    with pytest.raises(InputError, match="corrupt or incomplete zip"):
        find_benchmark(str(archive))


@pytest.mark.parametrize(
    ("missing_name", "message"),
    [("002.json", r"002\.json is missing"), ("002.jpg", "its photo is missing")],
)
def test_benchmark_with_an_unpaired_file_is_rejected(archive, missing_name, message):
    (archive.parent / "source/iiw-dataset/data" / missing_name).unlink()
    with pytest.raises(InputError, match=message):
        Benchmark.open(archive.parent / "source")


def list_scored_ids(ipd, directory, split, *options):
    method_options = options or ("--baseline", "photo")
    ipd("evaluate", directory, "--split", split, "--per-image", "scores.json", *method_options)
    return list(json.loads(Path("scores.json").read_text()))


def test_evaluate_keeps_each_scenes_split_when_scenes_are_added_or_renamed(ipd, tmp_path):
    stacks = write_stacks(tmp_path / "stacks", a=6)
    assert list_scored_ids(ipd, stacks, "test") == ["a/00", "a/05"]
    write_scene(stacks / "a/0", create_frames(99, 2))
    (stacks / "a/05").rename(stacks / "a/renamed")
    moved_stacks = stacks.rename(tmp_path / "moved")
    assert list_scored_ids(ipd, moved_stacks, "test") == ["a/00", "a/renamed"]
    assert list_scored_ids(ipd, moved_stacks, "select") == ["a/0", "a/01"]


def test_evaluate_excludes_the_test_scenes_that_the_model_was_trained_on(ipd, tmp_path, caplog):
    stacks, subset = write_stacks(tmp_path / "stacks", a=6), write_stacks(tmp_path / "first", a=1)
    overrides = ("images=4", "batch=4", "network.size=tiny", "paradigm.dictionary_size=8")
    options = [f"--set={override}" for override in (*overrides, "loss.adversarial=0")]
    ipd("train", "--stacks", subset, "--out", "m.safetensors", *options)
    model_options = ("--model", "m.safetensors", "--set=working_px=128", "--set=scales=1")
    assert list_scored_ids(ipd, stacks, "test", *model_options) == ["a/05"]
    assert "trained on 1 of the 2 samples" in caplog.text
    assert "none is left" in ipd("evaluate", subset, "--split=test", *model_options, status=2)
