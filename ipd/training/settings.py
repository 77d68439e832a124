"""The settings of one training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from ipd.config.settings import Arguments, Settings, added_field, bounded_field, check_arguments
from ipd.errors import InputError
from ipd.network_settings import Network
from ipd.paradigms.settings import Paradigm

if TYPE_CHECKING:
    from ipd.paradigms.shards import Shard


@dataclass(frozen=True)
class DiscriminatorSettings(Settings):
    patch_px: int = bounded_field(48, 10, 128)
    """The receptive field: the patch size at which predicted layers must resemble a paradigm's."""
    width: int = bounded_field(16, 8, 256)
    """The number of channels in the first layer. It doubles in each layer, up to 8 times this."""


@dataclass(frozen=True)
class Loss(Settings):
    albedo: float = bounded_field(1.0, 0, 100)
    """The weight of the L1 error of albedo, on paradigm tiles."""
    shading: float = bounded_field(1.0, 0, 100)
    """The weight of the L1 error of shading and bars, on paradigm tiles."""
    colour: float = bounded_field(0.5, 0, 100)
    """The weight of the L1 error of the light's colour, on paradigm tiles."""
    scale_invariant: float = bounded_field(0.0, 0, 100)
    """The weight of the error of log albedo minus its mean over the tile, on paradigm tiles."""
    gradient: float = bounded_field(0.0, 0, 100)
    """The weight of the error of log albedo's differences over 1 to 32 px, on paradigm tiles."""
    colour_gradient: float = bounded_field(0.0, 0, 100, added=True)
    """Like `gradient`, but per colour channel, so that a shadow's tint is penalised."""
    stack: float = bounded_field(0.1, 0, 100, added=True)
    """The weight of the stack error on frame pairs, if the training has stacks."""
    stack_per_pair: bool = added_field(False)
    """Give each pair the same weight in that error, as the metric does with scenes. Otherwise the
    pairs with the most edges dominate."""
    residual: float = bounded_field(1.0, 0, 100)
    """The weight of the L1 difference between the layers' product and the tile, on all tiles."""
    range: float = bounded_field(1.0, 0, 100)
    """The weight of the penalty for albedo or shading above 1, on real tiles."""
    adversarial: float = bounded_field(0.02, 0, 100)
    """The weight of the discriminator's score, on real tiles. 0 disables the discriminator."""
    custom: str | None = None
    """An additional loss term on paradigm tiles, as `file.py:function` or `module:function`."""
    arguments: dict[str, Any] = added_field(Arguments())
    """Keyword arguments for the `custom` function. Each can be searched."""

    def check(self) -> None:
        check_arguments(self.custom, self.arguments)


@dataclass(frozen=True)
class Optimiser(Settings):
    kind: Literal["adam", "muon"] = "adam"
    """The optimiser of the decomposer's inner layers. Muon orthogonalises their updates. All other
    parameters always use Adam."""
    rate: float = bounded_field(1e-3, 1e-7, 1)
    """The decomposer's peak learning rate."""
    discriminator_rate: float = bounded_field(5e-4, 1e-7, 1)
    """The discriminator's learning rate."""
    weight_decay: float = bounded_field(0.0, 0, 1)
    """Decoupled weight decay of the decomposer's kernels, relative to the learning rate."""
    decay: float = bounded_field(0.5, 0, 1)
    """The final fraction of training, in which the decomposer's rate falls linearly to zero."""
    rate_factors: dict[str, Any] = added_field(Arguments())
    """Factors of `rate` for the network's direct submodules, by name, such as `{encoder: 0.1}`.
    Each can be searched."""

    def check(self) -> None:
        for name, factor in self.rate_factors.items():
            if isinstance(factor, bool) or not isinstance(factor, int | float) or not factor >= 0:
                raise InputError(f"rate_factors.{name}: expected a number >= 0, got {factor!r}")


@dataclass(frozen=True)
class WeightAveraging(Settings):
    ema: tuple[float, ...] = bounded_field((0.5, 0.9), 0, 0.99999)
    """The decay rates w of the debiased exponential moving averages to track."""
    checkpoints: tuple[int, ...] = bounded_field((), 1, 100_000)
    """For each number k, also track the uniform mean of the last k snapshots."""
    every_images: int = bounded_field(5000, 1, 10**9)
    """The number of training images between snapshots."""

    def list_weight_names(self) -> list[str]:
        """Return `last`, followed by the name of each average."""
        ema_names = [f"ema-{decay:g}" for decay in self.ema]
        return ["last", *ema_names, *(f"mean-{window}" for window in self.checkpoints)]


@dataclass(frozen=True)
class Recipe(Settings):
    images: int = bounded_field(100_000, 2, 10**10)
    """The total number of training images, paradigm and real."""
    batch: int = bounded_field(32, 2, 4096)
    """The number of images per step, paradigm and real."""
    real_share: float = bounded_field(0.5, 0, 0.9)
    """The fraction of each batch that is real tiles."""
    stack_share: float = bounded_field(0.25, 0, 0.9, added=True)
    """The fraction of the rest of each batch that is frame pairs, if the training has stacks."""
    seed: int = bounded_field(0, 0, 2**32 - 1)
    """The random seed of the initial weights and of the batches."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` uses bf16 on devices with hardware support for it."""
    paradigm: Paradigm = Paradigm()
    network: Network = Network()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    loss: Loss = Loss()
    optimiser: Optimiser = Optimiser()
    averaging: WeightAveraging = WeightAveraging()

    def check(self) -> None:
        if self.images < self.batch:
            raise InputError(f"images ({self.images}) is less than one batch ({self.batch})")
        if self.loss.adversarial and self.discriminator.patch_px > self.network.tile_px:
            raise InputError(
                f"discriminator.patch_px ({self.discriminator.patch_px}) is larger than "
                f"network.tile_px ({self.network.tile_px})"
            )
        if self.loss.adversarial and not self.real_tile_count:
            raise InputError(
                f"real_share ({self.real_share:g}) leaves no real tile for the discriminator in a "
                f"batch of {self.batch}; raise it, or set loss.adversarial to 0"
            )

    @classmethod
    def from_initial_network(cls, network: Network | None, settings: Mapping[str, Any]) -> Self:
        """Create a recipe from `settings`, with the initial model's `network` as the defaults.

        Raises:
            InputError: A setting is unknown or invalid.
        """
        overrides = settings.get("network", {})
        if network is None or not isinstance(overrides, Mapping):
            return cls.from_dict(settings)
        return cls.from_dict({**settings, "network": {**network.to_dict(), **overrides}})

    @property
    def step_count(self) -> int:
        return self.images // self.batch

    @property
    def real_tile_count(self) -> int:
        """The number of real tiles per batch."""
        return int(self.batch * self.real_share)

    @property
    def stack_pair_count(self) -> int:
        """The number of frame pairs per batch, with stacks. At least one paradigm tile remains."""
        if not (self.stack_share and self.loss.stack):
            return 0
        available = self.batch - self.real_tile_count
        return min(max(1, round(available * self.stack_share / 2)), (available - 1) // 2)

    def list_shards(self, *, has_stacks: bool) -> list["Shard"]:
        """Return the shards that this recipe's dictionaries consist of."""
        # Imported late, so that validating a spec does not load NumPy and OpenCV.
        from ipd.paradigms.shards import plan_shards

        return plan_shards(
            self.paradigm,
            real=self.real_tile_count > 0,
            stacks=has_stacks and self.stack_pair_count > 0,
            tile_px=self.network.tile_px,
        )
