"""Download the weights of the examples' encoders, so that their tests need no network access.

HF_HUB_CACHE sets the output directory.
"""

import os

if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("facebook/dinov2-small", name)
