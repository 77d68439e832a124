"""Tests of a new user's workflow without servers: sweeps, the registry, serving and the web UIs."""

import base64
import contextlib
import json
import re
import shutil
import sqlite3

import numpy as np
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect

from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.illuminant.estimator import SHIPPED_PRIOR_PATHS
from ipd.images import read_image
from sweep.stages.decomposition.provenance import (
    FinalistMetadata,
    find_training_trial,
    load_finalists,
)
from sweep.stages.decomposition.scores import SampleScores
from sweep.stages.seed_replication import ReplicaMetadata
from sweep.study.reader import StoredSweep
from sweep.tracking.client import connect_to_mlflow
from tests.helpers.browser import (
    assert_fits_mobile_and_print,
    capture_pixels,
    find_block,
    open_report,
    read_table_rows,
)
from tests.helpers.harness import User, copy_rooms, find_free_port, request_prediction, serve_model

SMOKE_COMMAND = (
    *("run", "smoke", "--name=first", "--json"),
    *("--benchmark=rooms/", "--set=train.images=192"),
)
FINE_TUNING_SPEC = {
    "benchmark": "rooms/",
    "train": {"start_from": "shipped", "batch": 4, "finalists": 2, "scored_images": 2},
    "refine": {"trials": 2, "scales": 1, "minimize": "seconds"},
}
FINE_TUNING_OVERRIDES = [
    *("images=32", "trials=2", "seeds=2", "reports=1"),
    *("paradigm.dictionary_size=8", "optimiser.rate={log: [1e-7, 1e-6]}"),
]


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """Yield a user who has run the smoke sweep `first` and the fine-tuning sweep `second`."""
    with contextlib.closing(User(tmp_path_factory.mktemp("workflow"))) as user:
        copy_rooms(user.directory / "rooms", 20)
        user.smoke_job = user.start_sweep(*SMOKE_COMMAND).wait_for_exit()
        (user.directory / "second.yaml").write_text(yaml.safe_dump(FINE_TUNING_SPEC))
        options = [f"--set=train.{override}" for override in FINE_TUNING_OVERRIDES]
        job = user.start_sweep("run", "second.yaml", "--name", "second", "--json", *options)
        user.fine_tuning_job = job.wait_for_exit()
        yield user


def copy_home(source, target):
    """Copy a home's store, HTML reports and databases, which may have open connections."""
    for name in ("store", "reports"):
        shutil.rmtree(target / name, ignore_errors=True)
        shutil.copytree(source / name, target / name)
    for path in source.glob("*.db"):
        with (
            contextlib.closing(sqlite3.connect(path)) as source_database,
            contextlib.closing(sqlite3.connect(target / path.name)) as target_database,
        ):
            source_database.backup(target_database)


@pytest.fixture
def restore_home(user, tmp_path):
    """Undo the test's changes to the shared home, in place because it contains absolute paths."""
    home, snapshot = user.directory / "home", tmp_path / "snapshot"
    copy_home(home, snapshot)
    yield
    copy_home(snapshot, home)


def get_version(user, alias):
    with user.activate_env():
        return connect_to_mlflow().get_model_version_by_alias("ipd-decomposer", alias)


def open_sweep(user, name):
    with user.activate_env():
        return StoredSweep.open(name)


def get_selected_finalist(sweep):
    """Return the `train` trial whose weights the best `refine` trial uses."""
    index = sweep.stages["refine"].rank_trials()[0].settings["finalist"]
    return sweep.stages["train"].rank_trials()[index]


def test_the_smoke_sweep_tracks_every_trial_and_discloses_simulated_data(user):
    stages = user.smoke_job.json["stages"]
    assert list(stages) == ["train", "refine", "illuminant"]
    assert stages["illuminant"]["best"]["metrics"]["epsilon_a"] > 0
    assert stages["refine"]["best"]["metrics"]["test/whdr_ratio"] > 0
    assert "simulated" in user.smoke_job.log and "sweep ui first" in user.smoke_job.log
    assert re.search(
        r"<td[^>]*>constant<", (user.directory / "home/reports/first.html").read_text()
    )
    user.audit_sweep("first")
    with user.activate_env():
        client, run_id = connect_to_mlflow(), stages["train"]["best"]["run_id"]
        paths = {
            artifact.path
            for directory in (None, "scores")
            for artifact in client.list_artifacts(run_id, directory)
        }
    assert {"model.safetensors", "images"} <= paths
    assert {"scores/simulated_test_sets.csv", "scores/box_plot.png"} <= paths


