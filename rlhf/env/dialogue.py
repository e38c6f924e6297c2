"""Episodes of several turns: the user's environment and tools answer the policy."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from rlhf.chat.messages import as_messages, call_message, result_message
from rlhf.chat.template import CALL, CALL_RESULT, QUESTION, RESULT
from rlhf.config.env import NO_PROMPT, TurnSettings
from rlhf.data.prompts import checked_content
from rlhf.env.connected import ConnectedEnv
from rlhf.env.instances import EpisodeThread, Instance, Step, load_factory
from rlhf.env.replies import ReplyEncoder
from rlhf.env.tool_call_parser import ToolCall, ToolCallParser
from rlhf.env.tools import BadCall, Toolbox, as_text, names_an_address
from rlhf.episode import ENVIRONMENT, Ending, Episode, Failure, Message, Observation, Prompt, ToolError
from rlhf.errors import UsageError
from rlhf.rewards.timeouts import Raised, guarded
from rlhf.utils.daemon_executor import thread_map
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

Item = TypeVar("Item")


class EpisodeResources(NamedTuple):
    """What one episode has for itself."""

    thread: EpisodeThread
    instance: Instance | None


def _is_excused(failure: Raised, call: ToolCall) -> bool:
    """An outage is, unless the policy chose the address. A dead one would then be a free way out of a bad score."""
    return failure.is_plain_connection_error or (failure.blameless and not names_an_address(call.arguments))


class DialogueEnv(ConnectedEnv):
    """Only the user's `reset`, `step`, `close` and tools run concurrently. Connectors and tokenizers never do."""

    def __init__(self, *arguments: Any, turns: TurnSettings, **settings: Any) -> None:
        self._turns, self._toolbox = turns, Toolbox(turns.tools)
        self._factory = load_factory(turns.environment) if turns.environment else None
        if turns.tools:
            settings["chat_template_kwargs"] = settings["chat_template_kwargs"] | {"tools": self._toolbox.schemas}
        super().__init__(*arguments, **settings)
        self._longest = min(turns.max_episode_tokens or 2**62, self._context_length or 2**62)
        self._replies = ReplyEncoder(self.encoder, self.stop_ids)
        self._syntax = self._call_syntax() if turns.tools else None
        self._warned_of: set[str] = set()

    @property
    def max_turns(self) -> int:
        return self._turns.max_turns

    @property
    def has_environment(self) -> bool:
        return self._factory is not None

    def _call_syntax(self) -> ToolCallParser:
        if not self.chat:
            raise UsageError("tools are offered through a chat template, and none is in use. Give a chat model.")
        renderer = self.encoder.renderer
        probe = renderer.template.probe
        is_offered = probe([QUESTION], True) not in ("", probe([QUESTION], True, tools=None))
        if not is_offered or RESULT not in probe([QUESTION, CALL, CALL_RESULT], True):
            raise UsageError(
                "The chat template cannot offer tools and show their results. Set chat_template to one that can, or "
                "let an environment read the calls in a form of your own."
            )
        if end := renderer.syntax.end_of_call.stop:
            self.stop_ids.add(self.encoder.marker_id(end))
        return ToolCallParser(renderer)

    @contextmanager
    def running(
        self, episodes: Sequence[Episode], seed: int, budget: int | None
    ) -> Iterator[Callable[[Sequence[Episode]], None]]:
        seats: dict[int, EpisodeResources] = {}
        for episode in episodes:
            thread = EpisodeThread(self._turns.step_timeout, self._turns.step_concurrency > 1)
            seats[episode.id.number] = EpisodeResources(
                thread, Instance(self._factory, thread) if self._factory else None
            )

        def answer(live: Sequence[Episode]) -> None:
            calls = [self._calls_in_turn(episode) for episode in live]
            work = [partial(self._reaction, e, own, seats[e.id.number]) for e, own in zip(live, calls, strict=True)]
            for episode, step in zip(live, self._at_once(work), strict=True):
                self._take(episode, step, budget)
            self._leave([seats.pop(episode.id.number) for episode in live if episode.ending])

        try:
            self._begin(episodes, list(seats.values()), seed)
            yield answer
        finally:
            self._leave(list(seats.values()))

    def _at_once(self, work: Sequence[Callable[[], Item]]) -> list[Item]:
        return thread_map(lambda call: call(), work, self._turns.step_concurrency)

    def _leave(self, seats: Sequence[EpisodeResources]) -> None:
        try:
            failures = list(filter(None, self._at_once([seat.instance.close for seat in seats if seat.instance])))
        finally:
            for seat in seats:
                seat.thread.close()
        if failures:
            self._warn_once("close", f"{failures[0].cause}. The episode still counts.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning(message)

    def _begin(self, episodes: Sequence[Episode], seats: Sequence[EpisodeResources], seed: int) -> None:
        def first_observation(episode: Episode, instance: Instance | None) -> Observation | Failure | None:
            # A group shares its task. A held-out row has the same one in every evaluation.
            stream, iteration, _ = episode.id
            task = episode.group if stream == Stream.TRAINING else episode.prompt_index
            own_seed = int(generator(seed, Stream.ENVIRONMENTS, stream, iteration, task).integers(2**31))
            return instance.reset(own_seed, episode.columns | {"prompt": episode.prompt}) if instance else None

        work = [partial(first_observation, e, seat.instance) for e, seat in zip(episodes, seats, strict=True)]
        for episode, first in zip(episodes, self._at_once(work), strict=True):
            if isinstance(first, Failure):
                episode.dialogue.failure, episode.ending = first, "failure"
                continue
            if first is not None:
                episode.observations[0] = checked_content(first, f"{episode.origin}, after the environment's reset")
            elif re.fullmatch(NO_PROMPT.format(r"\d+"), str(episode.prompt)):
                raise UsageError("The environment's reset gave no observation, and there are no prompts. Give either.")
            episode.dialogue.opening = episode.prompt
            self.open(episode, is_planned=first is None)

    def _calls_in_turn(self, episode: Episode) -> list[ToolCall]:
        self._take_action(episode)
        said, calls = "", list[ToolCall]()
        if self._syntax:
            turn = episode.actions[sum(episode.turn_lengths[:-1]) :]
            said, calls = self._syntax.parse(self.tokenizer.decode(turn, clean_up_tokenization_spaces=False))
        message: Message = {"role": "assistant", "content": episode.completion}
        if calls and not any(call.fault for call in calls):
            message = call_message([(call.name, call.arguments) for call in calls], said)
        episode.dialogue.messages.append(message)
        return calls

    def _reaction(self, episode: Episode, calls: Sequence[ToolCall], seat: EpisodeResources) -> Step | Failure | None:
        """On a thread of its own. None is for a turn that the evaluation's budget has cut."""
        if episode.ending is None:
            return None
        if not calls:
            return seat.instance.step(episode.completion) if seat.instance else Step(None, None, True, False, {})
        episode.dialogue.tool_calls += len(calls)
        if len(episode.turn_lengths) == self.max_turns:  # nobody would read the results
            return Step(None, None, False, True, {})
        results = []
        for number, call in enumerate(calls):
            if isinstance(text := self._result(episode, call, seat.thread), Failure):
                return text
            results.append(result_message(number, call.name[:64], text))
        return Step(results, None, False, False, {})

    def _result(self, episode: Episode, call: ToolCall, thread: EpisodeThread) -> str | Failure:
        """What the policy could have done better, it is told. What it could not ends the episode."""
        try:
            result = thread.run(self._toolbox.bound(call))
        except BadCall as fault:
            episode.dialogue.tool_errors.append(ToolError(str(fault), is_crash=False))
        else:
            # Making text of a result runs the user's code too, if it is a generator or has a __str__.
            result = result if isinstance(result, Failure) else guarded(partial(as_text, result))
            if isinstance(result, str):
                return result
            if not isinstance(result, Raised) or _is_excused(result, call):
                return Failure(f"the tool {call.name} {result.cause}", result.blameless)
            episode.dialogue.tool_errors.append(
                ToolError(f"{call.name} raised {as_text(result.error)}.", is_crash=True)
            )
        return f"Error: {episode.dialogue.tool_errors[-1].text}"

    def _take(self, episode: Episode, step: Step | Failure | None, budget: int | None) -> None:
        """Write the answer into the episode, and either end it or make it ready for the next turn."""
        if not isinstance(step, Step):
            episode.dialogue.failure, episode.ending = step, "failure" if step else "budget"
            return self._observe_the_end(episode)
        actions, as_it_ended = sum(episode.turn_lengths), episode.ending
        cut_off: Ending = "length" if as_it_ended == "length" else "truncated"
        if step.reward is not None:
            episode.dialogue.step_rewards[actions - 1] = step.reward
            episode.dialogue.parts[ENVIRONMENT] = episode.dialogue.parts.get(ENVIRONMENT, 0) + step.reward
        episode.dialogue.parts |= {f"{ENVIRONMENT}/{key}": value for key, value in step.metrics.items()}
        said = [] if step.reply is None else as_messages(step.reply)
        if step.terminated or step.truncated or len(episode.turn_lengths) == self.max_turns or step.reply is None:
            episode.ending = as_it_ended if step.terminated else cut_off
        elif budget is not None and actions >= budget:
            episode.ending = "budget"
        else:
            episode.ending = None
            episode.observations.append(step.reply)
            self._observe(episode)
            if self._go_on(episode):
                episode.dialogue.messages += said
                return None
            episode.ending = "failure" if episode.dialogue.failure else cut_off
        episode.dialogue.is_unfinished = episode.truncated and not step.terminated
        episode.dialogue.last_reply = [message for message in said if message["content"]]
        return self._observe_the_end(episode)

    def _go_on(self, episode: Episode) -> bool:
        """Append the newest observation, if a whole turn still fits after it."""
        reply = Prompt(episode.observations[-1], episode.columns, f"{episode.origin}, in a reply to the policy")
        room = self._longest - len(episode.tokens) - self.max_new_tokens
        if self._replies.is_far_over(reply.content, room):
            return self._lacks_room(episode)
        ids = self._replies.encode(reply, episode.tokens[-episode.turn_lengths[-1] :])
        if ids and max(ids) >= self._vocabulary_size:
            token = self.tokenizer.decode([max(ids)])
            episode.dialogue.failure = Failure(
                f"an observation has the token {token!r}, for which the model has no embedding"
            )
        if episode.dialogue.failure:
            return False
        if len(ids) > room:
            return self._lacks_room(episode)
        episode.tokens += ids
        episode.is_action += [False] * len(ids)
        return True

    def _lacks_room(self, episode: Episode) -> Literal[False]:
        if len(episode.turn_lengths) == 1:
            self._warn_once(
                "room",
                "An episode was cut off after its first turn: the reply and a second turn might not fit in "
                f"{self._longest} tokens. Raise max_episode_tokens, lower max_new_tokens, or cut replies with "
                "rlhf.Truncate.",
            )
        return False

    def _observe_the_end(self, episode: Episode) -> None:
        episode.observations.append(
            [*as_messages(episode.dialogue.opening), *episode.dialogue.messages, *episode.dialogue.last_reply]
        )
        self._observe(episode)
