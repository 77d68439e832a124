"""Metrics from the TensorBoard event files that a running command writes in its workspace."""

import contextlib
import os
import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from sweep.errors import TrialError

_HEADER = struct.Struct("<QI")
"""A record is its payload's length, a checksum, the payload and another checksum."""
_FOOTER_BYTES = 4
_HPARAMS_DIRECTORY = re.compile(r"\d{10}\.\d+")
"""`SummaryWriter.add_hparams` repeats metrics in a subdirectory that is named by a timestamp."""


class ScalarEvent(NamedTuple):
    wall_time: float
    step: int
    tag: str
    value: float
    directory: Path


class EventReport(NamedTuple):
    metrics: dict[str, float]
    wall_time: float


def _parse_scalars(payload: bytes, path: Path) -> Iterator[ScalarEvent]:
    # Imported late, so that other workers start faster.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    try:
        event = Event.FromString(payload)
    except DecodeError:
        raise TrialError(f"{path.name} is not a valid TensorBoard event file") from None
    for value in event.summary.value:
        number = value.simple_value
        if value.HasField("tensor") and not value.tensor.tensor_shape.dim:  # as TensorFlow 2 writes
            if (array := make_ndarray(value.tensor)).dtype.kind not in "fiu":
                continue
            number = float(array)
        elif not value.HasField("simple_value"):
            continue
        yield ScalarEvent(event.wall_time, event.step, value.tag, number, path.parent)


class EventFileReader:
    """Reads the scalars that are appended to the event files under `root`.

    Create it before the command starts: existing content belongs to the user's earlier runs, or to
    an earlier attempt. Links are not followed, since other trials may write there.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._offsets = {path: path.stat().st_size for path in self._list_files()}

    def _list_files(self) -> Iterator[Path]:
        for directory, _, names in os.walk(self._root):
            paths = (Path(directory, name) for name in names if ".tfevents." in name)
            yield from (path for path in paths if not path.is_symlink())

    def discover_files(self) -> None:
        self._offsets = dict.fromkeys(self._list_files(), 0) | self._offsets

    def _read_file(self, path: Path) -> Iterator[ScalarEvent]:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while (offset := self._offsets[path]) + _HEADER.size <= size:
                file.seek(offset)
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                if (end := offset + _HEADER.size + length + _FOOTER_BYTES) > size:
                    return  # The record is still being written.
                self._offsets[path] = end
                yield from _parse_scalars(file.read(length), path)

    def read_scalars(self) -> list[ScalarEvent]:
        """Return the new scalars of the discovered files, in the order of their creation."""
        scalars = [scalar for path in self._offsets for scalar in self._read_file(path)]
        return sorted(scalars, key=lambda scalar: scalar.wall_time)


class ScalarGrouper:
    """Makes one report per value of the primary metric, with the other scalars' latest values.

    A scalar is named by its tag. If several directories have the same tag, as Keras's `train` and
    `validation` do, it is named `DIRECTORY/TAG` in all but the first.

    Args:
        primary_metric: The metric whose values delimit the reports.
        required_metrics: The objectives and constrained metrics. They may always be named
            `DIRECTORY/TAG`, and must come from a single directory.
    """

    def __init__(self, primary_metric: str, required_metrics: Collection[str]) -> None:
        self._primary_metric, self._required_metrics = primary_metric, required_metrics
        self._directories: dict[str, Path] = {}
        self._metrics: dict[str, float] = {}
        self._last_scalar: ScalarEvent | None = None
        self._scored_step: int | None = None
        """The latest step, if it has the primary metric. Its late scalars make another report."""

    def _get_metric_name(self, scalar: ScalarEvent) -> str:
        qualified_name = f"{scalar.directory.name}/{scalar.tag}"
        name = qualified_name if qualified_name in self._required_metrics else scalar.tag
        first_directory = self._directories.setdefault(name, scalar.directory)
        if first_directory == scalar.directory:
            return name
        if _HPARAMS_DIRECTORY.fullmatch(scalar.directory.name):
            return f"hparams/{scalar.tag}"
        if name in self._required_metrics:
            raise TrialError(
                f"the metric {name} is in the event files of two directories. Name the one that "
                f"scores the trial: {first_directory.name}/{scalar.tag} or {qualified_name}."
            )
        return qualified_name

    def add_scalar(self, scalar: ScalarEvent) -> Iterator[EventReport]:
        """Yield the pending report if `scalar` starts the next one.

        Raises:
            TrialError: A required metric is ambiguous.
        """
        name = self._get_metric_name(scalar)
        is_repeat = name == self._primary_metric and name in self._metrics
        if is_repeat or (self._last_scalar and scalar.step != self._last_scalar.step):
            yield from self.flush()
        if name == self._primary_metric:
            self._scored_step = scalar.step
        elif scalar.step != self._scored_step:
            self._scored_step = None
        self._last_scalar, self._metrics[name] = scalar, scalar.value

    def flush(self, *, is_final: bool = False) -> Iterator[EventReport]:
        """Yield the pending scalars if their step has the primary metric, or if `is_final`."""
        if self._last_scalar and (is_final or self._scored_step is not None):
            scalar, metrics = self._last_scalar, self._metrics
            self._last_scalar, self._metrics = None, {}
            yield EventReport(metrics | {"step": float(scalar.step)}, scalar.wall_time)
