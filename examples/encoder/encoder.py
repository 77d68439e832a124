"""A custom decomposer with a pretrained timm encoder, and a custom loss term."""

import timm
import torch
from torch import nn
from torch.nn import functional as F


class PretrainedUNet(nn.Module):
    def __init__(self, in_channels, out_channels, encoder, depth=3, width=32, frozen=False):
        super().__init__()
        self.options = {"model_name": encoder, "features_only": True, "out_indices": range(depth)}
        self.encoder = timm.create_model(**self.options).requires_grad_(not frozen)
        channels = self.encoder.feature_info.channels()
        self.narrow = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.mix = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        self.fine = nn.Conv2d(in_channels + width, 8, 3, padding=1)
        self.head = nn.Conv2d(8, out_channels, 1)
        nn.init.zeros_(self.head.weight)  # zero is a reasonable initial prediction
        nn.init.zeros_(self.head.bias)

    def load_pretrained(self):
        """Load the encoder's weights. This runs before training, not when a model is loaded."""
        pretrained = timm.create_model(**self.options, pretrained=True)
        self.encoder.load_state_dict(pretrained.state_dict())

    def forward(self, x):
        self.encoder.eval()  # freeze the batch norm statistics
        levels = self.encoder(x[:, :3])  # the RGB input is normalised approximately as for ImageNet
        features = torch.zeros_like(self.narrow[-1](levels[-1]))
        for level, narrow, mix in reversed(list(zip(levels, self.narrow, self.mix, strict=True))):
            features = F.interpolate(features, level.shape[2:], mode="bilinear") + narrow(level)
            features = mix(features.relu())
        features = F.interpolate(features, x.shape[2:], mode="bilinear")
        return self.head(self.fine(torch.cat([x, features], dim=1)).relu())


def flat_albedo(predicted, true, image, weight):
    """Penalise horizontal gradients of the predicted albedo where the true albedo is constant."""
    is_flat = true.albedo.diff(dim=-1).abs() < 0.01
    return weight * (predicted.albedo.diff(dim=-1).abs() * is_flat).mean()
