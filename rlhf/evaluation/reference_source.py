"""Turns `reference_model` or `teacher` into a reference, which takes the place of the policy at step 0."""

from abc import ABC, abstractmethod
from typing import Any

from rlhf.config.tree import Config
from rlhf.errors import UsageError
from rlhf.inference.vllm.api import Server, key_from
from rlhf.inference.vllm.teacher import ServedTeacher
from rlhf.models.loading import ModelSource
from rlhf.models.other_model import OtherModel, another_vocabulary, source_beside
from rlhf.models.policy import Policy
from rlhf.runtime.processes import Runtime

# With a system message of its own, a template's default one makes no difference.
CONVERSATION = [{"role": role, "content": "Hello"} for role in ("system", "user", "assistant", "user")]


class ReferenceSource(ABC):
    setting = "teacher"
    context_length: int | None

    def __init__(self, config: Config, policy: ModelSource) -> None:
        self._config = config
        self._policy = policy

    @abstractmethod
    def load(self, runtime: Runtime) -> OtherModel | ServedTeacher: ...

    def template_for_policy(self) -> str | None:
        """The chat template that the policy is to take over, if any."""
        return None

    def stop_ids(self) -> list[int]:
        """Those that the policy learns to write, and so must stop at."""
        return []

    def refuse_longer_episodes(self, longest: int) -> None:
        if self.context_length is not None and longest > self.context_length:
            fix = "max_episode_tokens" if self._config.has_turns else "max_prompt_tokens or max_new_tokens"
            raise UsageError(
                f"An episode may be longer than the {self.context_length} tokens that the {self.setting} can read. "
                f"Set a lower {fix}."
            )

    @property
    def _is_format_open(self) -> bool:
        return self._config.chat_template is None and self._config.prompt_format != "text"


def reference_source(config: Config, policy: ModelSource) -> ReferenceSource | None:
    if config.teacher is not None:
        return (ServedTeacherSource if config.teacher_is_served else LocalTeacherSource)(config, policy)
    return None if config.reference_model is None else LocalSource(config, policy)


class LocalSource(ReferenceSource):
    setting = "reference_model"

    def __init__(self, config: Config, policy: ModelSource) -> None:
        super().__init__(config, policy)
        self.source = source_beside(policy, getattr(config, self.setting), self.setting)
        self.context_length = self.source.context_length

    def load(self, runtime: Runtime) -> OtherModel:
        model = Policy(self.source, self._config.micro_batch_tokens, runtime)
        return OtherModel(model, self._policy.vocabulary_size, self.setting == "teacher")


class LocalTeacherSource(LocalSource):
    """The student is to write as the teacher does, so they must share a chat format."""

    setting = "teacher"

    def template_for_policy(self) -> str | None:
        own = self.source.tokenizer
        students = self._policy.tokenizer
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
        return [id for id in self.source.stop_ids() if id < self._policy.vocabulary_size]


def _rendered(tokenizer: Any) -> str:
    """A template may raise anything on this conversation, and is then compared by its own text."""
    try:
        return tokenizer.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True)
    except Exception:
        return str(tokenizer.chat_template)


class ServedTeacherSource(ReferenceSource):
    def __init__(self, config: Config, policy: ModelSource) -> None:
        super().__init__(config, policy)
        timeout = config.vllm.timeout
        self._teacher = ServedTeacher(Server(config.teacher, key_from(config.vllm.api_key_env), timeout), timeout)
        if not self._teacher.has_vocabulary_of(policy.tokenizer):
            raise another_vocabulary(self.setting)
        self.context_length = self._teacher.context_length

    def load(self, runtime: Runtime) -> ServedTeacher:
        return self._teacher

    def template_for_policy(self) -> None:
        if self._is_format_open and self._teacher.has_chat_template and not self._policy.tokenizer.chat_template:
            raise UsageError(
                "The teacher is a chat model, and the model has no chat template. A server does not hand out its own, "
                "so set chat_template to the teacher's name. To distil on plain text, set prompt_format to 'text'."
            )
