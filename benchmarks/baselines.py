"""Baseline implementations: eager fp32 with default options, on the same networks and data."""

import numpy as np
import torch
from scipy import ndimage

from ipd.decomposer import Decomposer
from ipd.images import GAMMA, resize_image
from ipd.inference import averaging
from ipd.inference.full_size import Decomposition, reconstruct_full_size
from ipd.inference.pipeline import EXPOSURE
from ipd.training.batches import BatchSampler
from ipd.training.discriminator import Discriminator
from ipd.training.losses import (
    LOSS_TERMS,
    StepSignature,
    compute_decomposer_loss,
    compute_discriminator_loss,
)
from ipd.training.optimisers import BETAS
from ipd.training.trainer import WARM_UP_STEPS


def iter_training_steps(recipe, dictionaries):
    """Yield the decomposer and its loss after each training step."""
    device = dictionaries.device
    torch.manual_seed(recipe.seed)
    decomposer = Decomposer(recipe.network).to(device)
    discriminator = Discriminator(recipe.discriminator).to(device)
    optimiser_settings = recipe.optimiser
    decomposer_optimiser = torch.optim.Adam(decomposer.parameters(), optimiser_settings.rate, BETAS)
    discriminator_optimiser = torch.optim.Adam(
        discriminator.parameters(), optimiser_settings.discriminator_rate, BETAS
    )
    warm_up = min(WARM_UP_STEPS, max(1, recipe.step_count // 10))
    decay = max(1, optimiser_settings.decay * recipe.step_count)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        decomposer_optimiser, lambda s: min(1, (s + 1) / warm_up, (recipe.step_count - s) / decay)
    )
    batches = BatchSampler(recipe, dictionaries)
    weights = torch.tensor([getattr(recipe.loss, name) for name in LOSS_TERMS], device=device)
    signature = StepSignature(
        tuple(name for name in LOSS_TERMS if getattr(recipe.loss, name)), bf16=False
    )
    for step in torch.arange(recipe.step_count, device=device):
        tiles, targets = batches.draw(step)
        discriminator.run_power_iteration()
        loss, _, fields, _ = compute_decomposer_loss(
            decomposer, discriminator, tiles, targets, None, weights, signature
        )
        decomposer_optimiser.zero_grad()
        loss.backward(inputs=list(decomposer.parameters()))
        decomposer_optimiser.step()
        schedule.step()
        discriminator_optimiser.zero_grad()
        compute_discriminator_loss(discriminator, fields, targets, False).backward()
        discriminator_optimiser.step()
        yield decomposer, loss.detach()


@torch.inference_mode()
def decompose(decomposer, photo, settings):
    """Decompose `photo` with the tiles of `ipd.Model`, accumulating one tile at a time."""
    device = next(decomposer.parameters()).device
    rng = np.random.default_rng(settings.dither_seed)
    batch = 256 if device.type == "cuda" else 16  # larger batches are no faster on a CPU
    white_level = np.float32(np.percentile(photo[::3, ::3].mean(2), 98) / EXPOSURE**GAMMA)
    working_size = [round(n * settings.working_px / max(photo.shape[:2])) for n in photo.shape[:2]]
    sizes = averaging.compute_scaled_sizes(*working_size, settings.scales)
    window = torch.outer(averaging.compute_window(device), averaging.compute_window(device))
    views = []
    for size in sizes:
        resized = resize_image(photo, *size) / white_level
        image = torch.from_numpy(resized).to(device).permute(2, 0, 1) ** (1 / GAMMA)
        for orientation in range(8 if settings.flips == "image" else 1):
            oriented = averaging.apply_orientation(image.clamp(max=1.2), orientation)
            tops, lefts = (
                averaging.sample_tile_offsets(n, settings.tiles, rng) for n in oriented.shape[1:]
            )
            boxes = [np.s_[:, y : y + 128, x : x + 128] for y in tops for x in lefts]
            total = oriented.new_zeros(7, *oriented.shape[1:])
            weight = oriented.new_zeros(1, *oriented.shape[1:])
            for start in range(0, len(boxes), batch):
                group = boxes[start : start + batch]
                fields = (
                    averaging.stack_layers(
                        decomposer(torch.stack([oriented[box] for box in group]))
                    )
                    * window
                )
                for box, tile in zip(group, fields, strict=True):
                    total[box] += tile
                    weight[box] += window
            views.append(
                averaging.resize_tensor(
                    averaging.undo_orientation(total / weight, orientation), sizes[-1]
                )
            )
    layers = averaging.unstack_layers(
        averaging.postprocess_layers(torch.stack(views).mean(0), image, settings.post_iterations)
    )
    albedo, light = (
        (x**GAMMA).permute(1, 2, 0).contiguous().cpu().numpy()
        for x in (layers.albedo, layers.light())
    )
    albedo, shading = reconstruct_full_size(
        photo, white_level, resized, albedo, light, settings.remainder
    )
    return Decomposition(albedo, shading)


def _sample_kd_cells(rng, box, depth, min_pixels):
    top, left, bottom, right = box
    axis = rng.integers(2)
    length, margin = box[2 + axis] - box[axis], -(-min_pixels // (box[3 - axis] - box[1 - axis]))
    if depth == 0 or length < 2 * margin:
        return [np.s_[top:bottom, left:right]]
    cut = box[axis] + rng.integers(margin, length - margin + 1)
    halves = (
        [(top, left, cut, right), (cut, left, bottom, right)],
        [(top, left, bottom, cut), (top, cut, bottom, right)],
    )
    return [
        cell for half in halves[axis] for cell in _sample_kd_cells(rng, half, depth - 1, min_pixels)
    ]


def _sample_edges(rng, cells, size):
    return np.r_[0, np.sort(rng.integers(1, size, cells - 1)), size]


def _sample_rotated_mondrian(rng):
    grid = (
        np.arange(49)
        .reshape(7, 7)
        .repeat(np.diff(_sample_edges(rng, 7, 192)), 0)
        .repeat(np.diff(_sample_edges(rng, 7, 192)), 1)
    )
    return ndimage.rotate(grid, rng.uniform(0, 360), reshape=False, order=0)[32:160, 32:160]


def generate_albedo(rng, count, settings, colours):
    """Generate `count` of the paper's albedo samples, one at a time."""
    palette = (colours / colours.mean(1, keepdims=True).clip(0.02) ** settings.palette_power).clip(
        0.02, 1
    )
    rotated = [rng.choice(palette, 49)[_sample_rotated_mondrian(rng)] for _ in range(32)]
    samples = []
    for _ in range(count):
        tile = np.empty((128, 128, 3))
        if rng.random() < settings.kd_share:
            for cell in _sample_kd_cells(
                rng, (0, 0, 128, 128), settings.kd_depth, settings.kd_min_pixels
            ):
                tile[cell] = palette[rng.integers(len(palette))]
        else:
            cells = rng.integers(1, settings.mondrian_cells + 1)
            rows, columns = _sample_edges(rng, cells, 128), _sample_edges(rng, cells, 128)
            for top, height in zip(rows, np.diff(rows), strict=False):
                for left, width in zip(columns, np.diff(columns), strict=False):
                    y, x = rng.integers(129 - height), rng.integers(129 - width)
                    block = rotated[rng.integers(32)][y : y + height, x : x + width]
                    tile[top : top + height, left : left + width] = block
        samples.append((tile * 255).round().astype(np.uint8).transpose(2, 0, 1))
    return np.array(samples)


def generate_shading(rng, count, settings):
    def sample_noise_field(sigma):
        field = ndimage.gaussian_filter(rng.normal(size=(192, 192)), sigma, mode="wrap")[:128, :128]
        return field * 2 * np.pi**0.5 * sigma

    noise = [
        [w * sample_noise_field(s) for _ in range(32)]
        for s, w in zip(settings.sigmas_px, settings.weights, strict=True)
    ]
    rotated = [_sample_rotated_mondrian(rng) for _ in range(32)]

    def sample_component():
        return sum(fields[rng.integers(32)] for fields in noise)

    samples = []
    for _ in range(count):
        tile = sample_component()
        for _ in range(rng.integers(settings.masks + 1)):
            if rng.random() < settings.kd_share:
                cells = _sample_kd_cells(
                    rng, (0, 0, 128, 128), settings.kd_depth, settings.kd_min_pixels
                )
                mask = cells[rng.integers(len(cells))]
            else:
                mondrian = rotated[rng.integers(32)]
                mask = mondrian == mondrian[rng.integers(128), rng.integers(128)]
            tile[mask] = sample_component()[mask]
        tile = settings.darkest + (settings.brightest - settings.darkest) * (
            tile - tile.min()
        ) / np.ptp(tile)
        samples.append((tile * 255).round().astype(np.uint8)[None])
    return np.array(samples)