def test_each_model_card_links_to_its_datasets_and_the_shipped_prior_is_champion(user):
    with user.activate_env():
        client = connect_to_mlflow()
        for model, expected in (("ipd-decomposer", "Benchmark"), ("ipd-illuminant-prior", "simul")):
            card = client.get_model_version(model, "2").description
            link = re.search(r"\[Datasets\]\(.*?/runs/(\w+)/artifacts/([^?]+)", card)
            path = client.download_artifacts(*link.groups(), str(user.directory))
            description = yaml.safe_load((user.directory / path).read_text())
            assert expected in description["about"][0]
            assert ("benchmark" in description["digests"]) == (model == "ipd-decomposer")
    user.run_cli("export", "ipd-illuminant-prior", "--out", "prior.json")
    assert (user.directory / "prior.json").read_bytes() == SHIPPED_PRIOR_PATHS["raw"].read_bytes()


@pytest.mark.usefixtures("restore_home")
def test_rerunning_a_finished_sweep_changes_nothing_and_clean_deletes_its_shards(user):
    assert user.start_sweep(*SMOKE_COMMAND).wait_for_exit().json == user.smoke_job.json
    shards = [path for path in (user.directory / "home/store/shards").rglob("*") if path.is_file()]
    assert f"{len(shards)} shards" in user.run_cli("clean", "--yes")
    assert shards and not any(path.exists() for path in shards)


@pytest.mark.usefixtures("restore_home")
def test_the_shipped_model_is_champion_until_it_is_beaten_or_a_promotion_is_forced(user):
    assert user.smoke_job.json["verdict"]["text"].startswith("No trial beat the shipped model")
    assert not user.fine_tuning_job.json["verdict"]["improved"]
    placeholder, challenger = get_version(user, "champion"), get_version(user, "challenger")
    assert (int(placeholder.version), placeholder.tags["stands_in"]) == (1, "the shipped model")
    assert challenger.run_id == user.fine_tuning_job.json["stages"]["refine"]["best"]["run_id"]
    (evidence,) = json.loads(challenger.tags["evidence"])["against"].values()
    assert evidence["difference"][2] > 0
    for text in ("**Not promoted.**", "### Data", "95%", "start_from: shipped"):
        assert text in challenger.description
    assert "and 2 seeds: " in (user.directory / "home/reports/second.html").read_text()

    worse_run_id = user.smoke_job.json["stages"]["train"]["best"]["run_id"]
    assert "worse" in user.run_cli("promote", worse_run_id, status=1)
    assert get_version(user, "champion").version == placeholder.version
    assert "is ambiguous" in user.run_cli("promote", "0", "--sweep", "first", status=2)
    user.run_cli("promote", "first/train-best", "--force")
    champion = get_version(user, "champion")
    assert (champion.run_id, int(champion.version)) == (worse_run_id, 4)
    user.run_cli("rollback")
    assert get_version(user, "champion").version == placeholder.version


