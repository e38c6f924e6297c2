"""`DialogueEnv` runs episodes of several turns, in which the user's environment and tools answer the policy."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rlhf.chat.messages import as_messages, call_message, result_message
from rlhf.chat.template import CALL, CALL_RESULT, QUESTION, RESULT
from rlhf.config.env import NO_PROMPT, TurnSettings
from rlhf.data.prompts import checked_content
from rlhf.env.connected import Calls, ConnectedEnv, Responder
from rlhf.env.instances import EpisodeThread, Instance, Step, load_factory
from rlhf.env.replies import ReplyEncoder
from rlhf.env.text import UNLIMITED
from rlhf.env.tool_call_parser import ToolCall, ToolCallParser
from rlhf.env.tools import BadCall, Toolbox, as_text, names_an_address
from rlhf.episode import ENVIRONMENT, Ending, Episode, Failure, Message, Observation, Prompt, ToolError
from rlhf.errors import UsageError
from rlhf.metrics.summary import prefixed
from rlhf.rewards.timeouts import Raised, guarded
from rlhf.utils.daemon_executor import thread_map
from rlhf.utils.isolation import isolated
from rlhf.utils.seeding import Stream, generator

log = logging.getLogger(__name__)


def _is_outage(failure: Raised, call: ToolCall) -> bool:
    """An outage is not the policy's fault, unless it chose the address. A dead one would be a way out of bad scores."""
    return failure.is_plain_connection_error or (failure.blameless and not names_an_address(call.arguments))


