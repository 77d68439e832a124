import io
import re

import mlflow
from PIL import Image

from sweep.results.records import ReportRecord
from sweep.storage.backends import DirectoryStore
from sweep.tracking.artifacts import collect_artifacts


def describe_images(files):
    """Return each image's format, size and lossless pixels, by its name without the UUID."""
    descriptions = {}
    for name, data in files.items():
        image = Image.open(io.BytesIO(data))
        pixels = image.tobytes() if image.format == "PNG" else None
        descriptions[re.sub(r"[0-9a-f-]{36}", "ID", name)] = (image.format, image.size, pixels)
    return descriptions


def test_chart_files_match_mlflow_log_image_and_have_deterministic_names(tmp_path):
    image = Image.effect_mandelbrot((600, 300), (-2, -1, 1, 1), 50).convert("RGB")
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run_id = client.create_run(client.create_experiment("e", str(tmp_path / "runs"))).info.run_id
    client.log_image(
        run_id, image, key="rooms/albedo", step=640, timestamp=12_500, synchronous=True
    )
    root = tmp_path / "runs" / run_id / "artifacts"
    expected = {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.glob("images/*")
    }

    png_buffer = io.BytesIO()
    image.save(png_buffer, "PNG")
    store = DirectoryStore(str(tmp_path / "store"))
    store.put("trial/images/2/rooms/albedo", png_buffer.getvalue())
    reports = [ReportRecord(2, 640, 12.5, 0, {}, ("images/2/rooms/albedo",))]
    actual = collect_artifacts(store, "trial", reports, failed=False, warn=print)

    assert len(actual) == 2 and describe_images(actual) == describe_images(expected)
    assert actual == collect_artifacts(store, "trial", reports, failed=False, warn=print)
