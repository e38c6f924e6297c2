"""This is the client of a reward behind a URL. It uses OpenRLHF's protocol, plus fields for `rlhf serve-reward`."""

import asyncio
import json
import os
import random
import time
import urllib.request
from asyncio import sleep
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
from pydantic import Field, ValidationError

from rlhf.config.base import Settings
from rlhf.config.rewards import RewardEntry
from rlhf.episode import Failure
from rlhf.errors import UsageError, brief
from rlhf.metrics.summary import strict_json
from rlhf.rewards.conventions import Case, Signature, TrainerState
from rlhf.rewards.timeouts import RewardCall
from rlhf.utils.hosts import is_this_machine

DEFAULT_TIMEOUT = 180.0
MAX_RETRY_AFTER = 120.0  # seconds. A server that asks for a longer wait gets no retry
LONGEST_ANSWER = 64 * 10**6  # bytes
MISADDRESSED = (401, 403, 404, 405, 415, 422)
# Statuses that speak of the account, the route or the load. So does any above 500, such as a gateway's 521.
NOT_ABOUT_THE_REQUEST = (402, 407, 408, 409, 410, 421, 425, 429)
NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
PER_EPISODE = ("query", "prompts", "labels", "episodes")  # the fields of a request that have an item for each episode

Body = dict[str, Any]  # the JSON object of a request or a response


class RemoteOptions(Settings):
    token_env: str | None = None
    retries: int = Field(default=4, ge=0)
    backoff: float = Field(default=0.5, ge=0)


def token_from(variable: str | None, setting: str) -> str | None:
    """The token in this environment variable. No message quotes `variable`, in case the user gave the token itself."""
    token = os.environ.get(variable or "", "").strip()
    if variable and not (token and token.isascii() and token.isprintable()):
        raise UsageError(f"{setting} must name an environment variable that holds the token, in ASCII. Set that one.")
    return token or None


class _Attempt(NamedTuple):
    result: Body | Failure
    retry_after: float | None = None  # the seconds that the server asks us to wait, or None if no retry can help
    timed_out: bool = False


class Remote:
    def __init__(self, entry: RewardEntry) -> None:
        self.url = str(entry.spec)
        try:
            parts = urlsplit(self.url)
            self.options = RemoteOptions(**entry.kwargs)
            self.name = parts.hostname or ""
            is_valid = bool(self.name) and parts.port != 0
        except ValidationError:
            raise UsageError(
                f"A reward's URL got the kwargs {list(entry.kwargs)}. It takes 'token_env' (a name), and 'retries' and "
                "'backoff' (numbers, at least 0)."
            ) from None
        except ValueError:
            is_valid = False
        if not is_valid or parts.username or parts.password or parts.query:
            raise UsageError(
                "A reward's URL must be like http://host:port/path. It is stored with the run, so it cannot have a "
                "password or a query. Put a key in an environment variable, and name that in kwargs: {token_env: NAME}."
            )
        self._token = token_from(self.options.token_env, "A reward's token_env")
        self._timeout = entry.timeout or DEFAULT_TIMEOUT
        self._client = _client(self.url, self._token, self._timeout)
        self._known_good: Body | None = None  # a request for one episode that the server has scored
        self._one_at_a_time = asyncio.Lock()

    async def __call__(self, body: Body) -> Body | Failure:
        for retry in range(self.options.retries + 1):
            result, retry_after, timed_out = await self._post(body)
            if retry_after is None or retry_after > MAX_RETRY_AFTER or retry == self.options.retries:
                break
            # The jitter keeps the ranks from all retrying at once. It must not come from their seeded generator.
            await sleep(max(retry_after, self.options.backoff * 2**retry * random.SystemRandom().uniform(1, 1.5)))
        is_single = len(body["query"]) == 1
        # The caller retries a failed batch one episode at a time. That is slow only after a time-out.
        if not isinstance(result, Failure) or result.blameless or not (is_single or timed_out):
            return result
        # A server that fails, hangs up or stays silent may be down, or broken by this text. A probe tells which.
        started = time.monotonic()
        if not await self._is_up(body):
            return _as_outage(result)
        if not (is_single and timed_out):
            return result
        # The server may only have been busy, or out of reach for a while, so the completion gets one more try.
        if time.monotonic() - started < self._timeout / 10:
            return (await self._post(body)).result
        async with self._one_at_a_time:  # the server has a queue, in which one slow completion holds up the others
            return (await self._post(body)).result if await self._is_up(body) else _as_outage(result)

    async def _is_up(self, failed: Body) -> bool:
        """Whether the server answers for an episode that it has scored before or, until there is one, for a dummy."""
        if self._known_good is None and await self._answers(_dummy_request(failed)):
            return True
        # Another request may have succeeded while the dummy failed.
        return self._known_good is not None and await self._answers(self._known_good)

    async def _answers(self, body: Body) -> bool:
        attempt = await self._post(body)
        return not isinstance(attempt.result, Failure)

    async def _post(self, body: Body) -> _Attempt:
        content = json.dumps(body)
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._client.stream("POST", self.url, content=content) as response,
            ):
                answer = bytearray()
                async for chunk in response.aiter_bytes():
                    answer += chunk
                    if len(answer) > LONGEST_ANSWER:
                        return _Attempt(Failure(f"answered with over {LONGEST_ANSWER / 1e6:g} MB"))
        except TimeoutError:
            return _Attempt(Failure(f"took over {self._timeout:g} s"), timed_out=True)
        except NEVER_SENT as error:
            return _Attempt(Failure(f"cannot be reached ({self._without_token(brief(error))})", blameless=True), 0)
        except Exception as error:  # httpx lets some errors of the layers below it through, also in groups
            return _Attempt(Failure(f"hung up ({self._without_token(brief(error))})"), 0)
        return self._read(response, answer, body)

    def _read(self, response: httpx.Response, answer: bytearray, body: Body) -> _Attempt:
        status = response.status_code
        if response.is_success:
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                scores = self._scores(json.loads(answer), len(body["query"]))
                self._known_good = _first_episode(body)
                return _Attempt(scores)
        excerpt = f"{self._without_token(answer.decode(errors='replace'))[:300]!r:.300}"
        if status in MISADDRESSED or 300 <= status < 400:
            raise UsageError(
                f"The reward at {self.url} answered {status}: {excerpt}. Check its URL, token and columns."
            )
        if response.is_success:
            return _Attempt(Failure(f"answered with no list of rewards: {excerpt}"), 0)
        is_outage = status > 500 or status in NOT_ABOUT_THE_REQUEST
        retry_after = None if status == 413 else _retry_after(response)  # a request that is too large stays so
        return _Attempt(Failure(f"answered {status}: {excerpt}", is_outage), retry_after)

    def _scores(self, answer: Any, count: int) -> Body:
        rewards = answer["rewards"] if isinstance(answer["rewards"], list) else [answer["rewards"]]
        if len(rewards) != count or not all(isinstance(reward, int | float | None) for reward in rewards):
            raise ValueError
        if any(answer.get("dense") or ()):  # a dense reward replaces its total
            rewards = [dense or reward for dense, reward in zip(answer["dense"], rewards, strict=True)]
        scores = [
            Failure(f"failed: {self._without_token(failure['cause']):.300}", failure["blameless"] is True)
            if failure
            else reward
            for reward, failure in zip(rewards, answer.get("failures") or [None] * count, strict=True)
        ]
        return {"rewards": scores, "extra_logs": answer.get("extra_logs")}

    def _without_token(self, text: str) -> str:
        text = str(text)  # a server may send anything as a failure's cause
        return text.replace(self._token, "<token>") if self._token else text


