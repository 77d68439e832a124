"""The keys of a W&B sweep file that have an equivalent. Each model retains the others as extras."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator
from pydantic_core import PydanticCustomError


def _validate_number(value: Any) -> float:
    """Accept a finite number, and keep an integer as one: W&B infers the distribution from it."""
    if type(value) not in (int, float) or abs(value) > 1e308 or math.isnan(value):
        raise PydanticCustomError("float_type", "expected a number")
    return value


Number = Annotated[float, PlainValidator(_validate_number)]
DistributionName = Literal[
    "constant",
    "categorical",
    "categorical_w_probabilities",
    "int_uniform",
    "uniform",
    "q_uniform",
    "log_uniform",
    "q_log_uniform",
    "inv_log_uniform",
    "log_uniform_values",
    "q_log_uniform_values",
    "inv_log_uniform_values",
    "normal",
    "q_normal",
    "log_normal",
    "q_log_normal",
    "beta",
    "q_beta",
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)


class WandbParameter(_Section):
    """One hyperparameter, or a group of them."""

    value: Any = None
    values: list[Any] | None = Field(default=None, min_length=1)
    parameters: dict[str, WandbParameter] | None = None
    distribution: DistributionName | None = None
    min: Number | None = None
    max: Number | None = None
    q: Number = 1
    mu: Number = 0
    sigma: Number = 1


class WandbMetric(_Section):
    name: str = Field(min_length=1)
    goal: Literal["minimize", "maximize"] = "minimize"
    target: Number | None = None


class WandbEarlyTermination(_Section):
    type: str
    min_iter: int | None = Field(default=None, ge=1)
    max_iter: int | None = Field(default=None, ge=1)
    s: int = Field(default=1, ge=1, le=100)
    eta: float = Field(default=3, gt=1, le=1000)


class WandbSweep(_Section):
    name: str | None = None
    description: str | None = None
    program: str | None = None
    command: list[Any] | None = None
    method: str = "random"
    metric: WandbMetric | None = None
    parameters: dict[str, WandbParameter]
    early_terminate: WandbEarlyTermination | None = None
    run_cap: int | None = Field(default=None, ge=1)
