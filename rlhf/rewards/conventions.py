"""How a reward function is called. Its signature says whose convention it follows."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from rlhf.config.rewards import RewardEntry
from rlhf.episode import Message, Observation
from rlhf.errors import UsageError, suggestion
from rlhf.rewards.timeouts import RewardCall
from rlhf.utils.columns import column_value, find_column

BUILT_IN_KEYWORDS = ("prompts", "completions", "completion_ids")
ANSWER_COLUMNS = ("ground_truth", "label", "labels", "answer", "solution")


class TrainerState(NamedTuple):
    """The part of transformers' that a schedule reads."""

    global_step: int = 0  # iterations done
    max_steps: int = 0


@dataclass(frozen=True)
class Case:
    """What there is to score."""

    prompt: Observation
    completion: str
    completion_ids: list[int]
    columns: dict[str, Any]
    # As the model read and wrote them, with special tokens. Only made for a reward that needs them.
    rendered_prompt: str = ""
    query: str = ""
    messages: Sequence[Message] = ()  # of several turns: all from the first answer to the last

    @property
    def answer(self) -> Any:
        nested = column_value(self.columns, "reward_model")
        found = [nested.get("ground_truth")] if isinstance(nested, dict) else []
        found += [column_value(self.columns, name) for name in ANSWER_COLUMNS]
        return next((value for value in found if value is not None), None)

    def renamed(self, columns: Mapping[str, str]) -> dict[str, Any]:
        return {key: column_value(self.columns, name) for key, name in columns.items()}

    def as_one_answer(self) -> "Case":
        """With all but the last turn as its prompt."""
        if len(self.messages) < 2:
            return self
        return replace(self, prompt=[*_as_messages("user", self.prompt, True), *self.messages[:-1]], messages=())


def _as_messages(role: str, content: Any, wanted: bool) -> Any:
    return [{"role": role, "content": content}] if wanted and isinstance(content, str) else content


def _trl(case: Case, messages: bool) -> dict[str, Any]:
    answer = list(case.messages) if messages and case.messages else _as_messages("assistant", case.completion, messages)
    texts = _as_messages("user", case.prompt, messages), answer
    return case.columns | dict(zip(BUILT_IN_KEYWORDS, (*texts, case.completion_ids), strict=True))


def _plain(case: Case, messages: bool) -> dict[str, Any]:
    own = _trl(case, messages)
    return {"prompt": own.pop("prompts"), "completion": own.pop("completions")} | own


def _verl(case: Case, _: bool) -> dict[str, Any]:
    extra = case.columns.get("extra_info")
    extra = {"num_turns": None, "rollout_reward_scores": {}} | (extra if isinstance(extra, dict) else case.columns)
    source = case.columns.get("data_source")
    return {"data_source": source, "solution_str": case.completion, "ground_truth": case.answer, "extra_info": extra}


def _verl_batch(case: Case, _: bool) -> dict[str, Any]:
    return {f"{name}s": value for name, value in _verl(case, False).items()}


def _openrlhf(case: Case, _: bool) -> dict[str, Any]:
    return {"queries": case.query, "prompts": case.rendered_prompt, "labels": case.answer}


class Convention(NamedTuple):
    values: Callable[[Case, bool], dict[str, Any]]  # by keyword, for one case
    is_single: bool  # one call for each completion
    in_lists: bool


TRL = Convention(_trl, False, True)
PLAIN = Convention(_plain, True, False)
OPENRLHF = Convention(_openrlhf, True, True)
BY_KEYWORD = {
    "completions": TRL,
    "completion": PLAIN,
    "solution_str": Convention(_verl, True, False),
    "solution_strs": Convention(_verl_batch, False, True),
    "queries": OPENRLHF,
}


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # a built-in function may have no signature
        return [inspect.Parameter("text", inspect.Parameter.POSITIONAL_ONLY)]


def makes_a_reward(function: Callable[..., Any], keywords: Collection[str]) -> bool:
    """A class, or a function that asks for nothing to score."""
    return isinstance(function, type) or all(
        parameter.name not in (*BY_KEYWORD, *BUILT_IN_KEYWORDS)
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and (parameter.name in keywords or parameter.default is not parameter.empty)
        for parameter in parameters_of(function)
    )


