"""The lookup table of reducers, and the built-in ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rlhf.errors import UsageError, brief, suggestion
from rlhf.hooks.interfaces import Reducer, overrides
from rlhf.hooks.loading import check_state, takes
from rlhf.utils import specs

Table = Mapping[str, Callable[..., Any]]  # a name → a Reducer's class, or a function of the values


@dataclass
class _Plain(Reducer):
    function: Callable[[list[float]], Any]

    def reduce(self, values: list[float]) -> Any:
        return self.function(values) if values else None


@dataclass
class _Running(Reducer):
    value: float | None = field(default=None, init=False)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]


class LifetimeSum(_Running):
    def reduce(self, values: list[float]) -> float | None:
        if values:
            self.value = (self.value or 0.0) + float(np.sum(values))
        return self.value


@dataclass
class EMA(_Running):
    """It starts at the first value, and each later one moves it by `coefficient` of the way."""

    coefficient: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.coefficient <= 1:
            raise ValueError("coefficient must be above 0 and at most 1")

    def reduce(self, values: list[float]) -> float | None:
        for value in values:
            self.value = value if self.value is None else self.value + self.coefficient * (value - self.value)
        return self.value


class ClearingEMA(EMA):
    """An EMA that starts afresh after each reduce."""

    def reduce(self, values: list[float]) -> float | None:
        self.value = None
        return super().reduce(values)


@dataclass
class Percentiles(Reducer):
    percentiles: Sequence[float] = (50, 90, 99)

    def __post_init__(self) -> None:
        if not all(0 <= percent <= 100 for percent in self.percentiles):
            raise ValueError("percentiles must be from 0 to 100")

    def reduce(self, values: list[float]) -> dict[str, float | None]:
        return {f"p{p:g}": float(np.percentile(values, p)) if values else None for p in self.percentiles}


BUILT_IN: Table = {
    "mean": lambda values: np.mean(values),
    "sum": lambda values: np.sum(values),
    "min": lambda values: min(values),
    "max": lambda values: max(values),
    "ema": EMA,
    "percentiles": Percentiles,
    "lifetime_sum": LifetimeSum,
}


def table(own: Mapping[str, Any]) -> Table:
    """`own` is the `reducers` setting."""
    found = {name: specs.load(given, "reducer") if isinstance(given, str) else given for name, given in own.items()}
    for name, maker in found.items():
        if not (issubclass(maker, Reducer) if isinstance(maker, type) else callable(maker)):
            raise UsageError(
                f"The reducer '{name}' is {maker!r:.60}. Give a function of the values, or a subclass of rlhf.Reducer "
                "(the class itself, since each key needs its own)."
            )
        if name in BUILT_IN:  # the timers give it no options
            make(found, name, {})
    return {**BUILT_IN, **found}


def make(reducers: Table, name: str, options: Mapping[str, Any]) -> Reducer:
    if name not in reducers:
        raise UsageError(f"There is no reducer '{name}'.{suggestion(str(name), reducers)} Use one of {list(reducers)}.")
    maker = reducers[name]
    try:
        reducer = maker(**options) if isinstance(maker, type) else _Plain(partial(maker, **options))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot make the reducer '{name}' ({brief(error)}). Check its options.") from error
    if not overrides(reducer, "reduce") or not takes(getattr(reducer, "function", reducer.reduce), 1):
        raise UsageError(
            f"The reducer '{name}' cannot be called with a list of values and the options {list(options)}."
        )
    check_state(reducer)
    return reducer