class DialogueEnv(ConnectedEnv):
    """Only the user's `reset`, `step`, `close` and tools run concurrently. Connectors and tokenizers never do."""

    makes_calls = True

    def __init__(self, *arguments: Any, turns: TurnSettings, **settings: Any) -> None:
        self._turns = turns
        self._toolbox = Toolbox(turns.tools)
        self._factory = load_factory(turns.environment) if turns.environment else None
        self.max_turns = turns.max_turns
        self.has_environment = self._factory is not None
        if turns.tools:
            settings["chat_template_kwargs"] = settings["chat_template_kwargs"] | {"tools": self._toolbox.schemas}
        super().__init__(*arguments, **settings)
        self.concurrency = turns.step_concurrency
        self.needs_lockstep |= turns.lockstep_turns
        self._max_tokens = min(turns.max_episode_tokens or UNLIMITED, self._context_length)
        self._replies = ReplyEncoder(self.encoder, self.stop_ids)
        self._parser = self._make_parser() if turns.tools else None
        self._warned_topics: set[str] = set()

    def _make_parser(self) -> ToolCallParser:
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
    def running(self, episodes: Sequence[Episode], seed: int, budget: int | None) -> Iterator[Responder]:
        instances = {
            episode.id: Instance(self._factory, EpisodeThread(self._turns.step_timeout, self.concurrency > 1))
            for episode in episodes
        }

        def begin(episode: Episode) -> Calls:
            # A group shares its task. A held-out row has the same one in every evaluation.
            stream, iteration, _ = episode.id
            task = episode.group if stream == Stream.TRAINING else episode.prompt_index
            task_seed = int(generator(seed, Stream.ENVIRONMENTS, stream, iteration, task).integers(2**31))
            first = None
            if self._factory:
                first = yield partial(
                    instances[episode.id].reset, task_seed, episode.columns | {"prompt": episode.prompt}
                )
            self._begin(episode, first)
            yield from close_if_ended(episode)

        def respond(episode: Episode) -> Calls:
            calls = self._finish_turn(episode)
            step = yield partial(self._run_turn, episode, calls, instances[episode.id])
            self._apply_step(episode, step, budget)
            yield from close_if_ended(episode)

        def close_if_ended(episode: Episode) -> Calls:
            if episode.ending:
                self._warn_if_unclosed((yield instances[episode.id].close))
                del instances[episode.id]

        try:
            yield Responder(begin, respond)
        finally:
            with isolated():
                for failure in thread_map(Instance.close, instances.values(), self.concurrency):
                    self._warn_if_unclosed(failure)

    def _warn_if_unclosed(self, failure: Failure | None) -> None:
        if failure:
            self._warn_once("close", f"{failure.cause}. The episode still counts.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            log.warning(message)

    def _begin(self, episode: Episode, first: Observation | Failure | None) -> None:
        """`first` is what the environment's `reset` gave. With None, the episode opens with the row's prompt."""
        if isinstance(first, Failure):
            episode.dialogue.failure = first
            episode.ending = "failure"
            return
        if first is not None:
            episode.observations[0] = checked_content(first, f"{episode.origin}, after the environment's reset")
        elif re.fullmatch(NO_PROMPT.format(r"\d+"), str(episode.prompt)):
            raise UsageError("The environment's reset gave no observation, and there are no prompts. Give either.")
        episode.dialogue.opening = episode.prompt
        self.open(episode, is_planned=first is None)

    def _finish_turn(self, episode: Episode) -> list[ToolCall]:
        """Add the policy's turn to the messages, and return the tool calls in it."""
        self._take_action(episode)
        message: Message = {"role": "assistant", "content": episode.completion}
        calls: list[ToolCall] = []
        if self._parser:
            turn = episode.actions[sum(episode.turn_lengths[:-1]) :]
            content, calls = self._parser.parse(self.tokenizer.decode(turn, clean_up_tokenization_spaces=False))
            if calls and not any(call.error for call in calls):
                message = call_message([(call.name, call.arguments) for call in calls], content)
        episode.dialogue.messages.append(message)
        return calls

    def _run_turn(self, episode: Episode, calls: Sequence[ToolCall], instance: Instance) -> Step | Failure | None:
        """Run the turn's tool calls, or else step the environment. None means that the evaluation's budget cut it."""
        if episode.ending is None:
            return None
        if not calls:
            return instance.step(episode.completion)
        episode.dialogue.tool_calls += len(calls)
        if len(episode.turn_lengths) == self.max_turns:  # nobody would read the results
            return Step(truncated=True)
        messages = []
        for number, call in enumerate(calls):
            result = self._call_tool(call, instance.thread)
            if isinstance(result, Failure):
                return result
            if isinstance(result, ToolError):
                episode.dialogue.tool_errors.append(result)
                result = f"Error: {result.text}"
            messages.append(result_message(number, call.name[:64], result))
        return Step(messages)

    def _call_tool(self, call: ToolCall, thread: EpisodeThread) -> str | ToolError | Failure:
        """The policy reads a `ToolError`, since it could have done better. A `Failure` ends the episode."""
        try:
            result = thread.run(self._toolbox.bound(call))
        except BadCall as error:
            return ToolError(str(error), is_crash=False)
        if not isinstance(result, Failure):
            # Making text of a result runs the user's code too, if it is a generator or has a __str__.
            result = guarded(partial(as_text, result))
        if isinstance(result, str):
            return result
        if isinstance(result, Raised) and not _is_outage(result, call):
            return ToolError(f"{call.name} raised {as_text(result.error)}.", is_crash=True)
        return Failure(f"the tool {call.name} {result.cause}", result.blameless)

    def _apply_step(self, episode: Episode, step: Step | Failure | None, budget: int | None) -> None:
        """Write the step into the episode, and either end it or make it ready for the next turn."""
        dialogue = episode.dialogue
        if isinstance(step, Step):
            actions = sum(episode.turn_lengths)
            if step.reward is not None:
                dialogue.step_rewards[actions - 1] = step.reward
                dialogue.parts[ENVIRONMENT] = dialogue.parts.get(ENVIRONMENT, 0) + step.reward
            dialogue.parts |= prefixed(ENVIRONMENT, step.metrics)
            replies = [] if step.reply is None else as_messages(step.reply)
            cut_off: Ending = "length" if episode.ending == "length" else "truncated"
            if step.terminated:
                pass  # the episode ends as its last turn did
            elif step.truncated or len(episode.turn_lengths) == self.max_turns or step.reply is None:
                episode.ending = cut_off
            elif budget is not None and actions >= budget:
                episode.ending = "budget"
            else:
                episode.ending = None
                self._observe(episode, step.reply)
                if self._append_reply(episode):
                    dialogue.messages += replies
                    return
                episode.ending = "failure" if dialogue.failure else cut_off
            dialogue.is_unfinished = episode.truncated and not step.terminated
            dialogue.last_reply = [message for message in replies if message["content"]]
        else:
            dialogue.failure = step
            episode.ending = "failure" if step else "budget"
        self._observe(episode, [*as_messages(dialogue.opening), *dialogue.messages, *dialogue.last_reply])

    def _append_reply(self, episode: Episode) -> bool:
        """Append the newest observation's tokens, if a whole turn still fits after them. Returns whether it did."""
        reply = Prompt(episode.observations[-1], episode.columns, f"{episode.origin}, in a reply to the policy")
        room = self._max_tokens - len(episode.tokens) - self.max_new_tokens
        if not self._replies.is_far_over(reply.content, room):
            ids = self._replies.encode(reply, episode.tokens[-episode.turn_lengths[-1] :])
            if ids and max(ids) >= self._vocabulary_size:
                token = self.tokenizer.decode([max(ids)])
                episode.dialogue.failure = Failure(
                    f"an observation has the token {token!r}, for which the model has no embedding"
                )
                return False
            if len(ids) <= room:
                episode.tokens += ids
                episode.is_action += [False] * len(ids)
                return True
        if len(episode.turn_lengths) == 1:
            self._warn_once(
                "room",
                "An episode was cut off after its first turn: the reply and a second turn might not fit in "
                f"{self._max_tokens} tokens. Raise max_episode_tokens, lower max_new_tokens, or cut replies with "
                "rlhf.Truncate.",
            )
        return False
