"""What a run's folder says of the rows that it started from. Nothing here writes."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from rlhf.chat.messages import as_messages
from rlhf.chat.renderer import RowRefused
from rlhf.data import misreadings
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts, ReadOptions
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Message, Prompt
from rlhf.errors import UsageError
from rlhf.session import first_release
from rlhf.storage.run_settings import checkpoint_states, read_settings

MISRENDERED = "messages did not reach the model as they stand (a quoted marker, a role, reasoning or a tool call)"


class StoredData:
    """`sources` are the run's data, and its held-out data or None. Without a checkpoint, nothing is known."""

    def __init__(
        self,
        output: str | Path | None,
        sources: tuple[Any, Any],
        column: str | None,
        options: ReadOptions,
        labels: Labels | None = None,
    ) -> None:
        self.output = output
        self.sources = sources
        self.how = column, options, labels
        self.state = next(checkpoint_states(Path(output)), {}) if output else {}  # of the newest checkpoint
        self.fingerprints: dict[str, str] = self.state.get("fingerprints", {})
        self.is_of_first_release = False
        if output and self.fingerprints:
            with suppress(UsageError):  # resuming says what is wrong with the folder
                self.is_of_first_release = "encoding" not in read_settings(Path(output))

    def seeded_split(self, rows: Prompts, name: str, seed: int, by_columns: bool) -> tuple[Prompts, Prompts] | None:
        """A run that the first release began keeps the split that it had. `name` is its held-out rows' fingerprint."""
        if not self.fingerprints:
            return None
        training, held_out = first_release.hold_out(rows, seed, by_columns)
        if self.is_of_first_release or self.fingerprints.get(name) == held_out.digest():
            return training, held_out
        return None

    def suspected(self) -> list[str]:
        """What the release that stored the run may have misread."""
        sources = [(source, place > 0) for place, source in enumerate(self.sources) if source is not None]
        found = (misreadings.suspected_in(source, *self.how, is_held_out) for source, is_held_out in sources)
        return list(dict.fromkeys(cause for causes in found for cause in causes)) if self.is_of_first_release else []

    @contextmanager
    def explaining_refusals(self) -> Iterator[None]:
        """Around the reading of rows that may have been accepted when the run began."""
        try:
            yield
        except UsageError as error:
            if causes := self.suspected():
                raise UsageError(f"{self._refusal(causes)} As for the rows, {error}") from None
            raise

    @contextmanager
    def explaining_misrenderings(self) -> Iterator[None]:
        """Around the rendering of such rows."""
        try:
            yield
        except RowRefused as error:
            if self.is_of_first_release:
                raise UsageError(f"{self._refusal([MISRENDERED])} As for the rows, {error}") from None
            raise

    def refuse_if_misread(self, data: list[Prompts], fingerprints: Callable[[], Mapping[str, str]]) -> None:
        """The rest of the run would be trained on other text than its first part."""
        if not self.is_of_first_release:
            return
        causes = [cause for rows in data for cause in misreadings.unseen_in(rows)]
        if any(self.fingerprints.get(name, digest) != digest for name, digest in fingerprints().items()):
            causes += self.suspected()
        if causes:
            raise UsageError(self._refusal(list(dict.fromkeys(causes))))

    def refuse_if_misrendered(self, encoder: PromptEncoder, data: list[Prompts], answer: str | None = None) -> None:
        """`answer` is the column of a demonstration's."""
        for row in chain(*data) if self.is_of_first_release else ():
            if _was_misrendered(row, as_messages(row.columns[answer], "assistant") if answer else [], encoder):
                raise UsageError(self._refusal([f"{MISRENDERED}, as in {row.origin}"]))

    def _refusal(self, causes: list[str]) -> str:
        return (
            f"'{self.output}' cannot be resumed, since the earlier rlhf that began it misread its data: "
            f"{'; '.join(causes)}. To go on, export its model with `rlhf export {shlex.quote(str(self.output))} "
            "--output FOLDER`, and start a new run from that model, with another output."
        )


def _was_misrendered(row: Prompt, answer: list[Message], encoder: PromptEncoder) -> bool:
    """The first release gave the template each message as it stood, and took an answer to follow the prompt."""
    messages = [*as_messages(row.content), *answer]
    if not encoder.chat:
        quoting = [] if len(as_messages(row.content)) == 1 else messages
        return any(encoder.markup.pattern.search(message["content"]) for message in quoting)
    conversation = encoder.conversation(row, answer)
    try:
        then = encoder.tokenizer.apply_chat_template(messages, tokenize=False, **conversation.options)
    except Exception:
        return True
    now = conversation.render(conversation.messages)
    if "".join(then.split()) != "".join(now.split()):
        return True
    prompt = conversation.render_prompt(conversation.messages[:-1]) if answer else now
    marks = encoder.renderer.syntax.reasoning
    opens_reasoning = marks is not None and prompt.rstrip().endswith(marks.start)
    has_more_than_text = bool(conversation.messages[-1].keys() & {"reasoning_content", "tool_calls"})
    return not now.startswith(prompt) and (opens_reasoning or has_more_than_text)
