"""This reduces logged values to metrics. The values themselves are merged across ranks, so every reducer is exact."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlhf.errors import UsageError, brief
from rlhf.hooks import reducers
from rlhf.hooks.interfaces import Reducer
from rlhf.hooks.state import state_of
from rlhf.metrics.summary import Metrics, finite, prefixed, without_nan
from rlhf.utils.isolation import INTERRUPTIONS, preserve_modes

log = logging.getLogger(__name__)


class Method(NamedTuple):
    """How a key's values are reduced, as the arguments of `log` say."""

    reduce: str
    window: int | None
    options: dict[str, Any]


Logged = dict[str, tuple[Method, list[float]]]  # by key


@dataclass
class _Series:
    method: Method
    reducer: Reducer
    fresh: list[float] = field(default_factory=list)
    in_window: list[float] = field(default_factory=list)


class MetricsLogger:
    def __init__(self, table: reducers.Table) -> None:
        self.table = table
        self._series: dict[str, _Series] = {}
        self._broken: set[str] = set()

    def log(self, key: str, value: Any, reduce: str = "mean", *, window: int | None = None, **options: Any) -> None:
        """`value` is a number, None, or a list, array or tensor of them. Only finite numbers count."""
        if not isinstance(key, str) or not key:
            raise UsageError(f"Cannot log under the key {key!r:.60}. Give a name.")
        if window is not None and (not isinstance(window, int) or window < 1):
            raise UsageError(f"The window of '{key}' is {window!r:.60}. Give a count of values.")
        try:  # a round trip through JSON makes the options equal to those that a checkpoint gives back
            plain = json.loads(json.dumps(options))
        except TypeError as error:
            raise UsageError(f"The options of '{key}' must be numbers, text or lists ({brief(error)}).") from None
        self.merge([{key: (Method(reduce, window, plain), _numbers(key, value))}])

    def logged(self) -> Logged:
        """What has yet to be reduced, for another logger's `merge`."""
        return {key: (series.method, series.fresh) for key, series in self._series.items()}

    def merge(self, by_rank: Iterable[Logged], prefix: str = "") -> None:
        for logged in by_rank:
            for name, (method, values) in logged.items():
                series = self._series.get(prefix + name)
                if series and series.fresh and series.method != method:
                    raise UsageError(f"'{name}' is logged in two ways, {series.method} and {method}. Use two keys.")
                if series is None or series.method != method:
                    series = self._series[prefix + name] = _Series(method, self._reducer(method))
                series.fresh += values

    @preserve_modes()
    def reduce(self) -> Metrics:
        """A metric for each key that was ever logged."""
        metrics: Metrics = {}
        for key, series in self._series.items():
            values = series.fresh
            series.fresh = []
            if window := series.method.window:
                series.in_window = (series.in_window + values)[-window:]
                values = list(series.in_window)
                series.reducer = self._reducer(series.method)
            metrics |= self._reduce_series(key, series.reducer, values)
        return metrics

    def _reducer(self, method: Method) -> Reducer:
        return reducers.make(self.table, method.reduce, method.options)

    def _reduce_series(self, key: str, reducer: Reducer, values: list[float]) -> Metrics:
        try:
            with np.errstate(all="ignore"):
                result = reducer.reduce(values)
            if isinstance(result, Mapping):
                return prefixed(key, without_nan(result))
            return {key: finite(result)}
        except INTERRUPTIONS:
            raise
        except BaseException as error:  # a broken reducer must not end the run
            if key not in self._broken:
                self._broken.add(key)
                log.warning(f"The reducer of '{key}' failed with {brief(error)}, so the metric is null.")
            return {key: None}

    def state_dict(self) -> dict[str, Any]:
        # As text, since a user's key may be one that the checkpoint's format gives a meaning.
        rows = {key: (s.method, state_of(s.reducer), s.fresh, s.in_window) for key, s in self._series.items()}
        return {"series": json.dumps(rows)}

    @preserve_modes()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._series = {}
        for key, (fields, reducer_state, fresh, in_window) in json.loads(state["series"]).items():
            method = Method(*fields)
            reducer = self._reducer(method)
            reducer.load_state_dict(reducer_state)
            self._series[key] = _Series(method, reducer, fresh, in_window)


def _numbers(key: str, value: Any) -> list[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [number for item in value for number in _numbers(key, item)]
    try:
        number = finite(value)
    except TypeError:
        raise UsageError(f"Cannot log {value!r:.60} under '{key}'. Give a number, or a list of them.") from None
    return [] if number is None else [float(number)]
