"""The shipped U-Net, with the features of a DINOv2-small encoder added at two of its levels."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import Dinov2Config, Dinov2Model
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

import ipd
from ipd.decomposer import UNET_SHAPES, UNet

ENCODER_NAME = "facebook/dinov2-small"
ENCODER_CONFIG = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
"""With the configuration in the source, loading a trained model needs no network access."""
FEATURE_LAYERS = slice(3, None, 3)
"""The outputs of blocks 3, 6, 9 and 12. Index 0 of `hidden_states` is the patch embedding."""
PATCH_STRIDE_PX = 16
"""The input is resized so that one patch covers one cell of the U-Net's third level."""


class Dinov2UNet(nn.Module):
    def __init__(self, in_channels, out_channels, frozen=True):
        super().__init__()
        self.unet = UNet(in_channels, out_channels, "medium", tile_px=224)
        self.encoder = Dinov2Model(Dinov2Config(**ENCODER_CONFIG)).requires_grad_(not frozen)
        for unused in (self.encoder.embeddings.mask_token, *self.encoder.layernorm.parameters()):
            unused.requires_grad_(False)
        self.adapter = nn.Sequential(
            nn.Conv2d(4 * ENCODER_CONFIG["hidden_size"], 256, 1),
            nn.ReLU(),
            nn.Conv2d(256, 192, 3, padding=1),
            nn.ReLU(),
        )
        fine_width, coarse_width = UNET_SHAPES["medium"][1][2:4]
        self.output_widths = [coarse_width, 4 * fine_width]
        self.projection = nn.Linear(192, sum(self.output_widths))
        for parameter in self.projection.parameters():
            nn.init.zeros_(parameter)  # training starts with the output of the U-Net alone
        for name, values in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def load_pretrained(self):
        """Load the shipped U-Net, and the encoder from Hugging Face."""
        self.unet.load_state_dict(ipd.Model.load(device="cpu").decomposer.body.state_dict())
        self.encoder.load_state_dict(Dinov2Model.from_pretrained(ENCODER_NAME).state_dict())

    def compute_patch_features(self, x):
        grid_size = [length // PATCH_STRIDE_PX for length in x.shape[2:]]
        size = [self.encoder.config.patch_size * count for count in grid_size]
        rgb = F.interpolate((x[:, :3].float() + 1.3) / 3, size, mode="bilinear")
        output = self.encoder((rgb - self.mean) / self.std, output_hidden_states=True)
        patches = [  # token 0 is the class token
            F.layer_norm(tokens[:, 1:], tokens.shape[2:])
            for tokens in output.hidden_states[FEATURE_LAYERS]
        ]
        return torch.cat(patches, dim=2).mT.unflatten(2, grid_size)

    def forward(self, x):
        features = self.adapter(self.compute_patch_features(x))
        features = self.projection(features.movedim(1, -1)).movedim(-1, 1)
        coarse, fine = features.split(self.output_widths, dim=1)
        return self.unet(x, {1: F.pixel_shuffle(fine, 2), 2: coarse})
