"""This saves and restores the state of users' hooks. It is JSON text, which can hold -inf and any key."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rlhf.errors import UsageError
from rlhf.hooks.interfaces import ONE_AT_A_TIME, Hook, overrides
from rlhf.utils.isolation import isolated


def state_of(hook: Hook) -> dict[str, Any]:
    with isolated():
        state = hook.state_dict()
    stray = next(_not_json(state), None) if isinstance(state, dict) else f"a {type(state).__name__}"
    if stray:
        raise UsageError(
            f"{type(hook).__name__}.state_dict gave {stray}, which a checkpoint cannot give back. "
            "Return a dict of numbers, text, lists, and dicts with text as keys. An array has .tolist()."
        )
    return state


def _not_json(value: Any) -> Iterator[str]:
    """Describes each part of the value that JSON would not give back."""
    if isinstance(value, dict):
        yield from (f"the key {key!r:.40}" for key in value if not isinstance(key, str))
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _not_json(item)
    elif not isinstance(value, str | int | float | None):
        yield f"a {type(value).__name__}"


def dump(hooks: Sequence[Hook]) -> str:
    with ONE_AT_A_TIME:
        return json.dumps({name: state_of(hook) for name, hook in _named(hooks) if overrides(hook, "state_dict")})


@isolated()
def restore(hooks: Sequence[Hook], text: str) -> None:
    """A hook that was not there before keeps the state that it has."""
    states = json.loads(text)
    for name, hook in _named(hooks):
        if name in states:
            with ONE_AT_A_TIME:
                hook.load_state_dict(states[name])


def _named(hooks: Sequence[Hook]) -> Iterator[tuple[str, Hook]]:
    seen: Counter[str] = Counter()
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        yield f"{name} {seen[name]}", hook