@pytest.mark.parametrize("has_stored_relations", [True, False], ids=["current", "release 0.1"])
def test_replicas_and_refine_trials_are_attributed_to_their_finalist(user, has_stored_relations):
    sweep = user.audit_sweep("second")
    for key in (ReplicaMetadata.KEY, FinalistMetadata.KEY):
        assert key in sweep.header.metadata
        if not has_stored_relations:
            del sweep.header.metadata[key]
    train, seeds, refine = sweep.searches["train"], sweep.searches["seeds"], sweep.stages["refine"]
    replica_settings = {seeds.get_keep_prefix(record): record.settings for record in seeds.records}
    with user.activate_env():
        finalists = load_finalists(sweep)
        for record in refine.records:
            expected = train.rank_trials()[record.settings["finalist"]]
            assert find_training_trial(sweep, refine, record).name == f"train-{expected.number}"
    assert len(replica_settings) == len(finalists) == 2
    for finalist, record in zip(finalists, train.rank_trials(), strict=True):
        actual = [replica_settings[prefix] for prefix in finalist.weight_prefixes[1:]]
        assert actual == [record.settings | {"seed": 1}]
        assert 0 < record.metrics["time/training_share"] < 1


def test_the_exported_champion_and_the_model_server_return_the_same_albedo(user):
    photo = ROOMS_DIRECTORY / "002.jpg"
    user.run_cli("export", "--out", "m.safetensors")
    options = ("--model", "m.safetensors", "--out", ".", "--format", "npy")
    user.start("ipd", "decompose", photo, *options).wait_for_exit()
    expected = np.load(user.directory / "002_albedo.npy")
    assert "not .pt" in user.run_cli("export", "--out", "m.pt", status=2)
    assert "not .onnx" in user.run_cli("export", "ipd-illuminant-prior", "--out=p.onnx", status=2)
    invalid_inputs = (
        [[[float("nan")] * 3]],
        [[[300, 0, 0]]],
        [1, 2],
        [[["a"] * 3]],
        [[1], [1, 2]],
        {"file": "AAAA", "suffix": ".png"},
        {"file": "AAAA", "suffix": ".png", "format": "../x"},
    )
    with serve_model(user, "models:/ipd-decomposer@champion") as port:
        request = {"file": base64.b64encode(photo.read_bytes()).decode(), "suffix": ".jpg"}
        assert np.allclose(request_prediction(port, request), expected, atol=1e-3)
        png = request_prediction(port, request | {"format": "png"}, base64.b64decode)
        (user.directory / "served.png").write_bytes(png)
        assert len(png) < 400_000
        assert np.allclose(read_image(user.directory / "served.png"), expected, atol=0.01)
        assert request_prediction(port, [[[200, 100, 50]] * 3]).shape == (1, 3, 3)
        statuses = [request_prediction(port, inputs) for inputs in invalid_inputs]
        assert statuses == [400] * len(invalid_inputs)


@pytest.mark.usefixtures("restore_home")
@pytest.mark.long
def test_a_finished_sweep_is_rescored_on_a_dense_benchmark(user):
    albedo_directory = user.directory / "dense" / "albedo"
    albedo_directory.mkdir(parents=True)
    for photo in sorted(ROOMS_DIRECTORY.glob("*.jpg"))[:6]:
        shutil.copy(photo, albedo_directory.parent)
        shutil.copy(photo, albedo_directory)
    job = user.start_sweep("rescore", "first", "--benchmark", "dense", "--json")
    output = job.wait_for_exit().json
    assert open_sweep(user, output["name"]).header.spec["promote"] == "if_first"
    assert list(output["stages"]) == ["refine"]
    assert 0 < output["stages"]["refine"]["best"]["metrics"]["albedo_error"] < 1


