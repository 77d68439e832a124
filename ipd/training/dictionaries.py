"""The dictionaries of training tiles, which stay in the training device's memory."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ipd.errors import InputError
from ipd.paradigms.settings import VIEW_FAMILIES
from ipd.paradigms.shards import LAYERS_BY_FAMILY, Shard
from ipd.paradigms.views.encoding import get_layer_shapes
from ipd.runtime import require_posix

CHANNELS = {"albedo": 3, "shading": 3, "real": 3, "bars": 1, "pairs": 7}
MAX_MEMORY_FRACTION = 0.6
"""The fraction of memory that the dictionaries may use. The rest is for the training step."""
ShardLoader = Callable[[Shard], Mapping[str, np.ndarray]]


class _Slot(NamedTuple):
    """The position of one layer of a shard in that layer's tensor."""

    layer: str
    offset: int
    shard: Shard


def get_sample_shape(layer: str, tile_px: int) -> tuple[int, ...]:
    if layer in CHANNELS:
        return CHANNELS[layer], tile_px, tile_px
    return get_layer_shapes(tile_px)[layer]


def check_dictionaries_fit(shards: list[Shard], memory_bytes: float) -> None:
    """Raise InputError if `shards` need more than MAX_MEMORY_FRACTION of `memory_bytes`."""
    required_bytes = sum(
        shard.count * math.prod(get_sample_shape(layer, shard.tile_px))
        for shard in shards
        for layer in LAYERS_BY_FAMILY[shard.family]
    )
    if required_bytes > MAX_MEMORY_FRACTION * memory_bytes:
        has_views = any(shard.family in VIEW_FAMILIES for shard in shards)
        setting = "views.count, with dictionary_size," if has_views else "dictionary_size"
        raise InputError(
            f"paradigm.{setting} needs {required_bytes / 1e9:.1f} GB, over "
            f"{MAX_MEMORY_FRACTION:.0%} of the {memory_bytes / 1e9:.1f} GB available to one "
            "training. Lower it, or run fewer trials in parallel."
        )


def get_device_memory(device: torch.device) -> int:
    """Return the total memory of `device` in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    require_posix("Training on a CPU")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Dictionaries:
    def __init__(
        self,
        shards: list[Shard],
        load: ShardLoader,
        device: torch.device,
        thread_count: int = 1,
        memory_fraction: float = 1,
    ) -> None:
        """Load `shards` onto `device`.

        Args:
            shards: The initial shards.
            load: Returns a shard's uint8 arrays by layer.
            device: The training device.
            thread_count: The number of shards to load concurrently.
            memory_fraction: This training's fraction of the device's memory, if it is shared.
        """
        self.device, self.thread_count, self.memory_fraction = device, thread_count, memory_fraction
        self.tiles: dict[str, Tensor] = {}
        """Each layer's tiles, ordered by family. Paired albedo and shading have equal indices."""
        self._filled_slots: set[_Slot] = set()
        self.load_shards(shards, load)

    def load_shards(self, shards: list[Shard], load: ShardLoader) -> None:
        """Replace the contents with `shards`, which must come from the same source files.

        A shard that is already at the correct offset is not loaded again.

        Raises:
            InputError: The shards do not fit in the device's memory.
        """
        check_dictionaries_fit(shards, self.memory_fraction * get_device_memory(self.device))
        tile_counts: Counter[str] = Counter()
        slots_by_shard: dict[Shard, list[_Slot]] = {}
        for shard in shards:
            layers = LAYERS_BY_FAMILY[shard.family]
            slots_by_shard[shard] = [_Slot(layer, tile_counts[layer], shard) for layer in layers]
            tile_counts.update(dict.fromkeys(layers, shard.count))
        tile_px = shards[0].tile_px if shards else 0
        shapes = {
            layer: (count, *get_sample_shape(layer, tile_px))
            for layer, count in tile_counts.items()
        }
        self.tiles = {
            layer: tiles for layer, tiles in self.tiles.items() if tiles.shape == shapes.get(layer)
        }
        self._filled_slots &= {
            slot for slots in slots_by_shard.values() for slot in slots if slot.layer in self.tiles
        }
        for layer in tile_counts.keys() - self.tiles.keys():
            self.tiles[layer] = torch.empty(shapes[layer], dtype=torch.uint8, device=self.device)

        def fill_slots(shard: Shard) -> None:
            arrays = load(shard)
            for layer, offset, _ in slots_by_shard[shard]:
                self.tiles[layer][offset : offset + shard.count] = torch.from_numpy(arrays[layer])
            self._filled_slots.update(slots_by_shard[shard])

        missing = [
            shard for shard in shards if not self._filled_slots.issuperset(slots_by_shard[shard])
        ]
        with ThreadPoolExecutor(self.thread_count) as pool:
            map_function = pool.map if self.thread_count > 1 else map
            list(map_function(fill_slots, missing))