def _client(url: str, token: str | None, timeout: float) -> httpx.AsyncClient:
    """Builds the HTTP client. By default httpx would use the proxy variables even for this machine's own address."""
    parts = urlsplit(url)
    has_proxy = bool(urllib.request.getproxies().keys() & {parts.scheme, "all"})
    uses_proxy = has_proxy and not (is_this_machine(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc))
    if uses_proxy and token and parts.scheme == "http":
        raise UsageError(
            f"The proxy in HTTP_PROXY or ALL_PROXY could read the token for {url}. "
            f"Add {parts.hostname} to NO_PROXY, or use https."
        )
    # `concurrency` bounds the requests. A wait for one of httpx's 100 connections would pass for a slow completion.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
    try:
        return httpx.AsyncClient(
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {}),
            timeout=httpx.Timeout(None, connect=timeout / 2),
            limits=limits,
            transport=None if uses_proxy else httpx.AsyncHTTPTransport(limits=limits),  # this disables proxies
        )
    except (ImportError, ValueError, httpx.InvalidURL):  # their messages may quote the proxy's password
        raise UsageError(
            f"The proxy variables cannot be used to reach {url}. Correct them, run `pip install httpx[socks]` for a "
            f"SOCKS proxy, or add {parts.hostname} to NO_PROXY."
        ) from None


def _as_outage(failure: Failure) -> Failure:
    return Failure(f"{failure.cause}, and fails on a harmless request too", blameless=True)


def _first_episode(body: Body) -> Body:
    return body | {key: body[key][:1] for key in PER_EPISODE}


def _dummy_request(body: Body) -> Body:
    """The first episode's prompt and columns, with a completion that is a number, valid code and valid JSON."""
    dummy = _first_episode(body)
    (episode,) = dummy["episodes"]
    episode = {key: value for key, value in episode.items() if key != "messages"}
    episode |= {"completion": "0", "completion_ids": episode["completion_ids"][:1]}
    return dummy | {"query": [dummy["prompts"][0] + "0"], "episodes": [episode]}


def _retry_after(response: httpx.Response) -> float:
    """The seconds that the header asks for. It holds seconds or a date, which is in UTC even if it names no zone."""
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        if text.replace(".", "").isdecimal():
            return float(text)
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return 0


class RemoteSignature(Signature):
    """Builds a request's JSON body. A server takes any column, like a TRL function with `**kwargs`."""

    def __init__(self, name: str, entry: RewardEntry, policy_chats: bool) -> None:
        super().__init__(name, lambda completions, **columns: None, entry)
        self.policy_chats = policy_chats
        self.needs_rendering = True

    def call(
        self, cases: Sequence[Case], messages: bool, state: TrainerState, all_keywords: bool = False
    ) -> RewardCall:
        if all_keywords:
            return super().call(cases, messages, state, all_keywords)
        body: Body = {key: [] for key in PER_EPISODE}
        for case in cases:
            renamed = case.renamed(self.entry.columns)
            case = replace(case, columns=case.columns | renamed)
            episode = {key: getattr(case, key) for key in ("prompt", "completion", "completion_ids", "columns")}
            if case.messages:
                episode["messages"] = case.messages
            body["query"].append(case.query)
            body["prompts"].append(case.rendered_prompt)
            body["labels"].append(renamed.get("labels", case.answer))
            body["episodes"].append(episode)
        body["context"] = {"messages": messages, "chat": self.policy_chats} | state._asdict()
        return RewardCall((strict_json(body),), {})
