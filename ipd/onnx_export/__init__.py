"""Export of a model as a single ONNX file, which decomposes a photo of any size."""

import os

# This must be set before onnxruntime is imported, which torch's exporter also does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
