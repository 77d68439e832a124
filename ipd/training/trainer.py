"""The trainer: the training step, its eager, compiled or captured execution, and checkpoints."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ipd import torch_internals
from ipd.compilation import (
    COMPILED_DEVICE_TYPE,
    compile_function,
    compute_max_error,
    describe_failure,
    warn_about_fallback,
)
from ipd.decomposer import Decomposer, Layers
from ipd.devices import configure_malloc, enforce_precision, has_fast_bf16, override_cudnn_flags
from ipd.errors import InputError
from ipd.inference.model import Model
from ipd.training.batches import BatchSampler, compose_images
from ipd.training.cuda_graph import Step, capture_cuda_graph
from ipd.training.dictionaries import Dictionaries
from ipd.training.discriminator import Discriminator
from ipd.training.losses import (
    LOSS_TERMS,
    DecomposerLoss,
    StepSignature,
    compute_decomposer_loss,
    compute_discriminator_loss,
)
from ipd.training.optimisers import NetworkOptimiser, resolve_rate_factors
from ipd.training.settings import Recipe
from ipd.training.views.composition import compose_views
from ipd.training.weight_averaging import WeightAverages
from ipd.usercode.plugins import Plugins, bind_arguments

CHECKPOINT_VERSION = 1
WARM_UP_STEPS = 50
MIN_COMPILED_SECONDS = 80
"""On an H100, compilation saves 40% of a step's time. That repays it in a training of 200 s, or of
20 s if the compiled code is cached, as it is after a sweep's first trial."""
MIN_TIMED_STEPS = 200
"""A shorter training is never compiled, so its step is not timed either."""
TIMED_STEPS = 3
MAX_GRADIENT_ERROR = 0.5
"""The largest accepted error of a compiled gradient, relative to the eager gradient's norm."""


class StepFunctions(NamedTuple):
    """The parts of a step that can be compiled."""

    compose_images: Callable
    compose_views: Callable
    decomposer_loss: Callable
    discriminator_loss: Callable


EAGER = StepFunctions(
    compose_images, compose_views, compute_decomposer_loss, compute_discriminator_loss
)


def check_initial_model(recipe: Recipe, initial_decomposer: Decomposer) -> None:
    """Raise InputError unless `recipe` has the architecture of `initial_decomposer`."""
    expected_network, expected_bars = initial_decomposer.settings, initial_decomposer.bars
    network = replace(recipe.network, tile_px=expected_network.tile_px)  # weights fit any tile size
    if (network, recipe.paradigm.bars.count > 0) != (expected_network, expected_bars):
        raise InputError(
            f"the initial model has the network {expected_network.to_identity_dict()} "
            f"{'with' if expected_bars else 'without'} bars. Use those settings, "
            "or train without an initial model."
        )


def _create_decomposer(
    recipe: Recipe, initial_decomposer: Decomposer | None, plugins: Plugins
) -> Decomposer:
    if initial_decomposer is not None:
        check_initial_model(recipe, initial_decomposer)
    code = plugins.get_bundle(recipe.network.custom) if recipe.network.custom else None
    decomposer = Decomposer(recipe.network, bars=recipe.paradigm.bars.count > 0, code=code)
    if initial_decomposer is not None:
        decomposer.load_state_dict(initial_decomposer.state_dict())
    elif callable(load_pretrained := getattr(decomposer.body, "load_pretrained", None)):
        load_pretrained()
    return decomposer