def test_the_html_report_matches_the_terminal_summary_and_the_study(user, page):
    job = user.fine_tuning_job
    open_report(page, user.directory / "home/reports/second.html")
    sentences = page.locator(".summary p").all_inner_texts()
    terminal_lines = job.stderr_path.read_text().splitlines()[-4:-1]
    assert [line.replace("`", "") for line in terminal_lines] == sentences
    assert re.match(r"No trial (significantly )?beat the initial model", sentences[0])
    (evidence,) = job.json["verdict"]["against"].values()
    assert f"{evidence['score']:.4g}, versus {evidence['rival_score']:.4g}" in sentences[1]
    assert sentences[2].startswith("Keep the initial model")

    sweep = open_sweep(user, "second")
    for stage in ("train", "refine"):
        result, rows = sweep.stages[stage], read_table_rows(page, f"Trials of {stage}")
        assert [(row["trial"], row["whdr_ratio (select)"]) for row in rows] == [
            (result.format_trial_name(record), f"{record.metrics['whdr_ratio']:.4g}")
            for record in result.rank_trials()
        ]
    best_score, runner_up = rows[0]["whdr_ratio (select)"], rows[1]["trial"]
    assert f"(whdr_ratio {best_score}, " in sentences[0] and "on the select split" in sentences[0]
    assert f"minus {runner_up}, " in find_block(page, "with the runner-up").inner_text()
    finalist = get_selected_finalist(sweep)
    (run,) = (run for run in user.list_runs("second") if run.info.run_name == rows[0]["trial"])
    assert float(run.data.params["train.optimiser.rate"]) == finalist.params["optimiser.rate"]
    assert "tile_px" in run.data.params
    title = f"Settings of train-{finalist.number}"
    page.locator("article", has_text=title).get_by_role("button", name="Show more").click()
    values = {row["setting"]: row["value"] for row in read_table_rows(page, title)}
    assert float(values["optimiser.rate"]) == finalist.params["optimiser.rate"]
    assert (values["network.size"], values["optimiser.kind"]) == ("medium", "adam")
    assert page.errors == page.external_requests == []


def test_the_image_viewer_shows_each_layer_of_each_model_with_the_worst_sample_first(user, page):
    user.run_cli("report", "first", "--out", "r.html")
    open_report(page, user.directory / "r.html")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
    viewer = find_block(page, "Example decompositions").locator(".image-viewer")
    left_pane, right_pane, _ = viewer.locator(".layers").all()
    model_names = viewer.locator("select").first.locator("option").all_inner_texts()
    assert model_names.pop(1) == "the shipped model = the champion"
    assert sorted(model_names) == [f"refine-{number}" for number in range(3)]

    scores = []
    for button in viewer.locator(".samples button").all()[::-1]:
        button.click()
        caption = viewer.locator(".panes figcaption").first.inner_text()
        sample_id, score = caption.split(": whdr_ratio")
        scores.append(float(score))
    assert len(scores) > 2 and scores == sorted(scores)

    with Image.open(ROOMS_DIRECTORY / f"{sample_id}.jpg") as image:
        photo = np.asarray(image.resize((32, 24), Image.BOX), float)
    left, right = {}, {}
    for layer in ("photo", "albedo", "shading"):
        viewer.get_by_role("button", name=layer, exact=True).click()
        left[layer], right[layer] = capture_pixels(left_pane), capture_pixels(right_pane)
    assert all(np.abs(pane["photo"] - photo).mean() < 8 for pane in (left, right))
    assert np.abs(left["albedo"] - right["albedo"]).mean() > 3
    assert np.abs(right["albedo"] - right["shading"]).mean() > 10
    viewer.locator("input[type=range]").fill("1.5")
    split_view = capture_pixels(right_pane)
    assert np.abs(split_view[:, :15] - right["shading"][:, :15]).max() < 2
    assert np.abs(split_view[:, 17:] - right["albedo"][:, 17:]).max() < 2
    viewer.locator("select").nth(1).select_option(index=0)
    assert np.abs(capture_pixels(left_pane) - capture_pixels(right_pane)).mean() < 2
    assert_fits_mobile_and_print(page)


@pytest.fixture(scope="module")
def view_urls(user):
    """Start MLflow's UI, and yield the URL of each saved view of the sweep `first`."""
    server = user.start_sweep("ui", "first", "--port", find_free_port(), "--no-browser")
    server.wait_for("Ctrl-C")
    yield dict(re.findall(r"^(.+): (http://127\S+)$", server.stdout_path.read_text(), re.MULTILINE))
    server.stop()


