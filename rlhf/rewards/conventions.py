"""This builds a reward function's arguments, in the convention that its signature shows: TRL, verl or OpenRLHF."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from inspect import Parameter, signature
from typing import Any, NamedTuple

from rlhf.config.rewards import RewardEntry
from rlhf.episode import Message, Observation
from rlhf.errors import UsageError, suggestion
from rlhf.rewards.timeouts import RewardCall
from rlhf.utils.columns import column_value, find_column

BUILT_IN_KEYWORDS = ("prompts", "completions", "completion_ids")
ANSWER_COLUMNS = ("ground_truth", "label", "labels", "answer", "solution")

Keywords = dict[str, Any]  # a reward function's arguments, by keyword


class TrainerState(NamedTuple):
    """The fields of transformers' `TrainerState` that a reward's schedule reads."""

    global_step: int = 0  # iterations done
    max_steps: int = 0


@dataclass(frozen=True)
class Case:
    """One completion to score, with its prompt and its row's columns."""

    prompt: Observation
    completion: str
    completion_ids: list[int]
    columns: dict[str, Any]
    # The prompt, and the prompt with its completion, with special tokens. They are empty unless a reward needs them.
    rendered_prompt: str = ""
    query: str = ""
    messages: Sequence[Message] = ()  # in a multi-turn episode, all from the first answer to the last

    @property
    def answer(self) -> Any:
        nested = column_value(self.columns, "reward_model")
        candidates = [nested.get("ground_truth")] if isinstance(nested, dict) else []
        candidates += [column_value(self.columns, name) for name in ANSWER_COLUMNS]
        return next((value for value in candidates if value is not None), None)

    def renamed(self, columns: Mapping[str, str]) -> Keywords:
        return {key: column_value(self.columns, name) for key, name in columns.items()}

    def as_one_answer(self) -> "Case":
        """The case as a single turn, whose prompt is all that precedes the last answer."""
        if len(self.messages) < 2:
            return self
        return replace(self, prompt=[*_as_messages("user", self.prompt, True), *self.messages[:-1]], messages=())


def _as_messages(role: str, content: Any, as_messages: bool) -> Any:
    return [{"role": role, "content": content}] if as_messages and isinstance(content, str) else content


def _trl(case: Case, messages: bool) -> Keywords:
    answer = list(case.messages) if messages and case.messages else _as_messages("assistant", case.completion, messages)
    prompt = _as_messages("user", case.prompt, messages)
    return case.columns | {"prompts": prompt, "completions": answer, "completion_ids": case.completion_ids}


def _plain(case: Case, messages: bool) -> Keywords:
    values = _trl(case, messages)
    return {"prompt": values.pop("prompts"), "completion": values.pop("completions")} | values


def _verl(case: Case, _: bool) -> Keywords:
    extra = case.columns.get("extra_info")
    extra = {"num_turns": None, "rollout_reward_scores": {}} | (extra if isinstance(extra, dict) else case.columns)
    return {
        "data_source": case.columns.get("data_source"),
        "solution_str": case.completion,
        "ground_truth": case.answer,
        "extra_info": extra,
    }


def _verl_batch(case: Case, _: bool) -> Keywords:
    return {f"{name}s": value for name, value in _verl(case, False).items()}


def _openrlhf(case: Case, _: bool) -> Keywords:
    return {"queries": case.query, "prompts": case.rendered_prompt, "labels": case.answer}


class Convention(NamedTuple):
    values: Callable[[Case, bool], Keywords]  # one case's arguments, by keyword
    is_single: bool  # whether the function is called once for each completion
    in_lists: bool  # whether each argument is a list


TRL = Convention(_trl, is_single=False, in_lists=True)
PLAIN = Convention(_plain, is_single=True, in_lists=False)
OPENRLHF = Convention(_openrlhf, is_single=True, in_lists=True)
BY_KEYWORD = {
    "completions": TRL,
    "completion": PLAIN,
    "solution_str": Convention(_verl, is_single=True, in_lists=False),
    "solution_strs": Convention(_verl_batch, is_single=False, in_lists=True),
    "queries": OPENRLHF,
}
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # a built-in function may have no signature
        return [Parameter("text", Parameter.POSITIONAL_ONLY)]


def makes_a_reward(function: Callable[..., Any], keywords: Collection[str]) -> bool:
    """Whether this is a factory: a class, or a function that takes nothing to score."""
    return isinstance(function, type) or all(
        parameter.name not in (*BY_KEYWORD, *BUILT_IN_KEYWORDS)
        and parameter.kind not in VARIADIC
        and (parameter.name in keywords or parameter.default is not parameter.empty)
        for parameter in parameters_of(function)
    )