class Signature:
    reads_one_answer = False  # as a reward model does

    def __init__(self, name: str, function: Callable[..., Any], entry: RewardEntry) -> None:
        self.name, self.entry = name, entry
        parameters = parameters_of(function)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._accepted = {parameter.name for parameter in named if parameter.kind != parameter.POSITIONAL_ONLY}
        self._required = [p.name for p in named if p.default is p.empty and p.name not in entry.kwargs]
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self._first = named[0].name if named and named[0].kind != named[0].KEYWORD_ONLY else None
        self._by_position = False  # the completion is its first argument, under any name
        self._named = next((BY_KEYWORD[keyword] for keyword in BY_KEYWORD if keyword in self._accepted), None)
        self.convention = self._named or TRL
        self.needs_rendering = self.convention is OPENRLHF

    def adapt_to(self, columns: Collection[str]) -> None:
        """Refuse now what would otherwise fail at every call."""
        for column in self.entry.columns.values():
            if find_column(column, columns) is None:
                raise UsageError(f"The reward '{self.name}' renames the column '{column}'. Pick from {list(columns)}.")
        for keyword in (*self.entry.kwargs, *self.entry.columns):
            if not self._takes(keyword):
                hint = suggestion(keyword, self._accepted)
                raise UsageError(f"The reward '{self.name}' takes no keyword '{keyword}'.{hint} Correct its entry.")
        known = [*BUILT_IN_KEYWORDS, *columns, *self.entry.columns, "trainer_state"]
        is_unknown = self._required[:1] == [self._first] and not get_close_matches(self._first or "", known, cutoff=0.8)
        self._by_position = self._named is None and is_unknown and not self._accepted & set(BUILT_IN_KEYWORDS)
        self.convention = self._named or (PLAIN if self._by_position else TRL)
        offered = list(self.call([Case("", "", [], dict.fromkeys(columns))], False, TrainerState(), True).keywords)
        for keyword in self._required[self._by_position :]:
            if keyword not in (*offered, "log_metric", "log_extra") or keyword not in self._accepted:
                one_at_a_time = " To get one completion at a time, call its argument 'completion'."
                hint = suggestion(keyword, offered) if self._named else one_at_a_time + suggestion(keyword, offered)
                raise UsageError(
                    f"The reward '{self.name}' needs '{keyword}', but is called with the keywords {offered}."
                    f"{hint} Rename the argument, add that column, or set the entry's columns."
                )
        wanted = {"ground_truth", "ground_truths"} & set(self._required) - self.entry.columns.keys()
        if wanted and not any(find_column(name, columns) for name in ("reward_model", *ANSWER_COLUMNS)):
            raise UsageError(
                f"The reward '{self.name}' needs '{min(wanted)}', and none of the columns {list(columns)} is known to "
                f"hold that. Name one in its entry, as in columns: {{{min(wanted)}: answer}}."
            )

    def _takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._accepted

    def _values(self, case: Case, messages: bool) -> dict[str, Any]:
        values = self.convention.values(case, messages)
        unfilled = self._accepted - values.keys() - {self._first if self._by_position else None}
        if self.convention in (TRL, PLAIN):
            values |= {key: case.columns[name] for key in unfilled if (name := find_column(key, case.columns))}
        return values | case.renamed(self.entry.columns)

    def call(self, cases: Sequence[Case], messages: bool, state: TrainerState, whole: bool = False) -> RewardCall:
        """With `whole`, it has every keyword on offer, and not only those that the function takes."""
        convention = self.convention
        cases = [case.as_one_answer() if self.reads_one_answer else case for case in cases]
        rows = [self._values(case, messages) for case in cases]
        arguments = (rows[0].pop("completion"),) if self._by_position else ()
        keys = dict.fromkeys(key for row in rows for key in row if whole or self._takes(key))
        # Copies, because a reward that appends to a conversation would otherwise change the data set.
        lists = {key: [deepcopy(row.get(key)) for row in rows] for key in keys}
        keywords = {key: values if convention.in_lists else values[0] for key, values in lists.items()}
        is_ours_or_trls = convention in (TRL, PLAIN)
        if is_ours_or_trls and (whole or self._takes("trainer_state")):
            keywords["trainer_state"] = state
        loggers = tuple(name for name in ("log_metric", "log_extra") if is_ours_or_trls and self._takes(name))
        return RewardCall(arguments, keywords | self.entry.kwargs, loggers)