class Trainer:
    """The networks, optimisers and weight averages of one training."""

    def __init__(
        self,
        recipe: Recipe,
        dictionaries: Dictionaries,
        initial_decomposer: Decomposer | None = None,
        *,
        plugins: Plugins | None = None,
        compiler: Any = None,
        capture: Callable[[Step], Step] | None = None,
    ) -> None:
        """Create the networks and optimisers on the device of `dictionaries`.

        Args:
            recipe: The training's settings.
            dictionaries: The tiles that batches are drawn from.
            initial_decomposer: The decomposer whose weights the training starts from.
            plugins: The code of a custom network or loss.
            compiler: A `torch.compile` backend, which forces compilation on any device.
            capture: Records a step for replay. The default on a GPU is `capture_cuda_graph`.
        """
        self.recipe, self.device, self.step = recipe, dictionaries.device, 0
        configure_malloc()
        plugins = plugins or Plugins(
            initial_decomposer.get_custom_code() if initial_decomposer else {}
        )
        bf16 = recipe.precision == "auto" and has_fast_bf16(self.device)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            self.decomposer = _create_decomposer(recipe, initial_decomposer, plugins)
            self.discriminator = (
                Discriminator(recipe.discriminator) if recipe.loss.adversarial else None
            )
        self.networks: list[torch.nn.Module] = [
            self.decomposer,
            *filter(None, [self.discriminator]),
        ]
        for network in self.networks:
            network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        muon = recipe.optimiser.kind == "muon"
        factors = resolve_rate_factors(self.decomposer.body, recipe.optimiser.rate_factors)
        self.optimisers = [
            NetworkOptimiser(
                self.decomposer,
                muon=muon,
                bf16=bf16,
                weight_decay=recipe.optimiser.weight_decay,
                rate_factors=factors,
            )
        ]
        self.optimisers += [
            NetworkOptimiser(network, muon=False, bf16=bf16) for network in self.networks[1:]
        ]
        self.averages = WeightAverages(recipe, self.decomposer.state_dict())

        self.custom_loss = None
        if recipe.loss.custom:
            self.custom_loss = bind_arguments(
                plugins.get_bundle(recipe.loss.custom), recipe.loss.arguments
            )
        self._has_user_code = bool(recipe.network.custom or recipe.loss.custom)
        self._bf16, self._compiler = bf16, compiler
        self._capture = capture or (capture_cuda_graph if self.device.type == "cuda" else None)
        if self._has_user_code:
            # A replay runs no Python, so counters and branches in user code would be constant.
            self._capture = None
        self.batches = BatchSampler(recipe, dictionaries)
        self.loss_weights = torch.tensor(
            [getattr(recipe.loss, name) for name in LOSS_TERMS], device=self.device
        )
        self.discriminator_rate = torch.tensor(
            recipe.optimiser.discriminator_rate, device=self.device
        )
        self.step_counter = torch.zeros((), dtype=torch.int64, device=self.device)
        self._loss_sums = torch.zeros(len(LOSS_TERMS) + 2, device=self.device)
        self._select_functions(EAGER)
        self._replay: Step | None = None
        self._is_prepared = False
        self.gradient_error: float | None = None
        """The result of `compute_max_error` for the compiled step, once that is verified."""

    @property
    def is_compiled(self) -> bool:
        return self._functions is not EAGER

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def _select_functions(self, functions: StepFunctions) -> None:
        self._functions, self.batches.compose = functions, functions.compose_images
        if self.batches.views:
            self.batches.views.compose = functions.compose_views
        # Compiled code computes every term, so that a weight of 0 causes no recompilation.
        terms = tuple(
            name for name in LOSS_TERMS if self.is_compiled or getattr(self.recipe.loss, name)
        )
        self._step_signature = StepSignature(
            terms, self._bf16, self.custom_loss is not None, self.recipe.loss.stack_per_pair
        )

    def _compute_learning_rate(self) -> Tensor:
        optimiser, step_count = self.recipe.optimiser, self.recipe.step_count
        warm_up_factor = (self.step_counter + 1) / min(WARM_UP_STEPS, max(1, step_count // 10))
        decay_factor = (step_count - self.step_counter) / max(1, optimiser.decay * step_count)
        return optimiser.rate * warm_up_factor.minimum(decay_factor).clamp(max=1)

    def _compute_decomposer_loss(self) -> tuple[Layers, DecomposerLoss]:
        """Return the true layers of the next batch, and the decomposer's loss on that batch."""
        tiles, true = self.batches.draw(self.step_counter)
        pairs = self.batches.draw_pairs(self.step_counter)
        loss = self._functions.decomposer_loss(
            self.decomposer,
            self.discriminator,
            tiles,
            true,
            pairs,
            self.loss_weights,
            self._step_signature,
        )
        if self.custom_loss is not None:
            # This stays eager, because `error[mask]` would be recompiled for each result size.
            term = self.custom_loss(loss.layers, true, tiles[: len(true.albedo)])
            loss = loss._replace(total=loss.total + term.sum())
        return true, loss

    def _compute_discriminator_loss(self, true: Layers, loss: DecomposerLoss) -> Tensor:
        return self._functions.discriminator_loss(
            self.discriminator, loss.discriminator_input, true, self._bf16
        )

    def _step(self) -> None:
        """Run one step. It only updates device tensors in place, so a CUDA graph can capture it."""
        if self.discriminator is not None:
            self.discriminator.run_power_iteration()
        true, loss = self._compute_decomposer_loss()
        self.optimisers[0].step(loss.total, self._compute_learning_rate())
        hinge_loss = torch.zeros_like(loss.total)
        if self.discriminator is not None:
            hinge_loss = self._compute_discriminator_loss(true, loss)
            self.optimisers[1].step(hinge_loss, self.discriminator_rate)
        self._loss_sums += torch.cat([loss.terms, torch.stack([loss.total, hinge_loss]).detach()])
        self.step_counter += 1

    @contextlib.contextmanager
    def _configure_torch(self) -> Iterator[None]:
        """Set torch's global state for training, and restore it afterwards."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with (
            enforce_precision(self.recipe.precision),
            override_cudnn_flags(benchmark=self.recipe.step_count >= MIN_TIMED_STEPS),
            torch.random.fork_rng(gpus),
        ):
            yield

    @contextlib.contextmanager
    def _preserve_state(self) -> Iterator[None]:
        """Undo whatever the block does to the weights, buffers, optimisers and step counter."""
        state = list(self._get_state().values())
        saved = [tensor.clone() for tensor in state]
        try:
            yield
        finally:
            torch_internals.copy_tensors_(state, saved)

    def _seed_step(self) -> None:
        """Make the random numbers of user code, as in dropout, depend only on the seed and step."""
        if self._has_user_code:
            torch.manual_seed(self.recipe.seed * 0x9E3779B1 + self.step)

    def _compute_kernel_gradients(self) -> list[Tensor]:
        self._seed_step()
        true, loss = self._compute_decomposer_loss()
        losses = [loss.total]
        if self.discriminator is not None:
            losses.append(self._compute_discriminator_loss(true, loss))
        return [
            gradient
            for value, optimiser in zip(losses, self.optimisers, strict=True)
            for gradient in torch.autograd.grad(value, optimiser.kernels, materialize_grads=True)
        ]

    def _compile_step(self) -> None:
        """Switch to compiled functions, unless they fail or their gradients are wrong."""
        with self._preserve_state():
            expected = self._compute_kernel_gradients()
            try:
                backend = self._compiler or "inductor"
                self._select_functions(
                    StepFunctions(*(compile_function(f, backend) for f in EAGER))
                )
                actual = self._compute_kernel_gradients()
            except Exception as error:  # eager mode has just run, so the compiler is the cause
                problem = describe_failure(error)
            else:
                # A miscompiled gradient raises nothing. The loss still falls, to a worse model.
                self.gradient_error = compute_max_error(actual, expected)
                if self.gradient_error <= MAX_GRADIENT_ERROR:
                    return
                problem = "changed the gradients"
        self._select_functions(EAGER)
        warn_about_fallback("torch.compile", problem, "this training")

    def _capture_step(self) -> None:
        """Record the step for replay. After one failure, no further capture is attempted."""
        self._replay = None
        if self._capture is None:
            return
        with self._preserve_state():
            try:
                self._replay = self._capture(self._step)
            except Exception as error:
                self._step()  # an error that is not the capture's propagates from here
                self._capture = None
                warn_about_fallback("CUDA graph capture", describe_failure(error), "this training")

    def estimate_seconds(self) -> float:
        """Time a few steps, which are then undone, and extrapolate to all steps."""
        step = self._replay or self._step
        with self._preserve_state():
            step()
            self.step_counter.item()  # waits for the device
            start_time = time.perf_counter()
            for _ in range(TIMED_STEPS):
                step()
            self.step_counter.item()
            return (time.perf_counter() - start_time) / TIMED_STEPS * self.recipe.step_count

    def prepare(self) -> None:
        """On a GPU, capture the step, and compile it if that reduces the total time.

        The decision uses the full training's duration, so it is the same after a resume.
        """
        if self._is_prepared:
            return
        with self._configure_torch():
            should_compile = self._compiler is not None
            if not should_compile:
                self._capture_step()
                should_compile = (
                    self.device.type == COMPILED_DEVICE_TYPE
                    and self.recipe.step_count >= MIN_TIMED_STEPS
                    and self.estimate_seconds() > MIN_COMPILED_SECONDS
                )
            if should_compile:
                self._replay = None  # frees the memory of the eager graph
                self._compile_step()
                self._capture_step()
        self._is_prepared = True

    def _run_step(self) -> None:
        if self._replay is not None:
            return self._replay()
        self._seed_step()
        if not self.is_compiled:
            return self._step()
        # Only the code that was verified may run, whatever a custom network changes later.
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._step()

    def train_until(self, step: int, deadline: float = math.inf) -> dict[str, float]:
        """Train until `step` steps are complete, or until `time.monotonic()` passes `deadline`.

        Returns:
            The means over these steps of `loss`, and of `loss/<term>` for each active term.

        Raises:
            FloatingPointError: The loss became NaN or infinite.
        """
        self.prepare()
        self._loss_sums.zero_()
        first_step = self.step
        with self._configure_torch():
            while self.step < step:
                self._run_step()
                self.step += 1
                self.averages.update(self.step)
                if time.monotonic() > deadline:
                    break
        *terms, loss, hinge_loss = (self._loss_sums / max(1, self.step - first_step)).tolist()
        if not math.isfinite(loss + hinge_loss):
            raise FloatingPointError(
                f"the loss became {loss + hinge_loss} by image {self.step * self.recipe.batch:,}"
            )
        metrics = {"loss": loss}
        for name, mean in zip(LOSS_TERMS, terms, strict=True):
            if getattr(self.recipe.loss, name) and (name != "stack" or self.batches.pair_count):
                metrics[f"loss/{name}"] = mean
        if self.discriminator is not None:
            metrics["loss/discriminator"] = hinge_loss
        return metrics

    def create_model(self, weights_name: str, **fields: Any) -> Model:
        """Return a frozen copy of the decomposer.

        Args:
            weights_name: `last`, or the name of a weight average, such as `ema-0.9`.
            **fields: Other attributes of the model, such as `inference`.
        """
        return Model.from_weights(
            self.decomposer.settings,
            self.averages.get_state_dicts()[weights_name],
            bars=self.decomposer.bars,
            device=self.device,
            code=self.decomposer.code,
            **fields,
        )

    def list_report_steps(self, report_count: int) -> list[int]:
        """Return the future steps among `report_count` evenly spaced ones that end at the last."""
        step_count = self.recipe.step_count
        steps = {step_count * number // report_count for number in range(1, report_count + 1)}
        return sorted(step for step in steps if step > self.step)

    def _get_state(self) -> dict[str, Tensor]:
        """Return every tensor that training modifies, by its key in a checkpoint."""
        groups = {f"network{i}": network.state_dict() for i, network in enumerate(self.networks)}
        for index, optimiser in enumerate(self.optimisers):
            groups[f"optimiser{index}"] = {
                str(i): tensor for i, tensor in enumerate(optimiser.get_state())
            }
        groups |= self.averages.averages
        tensors = {
            f"{group}/{key}": tensor
            for group, group_tensors in groups.items()
            for key, tensor in group_tensors.items()
        }
        return {"step": self.step_counter, **tensors}

    def create_checkpoint(self) -> bytes:
        """Serialise the state from which `restore_checkpoint` resumes exactly."""
        tensors = {key: tensor.cpu().contiguous() for key, tensor in self._get_state().items()}
        return safetensors.torch.save({"version": torch.tensor(CHECKPOINT_VERSION), **tensors})

    def restore_checkpoint(self, checkpoint: bytes) -> None:
        """Load a checkpoint of a training with the same recipe.

        Raises:
            InputError: The checkpoint has a newer format.
        """
        saved_tensors = safetensors.torch.load(checkpoint)
        if (version := int(saved_tensors["version"])) != CHECKPOINT_VERSION:
            raise InputError(f"the checkpoint has format {version}, which needs a later release")
        for key, tensor in self._get_state().items():
            tensor.copy_(saved_tensors[key])
        self.step = int(self.step_counter)