class Signature:
    """Which arguments a reward function takes, and how to fill them."""

    reads_one_answer = False  # true for a reward model, which scores only the last turn

    def __init__(self, name: str, function: Callable[..., Any], entry: RewardEntry) -> None:
        self.name = name
        self.entry = entry
        parameters = parameters_of(function)
        named = [p for p in parameters if p.kind not in VARIADIC]
        self._accepted = {parameter.name for parameter in named if parameter.kind != parameter.POSITIONAL_ONLY}
        self._required = [p.name for p in named if p.default is p.empty and p.name not in entry.kwargs]
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self._first_parameter = named[0].name if named and named[0].kind != named[0].KEYWORD_ONLY else None
        self._by_position = False  # whether the completion is passed as the first argument, whatever its name
        self._declared = next((BY_KEYWORD[keyword] for keyword in BY_KEYWORD if keyword in self._accepted), None)
        self.convention = self._declared or TRL
        self.needs_rendering = self.convention is OPENRLHF

    def adapt_to(self, columns: Collection[str]) -> None:
        """Settles the convention for data with these columns, and refuses now what would fail at every call."""
        for column in self.entry.columns.values():
            if find_column(column, columns) is None:
                raise UsageError(f"The reward '{self.name}' renames the column '{column}'. Pick from {list(columns)}.")
        for keyword in (*self.entry.kwargs, *self.entry.columns):
            if not self._takes(keyword):
                hint = suggestion(keyword, self._accepted)
                raise UsageError(f"The reward '{self.name}' takes no keyword '{keyword}'.{hint} Correct its entry.")
        known = [*BUILT_IN_KEYWORDS, *columns, *self.entry.columns, "trainer_state"]
        # A required first parameter whose name resembles no keyword on offer is meant for the completion.
        is_required = self._required[:1] == [self._first_parameter]
        is_unknown = is_required and not get_close_matches(self._first_parameter or "", known, cutoff=0.8)
        self._by_position = self._declared is None and is_unknown and not self._accepted & set(BUILT_IN_KEYWORDS)
        self.convention = self._declared or (PLAIN if self._by_position else TRL)
        dummy = Case("", "", [], dict.fromkeys(columns))
        offered = list(self.call([dummy], False, TrainerState(), all_keywords=True).keywords)
        for keyword in self._required[1:] if self._by_position else self._required:
            if keyword not in (*offered, "log_metric", "log_extra") or keyword not in self._accepted:
                hint = "" if self._declared else " To get one completion at a time, call its argument 'completion'."
                hint += suggestion(keyword, offered)
                raise UsageError(
                    f"The reward '{self.name}' needs '{keyword}', but is called with the keywords {offered}."
                    f"{hint} Rename the argument, add that column, or set the entry's columns."
                )
        unmapped = {"ground_truth", "ground_truths"} & set(self._required) - self.entry.columns.keys()
        if unmapped and not any(find_column(name, columns) for name in ("reward_model", *ANSWER_COLUMNS)):
            raise UsageError(
                f"The reward '{self.name}' needs '{min(unmapped)}', and none of the columns {list(columns)} is known "
                f"to hold that. Name one in its entry, as in columns: {{{min(unmapped)}: answer}}."
            )

    def _takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._accepted

    def _values(self, case: Case, messages: bool) -> Keywords:
        values = self.convention.values(case, messages)
        unfilled = self._accepted - values.keys() - {self._first_parameter if self._by_position else None}
        if self.convention in (TRL, PLAIN):
            values |= {key: case.columns[name] for key in unfilled if (name := find_column(key, case.columns))}
        return values | case.renamed(self.entry.columns)

    def call(
        self, cases: Sequence[Case], messages: bool, state: TrainerState, all_keywords: bool = False
    ) -> RewardCall:
        """Builds the arguments. With `all_keywords`, they include the keywords that the function does not take."""
        convention = self.convention
        cases = [case.as_one_answer() if self.reads_one_answer else case for case in cases]
        rows = [self._values(case, messages) for case in cases]
        arguments = (rows[0].pop("completion"),) if self._by_position else ()
        keys = dict.fromkeys(key for row in rows for key in row if all_keywords or self._takes(key))
        # Copies, because a reward that appends to a conversation would otherwise change the data set.
        lists = {key: [deepcopy(row.get(key)) for row in rows] for key in keys}
        keywords = {key: values if convention.in_lists else values[0] for key, values in lists.items()}
        has_trl_keywords = convention in (TRL, PLAIN)
        if has_trl_keywords and (all_keywords or self._takes("trainer_state")):
            keywords["trainer_state"] = state
        loggers = tuple(name for name in ("log_metric", "log_extra") if has_trl_keywords and self._takes(name))
        return RewardCall(arguments, keywords | self.entry.kwargs, loggers)
