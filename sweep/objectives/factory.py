"""The interface through which a custom stage validates and creates its objective."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ipd.config.nested_dict import NestedDict
from sweep.trial import Objective

if TYPE_CHECKING:
    from sweep.session import SweepSession


class ObjectiveFactory(Protocol):
    """Creates the objective of one custom stage. Call `load_code` before any other member."""

    def load_code(self) -> dict[str, str]:
        """Load and validate the user's code, and return the digests of its files.

        Raises:
            InputError: The code cannot be loaded, or cannot run with the stage's settings.
        """

    @property
    def takes_seed(self) -> bool:
        """Whether the objective receives the setting `seed`."""

    @property
    def can_use_gpu(self) -> bool:
        """Whether `gpus: auto` assigns the objective a GPU."""

    @property
    def reads_device(self) -> bool:
        """Whether the objective has access to `Trial.device`."""

    @property
    def is_resumable(self) -> bool:
        """Whether the objective loads its checkpoints, so that its trials can be paused."""

    @property
    def defaults(self) -> NestedDict:
        """The values that the objective uses for omitted settings, as far as they are known."""

    @property
    def project_directory(self) -> Path:
        """The directory that the paths in the stage's `InputRecord` are relative to."""

    def create_objective(self, session: SweepSession) -> Objective:
        """Return the callable that is sent to the workers."""
