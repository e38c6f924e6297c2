"""The settings that choose the inference engine, and how far it may sample ahead of the learner."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rlhf.config.base import MayChange, PathAsText, Settings, as_entry, as_list
from rlhf.config.hooks import HookEntry

LOCAL = "local"
VLLM = "vllm"
ADDRESS = re.compile(r"https?://.*|[\w.-]+:\d+(/.*)?", re.IGNORECASE | re.DOTALL)  # a spec never ends in a number
# config.yaml stores the flags, so none may hold a key. The others are the run's to choose.
RESERVED_FLAGS = ("--api-key", "--hf-token", "--host", "--port", "--uds")


def _engine(value: Any) -> Any:
    """`local`, `vllm`, a list of servers' URLs, or the entry of a user's engine."""
    if isinstance(value, str) and value.lower() in (LOCAL, VLLM):
        return value.lower()
    if isinstance(value, str) and ADDRESS.fullmatch(value.strip()):
        value = value.replace(",", " ").split()
    if not isinstance(value, list | tuple):
        return HookEntry.model_validate(as_entry(value))
    if not value:
        raise ValueError("engine is an empty list. Give the URL of each vLLM server")
    return list(dict.fromkeys(server_url(url, "engine") for url in value))


def server_url(value: Any, setting: str) -> str:
    parts = urlsplit(str(value).strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
        raise ValueError(f"{setting} has {value!r:.80}, which is no server's URL. Write it as http://HOST:PORT")
    # OpenAI's clients are given the address with /v1, so that is how people have it at hand.
    return parts.geturl().rstrip("/").removesuffix("/v1")


def _free_flags(flags: list[str]) -> list[str]:
    for flag in flags:
        name = re.split("[= ]", flag)[0].replace("_", "-")
        if len(name) > 2 and any(reserved.startswith(name) for reserved in RESERVED_FLAGS):  # it takes abbreviations
            raise ValueError(f"vllm.flags cannot have {name}. The run chooses the address, and keys go in variables")
        if flag.startswith("--") and " " in flag.partition("=")[0]:
            raise ValueError(f'vllm.flags has {flag!r:.80}. Give each word apart, as in ["--max-num-seqs", "64"]')
    return flags


Words = Annotated[list[str], BeforeValidator(as_list)]


class VllmSettings(Settings):
    devices: MayChange[Words] = Field(default_factory=list)
    """The GPUs of `engine: vllm`, such as `["cuda:2", "cuda:3"]`. By default, all that the run leaves free."""
    tensor_parallel_size: MayChange[PositiveInt | None] = None
    """How many of those make one server. By default, the most that divide both their number and the model's heads."""
    flags: MayChange[Annotated[Words, AfterValidator(_free_flags)]] = Field(default_factory=list)
    """More arguments for `vllm serve`, such as `["--max-num-seqs", "512"]`. They override the run's own."""
    executable: MayChange[Annotated[str, PathAsText]] = "vllm"
    """The program that `engine: vllm` starts. It may belong to another virtual environment."""
    api_key_env: MayChange[str] = "VLLM_API_KEY"
    """The environment variable that holds the key of the servers whose URLs are given, if they have one."""
    timeout: MayChange[PositiveFloat] = 600
    """Seconds without a token from any server, after which the run stops. One is left out after a tenth of that."""
    transfer: MayChange[Literal["auto", "files", "nccl"]] = "auto"
    """How whole weights travel. `auto` is NCCL if the learner and the servers can use it. An adapter is a file."""
    weights_folder: MayChange[Annotated[str | None, PathAsText]] = None
    """Where the weights' files are put, which the servers must see at the same path. By default, beside `output`."""


class EngineSettings(Settings):
    engine: MayChange[Annotated[Any, BeforeValidator(_engine)]] = LOCAL
    """`local`; the URL of a vLLM server, or a list; `vllm`, which starts its own; or an `rlhf.Engine` or its spec."""
    max_staleness: MayChange[NonNegativeInt] = 0
    """How many iterations the sampling may run ahead of the learner. With 0, the two take turns."""
    vllm: VllmSettings = VllmSettings()

    @property
    def uses_vllm(self) -> bool:
        return self.engine == VLLM or isinstance(self.engine, list)

    @property
    def samples_with_learners_weights(self) -> bool:
        return self.engine == LOCAL and not self.max_staleness

    @property
    def samples_with_replica(self) -> bool:
        """The local engine needs weights of its own to run during an update."""
        return self.engine == LOCAL and self.max_staleness > 0
