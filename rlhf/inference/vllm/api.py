"""The HTTP routes of one vLLM server. No other module knows their names or their JSON."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any, NamedTuple

import httpx
import torch

from rlhf.errors import UsageError, brief
from rlhf.inference.engine import Completion, FinishReason, Request
from rlhf.inference.vllm.weight_files import Published
from rlhf.redaction import masked, redacted

SECONDS_TO_ANSWER = 10.0  # for a server that is running
TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)", re.MULTILINE)
TRANSIENT_STATUSES = (404, 408, 429)  # besides those from 500 up. A restarted server answers 404 for an adapter


class Outage(Exception):
    """The server has failed, in a way that may pass. The message completes "The server ..."."""


class Silence(Outage):
    """It has not answered in time."""


class Refusal(Outage):
    def __init__(self, route: str, response: httpx.Response) -> None:
        text = " ".join(response.text.split())
        super().__init__(f"answers {route} with status {response.status_code} ({redacted(text)!r:.400})")
        self.status = response.status_code
        self.may_pass = self.status >= 500 or self.status in TRANSIENT_STATUSES


class Description(NamedTuple):
    """How a server was started."""

    model: str
    dtype: torch.dtype
    device_type: str
    max_tokens: int  # of a prompt and its completion
    log_probs_mode: str
    max_lora_rank: int  # 0 if it takes no adapter while it runs
    transfer: str | None  # its backend for weights


class ServedModel(NamedTuple):
    name: str  # by which requests ask for it
    root: str  # the hub name or folder that it was loaded from
    max_tokens: int


def key_from(variable: str) -> str:
    """The servers' key, which is empty if they have none."""
    masked({"api_key_env": variable}, is_users_own=True)  # so that no message can quote the key
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"The variable {variable} holds characters that no key has. Correct it.")
    return key


