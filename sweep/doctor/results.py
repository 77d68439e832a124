"""The results of checks. Their field names are the keys of `sweep doctor --json`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from sweep.doctor.remedies import CheckName, get_remedy
from sweep.errors import format_error, to_single_line

CheckStatus = Literal["ok", "skipped", "warning", "failed"]


@dataclass
class CheckResult:
    """The result of one check on one machine."""

    check: CheckName
    status: CheckStatus
    detail: str
    """One line, with secrets redacted."""
    advice: str = ""
    """The remedy for a warning or a failure."""

    def __post_init__(self) -> None:
        self.detail = to_single_line(self.detail)

    @classmethod
    def from_error(cls, check_name: CheckName, error: BaseException) -> Self:
        return cls(check_name, "failed", format_error(error), get_remedy(check_name, error))


@dataclass(frozen=True)
class CheckGroup:
    """The results for the driver, the cluster or one node."""

    place: str
    """The group's heading."""
    checks: list[CheckResult]


def run_check(check_name: CheckName, check: Callable[[], str]) -> CheckResult:
    """Call `check`, which returns a description of what it verified or raises an exception."""
    try:
        return CheckResult(check_name, "ok", check())
    except Exception as error:
        return CheckResult.from_error(check_name, error)
