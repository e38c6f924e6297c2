"""Turns the setting `teacher` into a reference. Whether it suits the student is settled before any weights load."""

from abc import ABC, abstractmethod
from typing import Any

from rlhf.config.model import ModelSettings
from rlhf.config.tree import Config
from rlhf.errors import UsageError
from rlhf.inference.vllm.api import Server, key_from
from rlhf.inference.vllm.teacher import ServedTeacher
from rlhf.models.loading import ModelSource
from rlhf.models.policy import Policy
from rlhf.models.teacher import LocalTeacher
from rlhf.runtime.processes import Runtime

# With a system message of its own, a template's default one makes no difference.
CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


class TeacherSource(ABC):
    """The teacher reads the student's own token ids. So they must share a vocabulary, and a chat format."""

    context_length: int | None

    def __init__(self, config: Config, student: ModelSource) -> None:
        self._config = config
        self._student = student

    @abstractmethod
    def load(self, runtime: Runtime) -> LocalTeacher | ServedTeacher: ...

    @abstractmethod
    def template_for_student(self) -> str | None:
        """The chat template that the student is to take over, if any."""

    def stop_ids(self) -> list[int]:
        """The student learns to write these, and so must stop at them."""
        return []

    def refuse_longer_episodes(self, longest: int) -> None:
        if self.context_length is not None and longest > self.context_length:
            fix = "max_episode_tokens" if self._config.has_turns else "max_prompt_tokens or max_new_tokens"
            raise UsageError(
                f"An episode may be longer than the {self.context_length} tokens that the teacher can read. "
                f"Set a lower {fix}."
            )

    @property
    def _is_format_open(self) -> bool:
        return self._config.chat_template is None and self._config.prompt_format != "text"


def teacher_source(config: Config, student: ModelSource) -> TeacherSource | None:
    if config.teacher is None:
        return None
    return (ServedSource if config.teacher_is_served else LocalSource)(config, student)


def _another_vocabulary() -> UsageError:
    return UsageError(
        "The teacher has another vocabulary than the model, so its log-probs would be those of other tokens. Give a "
        "teacher with the same tokenizer, or train on its answers with `rlhf sft`."
    )


class LocalSource(TeacherSource):
    def __init__(self, config: Config, student: ModelSource) -> None:
        super().__init__(config, student)
        teacher = config.teacher
        is_loaded = not isinstance(teacher, str)
        if is_loaded and teacher is config.model:
            raise UsageError("The teacher is the very model that is trained. Give a copy of it, or its name.")
        # A model that was built in memory has no tokenizer to compare, and so must at least be of the same size.
        is_nameless = is_loaded and not getattr(teacher, "name_or_path", "")
        tokenizer = student.tokenizer if is_nameless else None
        settings = ModelSettings(model=teacher, tokenizer=tokenizer, trust_remote_code=config.trust_remote_code)
        try:
            self.source = ModelSource(settings, trains=False)
        except UsageError as error:
            raise UsageError(f"The teacher cannot be used. {error}") from None
        if self.source.tokenizer.get_vocab() != student.tokenizer.get_vocab():
            raise _another_vocabulary()
        if is_nameless and self.source.vocabulary_size != student.vocabulary_size:
            raise _another_vocabulary()
        self.context_length = self.source.context_length

    def load(self, runtime: Runtime) -> LocalTeacher:
        teacher = Policy(self.source, self._config.micro_batch_tokens, runtime)
        return LocalTeacher(teacher.network, teacher.fingerprint, self._student.vocabulary_size)

    def template_for_student(self) -> str | None:
        own = self.source.tokenizer
        students = self._student.tokenizer
        if not (self._is_format_open and own.chat_template):
            return None
        if not students.chat_template:
            return own.get_chat_template()
        if _rendered(own) != _rendered(students):
            raise UsageError(
                "The teacher has another chat template than the model, and would score text in a format that it does "
                "not know. Set chat_template to the one that both are to read, such as the teacher's name."
            )
        return None

    def stop_ids(self) -> list[int]:
        return [id for id in self.source.stop_ids() if id < self._student.vocabulary_size]


def _rendered(tokenizer: Any) -> str:
    """A template may raise anything on this conversation, and is then compared by its own text."""
    try:
        return tokenizer.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True)
    except Exception:
        return str(tokenizer.chat_template)


class ServedSource(TeacherSource):
    def __init__(self, config: Config, student: ModelSource) -> None:
        super().__init__(config, student)
        settings = config.vllm
        self._teacher = ServedTeacher(
            Server(config.teacher, key_from(settings.api_key_env), settings.timeout), settings.timeout
        )
        if not self._teacher.has_vocabulary_of(student.tokenizer):
            raise _another_vocabulary()
        self.context_length = self._teacher.context_length

    def load(self, runtime: Runtime) -> ServedTeacher:
        return self._teacher

    def template_for_student(self) -> None:
        if self._is_format_open and self._teacher.has_chat_template and not self._student.tokenizer.chat_template:
            raise UsageError(
                "The teacher is a chat model, and the model has no chat template. A server does not hand out its own, "
                "so set chat_template to the teacher's name. To distil on plain text, set prompt_format to 'text'."
            )
