"""This holds the built-in reducers, and makes a reducer from its name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rlhf.errors import UsageError, brief, suggestion
from rlhf.hooks.interfaces import Reducer, overrides
from rlhf.hooks.loading import check_state, resolve, takes

Table = Mapping[str, Callable[..., Any]]  # a name → a Reducer's class, or a function of the values


@dataclass
class _FunctionReducer(Reducer):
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


# The lambdas take no keywords, so that a stray option such as `axis` is refused.
BUILT_IN: Table = {
    "mean": lambda values: np.mean(values),
    "sum": lambda values: np.sum(values),
    "min": lambda values: min(values),
    "max": lambda values: max(values),
    "ema": EMA,
    "percentiles": Percentiles,
    "lifetime_sum": LifetimeSum,
}


def table(configured: Mapping[str, Any]) -> Table:
    """The built-in reducers together with those of the `reducers` setting, which may replace them."""
    loaded = {name: resolve(spec, "reducer") for name, spec in configured.items()}
    for name, factory in loaded.items():
        if not (issubclass(factory, Reducer) if isinstance(factory, type) else callable(factory)):
            raise UsageError(
                f"The reducer '{name}' is {factory!r:.60}. Give a function of the values, or a subclass of "
                "rlhf.Reducer (the class itself, since each key needs its own)."
            )
        if name in BUILT_IN:  # our timers use it without options, so it must work without any
            make(loaded, name, {})
    return {**BUILT_IN, **loaded}


def make(reducers: Table, name: str, options: Mapping[str, Any]) -> Reducer:
    if name not in reducers:
        raise UsageError(f"There is no reducer '{name}'.{suggestion(str(name), reducers)} Use one of {list(reducers)}.")
    factory = reducers[name]
    try:
        reducer = factory(**options) if isinstance(factory, type) else _FunctionReducer(partial(factory, **options))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot make the reducer '{name}' ({brief(error)}). Check its options.") from error
    if not overrides(reducer, "reduce") or not takes(getattr(reducer, "function", reducer.reduce), 1):
        raise UsageError(
            f"The reducer '{name}' cannot be called with a list of values and the options {list(options)}."
        )
    check_state(reducer)
    return reducer
