"""Checks a resumed run's data against what its checkpoint was trained on. Nothing here writes.

The first release split, read and rendered some data differently. Its runs keep their split, and are refused if the
text that they would now train on differs.
"""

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
from rlhf.data.mixture import Mixture
from rlhf.data.prompts import Prompts, ReadOptions
from rlhf.env.encoding import PromptEncoder
from rlhf.episode import Message, Prompt
from rlhf.errors import UsageError
from rlhf.session import first_release
from rlhf.storage.run_settings import checkpoint_states, read_settings, state_header

MISRENDERED = "messages did not reach the model as they stand (a quoted marker, a role, reasoning or a tool call)"


class StoredData:
    """`sources` are the training data and the held-out data, which may be None. Without a checkpoint, all passes."""

    def __init__(
        self,
        output: str | Path | None,
        sources: tuple[Any, Any],
        column: str | None,
        options: ReadOptions,
        labels: Labels | None = None,
        branch_from: str | None = None,
    ) -> None:
        self.output = output
        self.sources = sources
        self.reading = column, options, labels
        self.state = next(checkpoint_states(Path(output)), {}) if output else {}  # of the newest checkpoint
        self.is_of_first_release = False
        # A new branch keeps its parent's split of unchanged data, and its way of digesting rewards.
        self.continued = self.state or (branch_from and state_header(Path(branch_from))) or {}
        if output and self.state:
            with suppress(UsageError):  # resuming says what is wrong with the folder
                self.is_of_first_release = "encoding" not in read_settings(Path(output))

    def seeded_split(self, rows: Prompts, name: str, seed: int, by_columns: bool) -> tuple[Prompts, Prompts] | None:
        """Returns the first release's split, if the run began with it. `name` names the held-out rows' fingerprint."""
        if not self.continued or isinstance(rows, Mixture):
            return None
        training, held_out = first_release.hold_out(rows, seed, by_columns)
        if self.is_of_first_release or self.continued["fingerprints"].get(name) == held_out.digest():
            return training, held_out
        return None

    def suspected(self) -> list[str]:
        """Lists the ways in which the first release may have misread this data, if it began the run."""
        causes: list[str] = []
        for source, is_held_out in zip(self.sources, (False, True), strict=True):
            if self.is_of_first_release and source is not None:
                causes += misreadings.suspected_in(source, *self.reading, is_held_out)
        return list(dict.fromkeys(causes))

    @contextmanager
    def explaining_refusals(self) -> Iterator[None]:
        """Wrap the reading of rows in this. It explains a refusal of rows that the first release accepted."""
        try:
            yield
        except UsageError as error:
            if causes := self.suspected():
                raise UsageError(f"{self._refusal(causes)} As for the rows, {error}") from None
            raise

    @contextmanager
    def explaining_misrenderings(self) -> Iterator[None]:
        """Wrap the rendering of rows in this, for the same purpose."""
        try:
            yield
        except RowRefused as error:
            if self.is_of_first_release:
                raise UsageError(f"{self._refusal([MISRENDERED])} As for the rows, {error}") from None
            raise

    def refuse_if_misread(self, data: list[Prompts], fingerprints: Callable[[], Mapping[str, str]]) -> None:
        """Raises if the rest of the run would train on other text than its first part did."""
        if not self.is_of_first_release:
            return
        causes = [cause for rows in data for cause in misreadings.unseen_in(rows)]
        if any(self.state["fingerprints"].get(name, digest) != digest for name, digest in fingerprints().items()):
            causes += self.suspected()
        if causes:
            raise UsageError(self._refusal(list(dict.fromkeys(causes))))

    def refuse_if_misrendered(self, encoder: PromptEncoder, data: list[Prompts], answer: str | None = None) -> None:
        """Raises if a row is now rendered differently. `answer` is the column of a demonstration's answer."""
        if not self.is_of_first_release:
            return
        for row in chain(*data):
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
        old_text = encoder.tokenizer.apply_chat_template(messages, tokenize=False, **conversation.options)
    except Exception:
        return True
    new_text = conversation.render(conversation.messages)
    if "".join(old_text.split()) != "".join(new_text.split()):
        return True
    prompt = conversation.render_prompt(conversation.messages[:-1]) if answer else new_text
    marks = encoder.renderer.syntax.reasoning
    opens_reasoning = marks is not None and prompt.rstrip().endswith(marks.start)
    has_more_than_text = bool(conversation.messages[-1].keys() & {"reasoning_content", "tool_calls"})
    return not new_text.startswith(prompt) and (opens_reasoning or has_more_than_text)
