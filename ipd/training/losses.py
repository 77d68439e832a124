"""The training losses. Their weights are a tensor, so changing one causes no recompilation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ipd.decomposer import LOG_OFFSET, Decomposer, Layers
from ipd.images import GAMMA
from ipd.stacks.stack_error import compute_stack_loss
from ipd.training.discriminator import Discriminator, to_discriminator_input

LOSS_TERMS = (
    *("albedo", "shading", "colour", "scale_invariant", "gradient", "colour_gradient"),
    *("stack", "residual", "range", "adversarial"),
)


class FramePairs(NamedTuple):
    """Pairs of aligned tiles, each of one scene under two lights."""

    frames: Tensor
    """(pairs, 2, 3, H, W), gamma-encoded."""
    mask: Tensor
    """(pairs, 1, 1, H, W), False for the pixels to ignore."""


class StepSignature(NamedTuple):
    """The options that compiled code is specialised on, in addition to tensor shapes."""

    terms: tuple[str, ...]
    """The names of the loss terms to compute."""
    bf16: bool
    returns_layers: bool = False
    """Whether a custom loss needs the predicted layers."""
    stack_per_pair: bool = False


class DecomposerLoss(NamedTuple):
    total: Tensor
    terms: Tensor
    """The unweighted value of each of LOSS_TERMS, detached."""
    discriminator_input: Tensor | None
    """The discriminator's input for the real tiles, detached."""
    layers: Layers | None
    """The prediction for the paradigm tiles, if `StepSignature.returns_layers`."""


def _compute_mean(x: Tensor) -> Tensor:
    # The gradient of `mean` is materialised at full size, and that of `sum` is a broadcast.
    return x.sum() / x.numel()


def _compute_gradient_loss(error: Tensor, visibility: Tensor) -> Tensor:
    """Return the mean absolute difference of `error` between pixels 1, 2, 4 ... 32 px apart."""
    total = error.new_zeros(())
    for level in range(6):
        if level:
            error = F.avg_pool2d(error, 2)
            visibility = -F.max_pool2d(-visibility, 2) if level < 3 else F.avg_pool2d(visibility, 2)
        vertical_weight = visibility[:, :, 1:] * visibility[:, :, :-1]
        total = total + (error.diff(dim=2).abs() * vertical_weight).mean()
        horizontal_weight = visibility[..., 1:] * visibility[..., :-1]
        total = total + (error.diff(dim=3).abs() * horizontal_weight).mean()
    return total / 3


def compute_paradigm_terms(
    predicted: Layers, true: Layers, names: tuple[str, ...]
) -> dict[str, Tensor]:
    """Compute the supervised loss terms among `names`."""
    terms = {}
    # An unlit pixel carries no information about its albedo.
    visibility = ((true.shading - 0.02) * 12).clamp(0, 1)
    if "albedo" in names:
        terms["albedo"] = _compute_mean((predicted.albedo - true.albedo).abs() * visibility)
    if "shading" in names:
        terms["shading"] = F.l1_loss(predicted.shading, true.shading)
        if predicted.bars is not None and true.bars is not None:
            terms["shading"] = terms["shading"] + 4 * F.l1_loss(predicted.bars, true.bars)
    if "colour" in names:
        terms["colour"] = _compute_mean((predicted.colour - true.colour).abs() * visibility)
    if "scale_invariant" in names or "gradient" in names:
        grey, true_grey = (
            layers.albedo.mean(1, keepdim=True) + LOG_OFFSET for layers in (predicted, true)
        )
        error = (grey / true_grey).log()
        mean_error = (error * visibility).mean((2, 3), keepdim=True) / (
            visibility.mean((2, 3), keepdim=True) + 1e-6
        )
        terms["scale_invariant"] = ((error - mean_error).abs() * visibility).mean()
        terms["gradient"] = _compute_gradient_loss(error - mean_error, visibility)
    if "colour_gradient" in names:
        error = ((predicted.albedo + LOG_OFFSET) / (true.albedo + LOG_OFFSET)).log()
        terms["colour_gradient"] = _compute_gradient_loss(error, visibility)
    return terms


def _compute_stack_term(pairs: FramePairs, albedo: Tensor, per_pair: bool) -> Tensor:
    """Compute the stack error of `albedo`, the prediction for the flattened `pairs.frames`."""
    photo, albedo = (
        x.reshape(pairs.frames.shape).clamp(min=1e-3) ** GAMMA for x in (pairs.frames, albedo)
    )
    return compute_stack_loss(photo, albedo, pairs.mask, per_pair=per_pair)


def compute_decomposer_loss(
    decomposer: Decomposer,
    discriminator: Discriminator | None,
    tiles: Tensor,
    true: Layers,
    pairs: FramePairs | None,
    weights: Tensor,
    signature: StepSignature,
) -> DecomposerLoss:
    """Run the decomposer on one batch, and compute the built-in loss.

    Args:
        decomposer: The network to train.
        discriminator: Scores the layers of the real tiles, if the loss is adversarial.
        tiles: The paradigm tiles, followed by the real tiles.
        true: The true layers of the paradigm tiles.
        pairs: The frame pairs from stacks, if any.
        weights: The weight of each of LOSS_TERMS.
        signature: The terms to compute, and the precision.
    """
    paradigm_count = len(true.albedo)
    terms = {}
    if pairs is None:
        predicted = decomposer(tiles, signature.bf16)
    else:
        all_tiles = torch.cat([tiles, pairs.frames.flatten(0, 1)])
        predicted, frame_layers = decomposer(all_tiles, signature.bf16).split(len(tiles))
        terms["stack"] = _compute_stack_term(pairs, frame_layers.albedo, signature.stack_per_pair)
    paradigm_layers, real_layers = (
        predicted.split(paradigm_count) if paradigm_count < len(tiles) else (predicted, None)
    )
    terms |= compute_paradigm_terms(paradigm_layers, true, signature.terms)
    if "residual" in signature.terms and decomposer.settings.albedo == "direct":
        terms["residual"] = _compute_mean((predicted.product() - tiles).abs())
    discriminator_input = None
    if real_layers is not None:
        discriminator_input = to_discriminator_input(real_layers)
        terms["range"] = _compute_mean((discriminator_input - 2).relu_()) / 4
        if discriminator is not None:
            terms["adversarial"] = discriminator(discriminator_input, signature.bf16).mean()
    values = torch.stack([terms.get(name, tiles.new_zeros(())) for name in LOSS_TERMS])
    return DecomposerLoss(
        (values * weights).sum(),
        values.detach(),
        None if discriminator_input is None else discriminator_input.detach(),
        paradigm_layers if signature.returns_layers else None,
    )


def compute_discriminator_loss(
    discriminator: Discriminator, generated: Tensor, true: Layers, bf16: bool
) -> Tensor:
    """Compute the hinge loss mean(relu(1 − y·score)), with y = 1 for `generated`, −1 for `true`."""
    scores = discriminator(torch.cat([generated, to_discriminator_input(true)]), bf16)
    generated_loss = (1 - scores[: len(generated)]).relu().mean()
    true_loss = (1 + scores[len(generated) :]).relu().mean()
    return (generated_loss + true_loss) / 2