class Server:
    """Each call has a connection of its own. httpx's pool takes quadratic time, and closing one aborts its request."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url = url
        self.name = redacted(url)
        self._key = key
        self._timeout = timeout
        self._tls = httpx.create_ssl_context()

    async def describe(self, timeout: float) -> Description:
        try:
            await self._call("/v1/models", timeout=timeout)  # it needs the key, which the next one does not
            response = await self._call("/server_info?config_format=json")
        except Refusal as refusal:
            if refusal.status == 404:
                raise UsageError(
                    f"The server {self.name} is no vLLM with VLLM_SERVER_DEV_MODE=1: it {refusal}."
                ) from None
            raise
        with self._reading():
            info = response.json()
            config = info["vllm_config"]
            model = config["model_config"]
            takes_adapters = config["lora_config"] and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
            return Description(
                model["model"],
                getattr(torch, model["dtype"].removeprefix("torch.")),
                config["device_config"]["device"].partition(":")[0],
                model["max_model_len"],
                model["logprobs_mode"],
                config["lora_config"]["max_lora_rank"] if takes_adapters else 0,
                (config.get("weight_transfer_config") or {}).get("backend"),
            )

    async def generate(self, request: Request, weights: Published, is_adapter: bool) -> Completion:
        """Every option that cuts the distribution is given, so that no default of the server's can."""
        options = {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "logprobs": 0,
            "top_k": request.cut.top_k,
            "top_p": request.cut.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "ignore_eos": True,
            "stop_token_ids": sorted(request.stop_ids),
            "stop": list(request.stop_strings),
            "detokenize": bool(request.stop_strings),
        }
        body = {"token_ids": request.tokens, "sampling_params": options, "cache_salt": weights.name}
        try:
            response = await self._call(
                "/inference/v1/generate", body | ({"model": weights.name} if is_adapter else {}), timeout=math.inf
            )
        except Refusal as refusal:
            if not refusal.may_pass:
                raise UsageError(f"The server {self.name} {refusal}.") from None
            raise
        with self._reading():
            (choice,) = response.json()["choices"]
            if choice["finish_reason"] not in ("stop", "length"):
                raise Outage(f"has ended a request with {choice['finish_reason']!r:.40}")
            tokens = choice["token_ids"]
            reason: FinishReason = "length" if choice["finish_reason"] == "length" else "stop_string"
            reason = "stop_token" if tokens[-1] in request.stop_ids else reason
            log_probs = [item["logprob"] for item in choice["logprobs"]["content"]]
            # A request keeps its adapter to the end, whereas whole weights may change under it.
            versions = [weights.version] if is_adapter else _versions(choice["weight_versions"], weights)
            return Completion(request.id, tokens, log_probs, reason, versions[0], versions[-1], server=self.name)

    async def whole_weights(self, timeout: float) -> Published | None:
        """What a run has last put in place of the server's own weights."""
        response = await self._call("/weight_info", timeout=timeout)
        with self._reading():
            return Published.of_label(response.json()["weight_version"])

    async def adapters(self, timeout: float) -> list[Published]:
        """Those that runs have loaded."""
        response = await self._call("/v1/models", timeout=timeout)
        with self._reading():
            return [found for model in response.json()["data"] if (found := Published.of_label(model["root"]))]

    async def tokens_processed(self, timeout: float) -> float | None:
        """None if the server keeps no statistics."""
        with suppress(Refusal):
            counts = TOKEN_COUNTERS.findall((await self._call("/metrics", timeout=timeout)).text)
            return sum(map(float, counts)) if counts else None
        return None

    async def load_adapter(self, weights: Published) -> None:
        await self._call("/v1/load_lora_adapter", {"lora_name": weights.name, "lora_path": weights.label})
        await self.resume()  # a run that was killed may have left it paused

    async def unload_adapter(self, weights: Published) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": weights.name})

    async def load_whole_weights(self, weights: Published) -> None:
        await self.pause()
        try:
            await self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": weights.label}})
            await self._call("/update_weight_version", {"new_version": weights.label})
        finally:
            await self.resume()

    async def pause(self) -> None:
        """Running requests are kept, and are prefilled again once it resumes."""
        await self._call("/pause?mode=keep&clear_cache=true", {})

    async def resume(self) -> None:
        await self._call("/resume", {})

    async def is_healthy(self, timeout: float) -> bool:
        with suppress(Outage):
            await self._call("/health", timeout=timeout)
            return True
        return False

    # These routes are all that a teacher needs. They are open without VLLM_SERVER_DEV_MODE.

    async def served_model(self, timeout: float) -> ServedModel:
        response = await self._call("/v1/models", timeout=timeout)
        with self._reading():
            model = response.json()["data"][0]
            return ServedModel(model["id"], model["root"], int(model["max_model_len"]))

    async def has_chat_template(self) -> bool:
        try:
            await self._call("/tokenize", {"messages": [{"role": "user", "content": "Hello"}]})
        except Refusal as refusal:
            if refusal.may_pass:
                raise
            return False
        return True

    async def detokenize(self, tokens: list[int]) -> str:
        response = await self._call("/detokenize", {"tokens": tokens})
        with self._reading():
            return response.json()["prompt"]

    async def prompt_log_probs(self, model: str, rows: list[list[int]], top: int) -> list[list[dict[int, float]]]:
        """For each token of each row, its log-prob and those of the likeliest, by id. A row's first has none."""
        body = {"model": model, "prompt": rows, "max_tokens": 1, "temperature": 0, "prompt_logprobs": top}
        response = await self._call("/v1/completions", body)
        with self._reading():
            return [
                [{int(id): item["logprob"] for id, item in (place or {}).items()} for place in row["prompt_logprobs"]]
                for row in sorted(response.json()["choices"], key=itemgetter("index"))
            ]

    # These are the routes of vLLM's NCCL transfer.

    async def world_size(self) -> int:
        response = await self._call("/get_world_size")
        with self._reading():
            return int(response.json()["world_size"])

    async def join_group(self, address: str, port: int, world_size: int) -> None:
        info = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": world_size}
        await self._call("/init_weight_transfer_engine", {"init_info": info})

    async def start_update(self) -> None:
        await self.pause()
        await self._call("/start_weight_update", {})

    async def receive(self, tensors: dict[str, torch.Tensor]) -> None:
        """It returns once each of these has been broadcast, in order."""
        info = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        await self._call("/update_weights", {"update_info": info})

    async def finish_update(self, weights: Published) -> None:
        await self._call("/finish_weight_update", {"weight_version": weights.label})
        await self.resume()

    async def _call(self, route: str, body: Any = None, timeout: float | None = None) -> httpx.Response:
        """A POST if there is a body. No proxy is used, since it could read the key."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        seconds = None if timeout == math.inf else timeout or self._timeout
        try:
            async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=seconds, headers=headers) as client:
                response = await client.request("GET" if body is None else "POST", self.url + route, json=body)
        except httpx.TimeoutException:
            raise Silence("does not answer") from None
        except (httpx.RequestError, ExceptionGroup) as error:  # a name with two addresses fails as a group
            raise Outage(f"cannot be reached ({brief(error)})") from None
        if response.status_code in (401, 403):
            raise UsageError(
                f"The server {self.name} {'refuses the key' if self._key else 'wants a key'}. "
                "Put its key in the variable that vllm.api_key_env names, which is VLLM_API_KEY by default."
            )
        if not response.is_success:
            raise Refusal(route.partition("?")[0], response)
        return response

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"The server {self.name} does not answer as vLLM 0.36 does ({brief(error)}).") from None


def _versions(spans: list[dict[str, Any]] | None, wanted: Published) -> list[int]:
    found = [Published.of_label(span["version"]) for span in spans or [{"version": None}]]
    if not all(map(wanted.is_met_by, found)):
        raise Outage("has lost the run's weights")
    return [weights.version for weights in found if weights]