def test_mlflow_views_rank_the_complete_trials_and_chart_their_scores_and_images(
    user, view_urls, page
):
    sweep = open_sweep(user, "first")
    result = sweep.stages["train"]
    trial_names = [result.format_trial_name(record) for record in result.rank_trials()]
    page.goto(view_urls["train leaderboard"])
    run_rows = page.locator(".ag-pinned-left-cols-container .ag-row")
    expect(run_rows).to_have_count(len(trial_names))
    for index, name in enumerate(trial_names):
        expect(run_rows.and_(page.locator(f"[row-index='{index}']"))).to_contain_text(name)
    page.goto(view_urls["train all trials"])
    page.reload()
    expect(run_rows).to_have_count(len(result.records))

    page.goto(view_urls["train charts"])
    page.reload()
    chart = page.locator(".js-plotly-plot").first
    # MLflow draws each curve twice.
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2 * len(trial_names))
    curves = set(map(tuple, chart.evaluate("chart => chart.data.map(line => line.y)")))
    with user.activate_env():
        trial_scores = [
            SampleScores.from_trial(sweep.store, result, record).values
            for record in result.rank_trials()
        ]
    expected = [np.percentile(scores, range(0, 101, 5)).tolist() for scores in trial_scores]
    assert np.allclose(sorted(curves), sorted(expected))

    page.get_by_text("Images").first.evaluate("heading => heading.scrollIntoView()")
    images = (
        page.get_by_role("row").filter(has_text="example-1/albedo").locator("img[src^='blob:']")
    )
    expect(images).to_have_count(len(trial_names))
    for image in images.all():
        expect(image).not_to_have_js_property("naturalWidth", 0)
        assert capture_pixels(image).std() > 5
    assert page.external_requests == []


def test_a_model_version_links_to_its_training_run_datasets_and_html_report(user, view_urls, page):
    finalist = get_selected_finalist(open_sweep(user, "first"))
    base_url = view_urls["train charts"].partition("#")[0]
    page.goto(f"{base_url}#/models/ipd-decomposer/versions/2")
    cells = page.get_by_role("row").filter(has_text="retinex").get_by_role("cell")
    expect(cells.first).to_be_visible()
    measure_right_padding_px = """cell => {
        const text = new Range();
        text.setStart(cell.firstChild, 0);
        text.setEnd(cell.firstChild, cell.textContent.search(/[\\s\\u2060]*$/));
        return cell.getBoundingClientRect().right - text.getBoundingClientRect().right;
    }"""
    assert cells.nth(1).evaluate(measure_right_padding_px) > 10

    training_url, datasets_url, report_url = (
        page.get_by_role("link", name=name, exact=True).evaluate("link => link.href")
        for name in ("Training run", "Datasets", "HTML report")
    )
    page.goto(training_url)
    expect(page.get_by_role("heading", name=f"train-{finalist.number}")).to_be_visible()
    expect(page.get_by_text("discriminator.patch_px").first).to_be_visible()
    page.goto(datasets_url)
    expect(page.get_by_text("Benchmark: rooms").first).to_be_visible()
    page.goto("about:blank")  # the link opens a new tab
    page.goto(report_url)
    frame = page.frame_locator("iframe")
    expect(frame.locator(".summary")).to_contain_text("No trial beat the shipped model")
    expect(frame.locator(".chart .scatterlayer .trace").first).to_be_attached()


@pytest.mark.usefixtures("restore_home")
def test_deleting_a_sweep_retains_its_registered_models(user):
    user.run_cli("promote", "first/train-best", "--force")
    assert "ipd-decomposer/1" in user.run_cli("delete", "first", "--yes")
    assert not list(user.directory.glob("home/store/sweeps/first-????????"))
    for version in ("ipd-decomposer/1", "ipd-decomposer/4", "ipd-illuminant-prior"):
        user.run_cli("export", version)
    with user.activate_env():
        client = connect_to_mlflow()
        experiment_id = client.get_run(get_version(user, "champion").run_id).info.experiment_id
        retained_run_ids = {run.info.run_id for run in client.search_runs([experiment_id])}
        assert retained_run_ids <= {version.run_id for version in client.search_model_versions()}
        assert client.get_experiment_by_name("first") is None
    run_directories = user.directory.glob("home/store/mlflow/first/*")
    assert {path.name for path in run_directories} == retained_run_ids
