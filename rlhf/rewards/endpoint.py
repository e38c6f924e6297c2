"""The HTTP side of `rlhf serve-reward`: who may ask, for how much, and in which order. It needs starlette."""

import asyncio
import hmac
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rlhf.config.rewards import ServerSettings
from rlhf.errors import TrainingError, UsageError
from rlhf.rewards.conventions import Case
from rlhf.rewards.protocol import Context, Job, RewardRequest, answer_of
from rlhf.rewards.scorer import WeightedScore

SECONDS_TO_SEND = 60.0  # a request's body
MOST_COLUMNS = 1000
MOST_VALUES = 10**6  # in a request's columns and messages, which are copied for each reward one value at a time
LARGEST_REQUESTS_HELD = 8  # the open requests together may have so many times `max_request_mb`


class _Refusal(Exception):
    def __init__(self, status: int, why: str) -> None:
        self.response = JSONResponse({"error": why.encode(errors="replace").decode()}, status)


class Endpoint:
    def __init__(self, jobs: SimpleQueue[Job], token: str | None, settings: ServerSettings) -> None:
        self.jobs = jobs
        self.token = token
        self.settings = settings
        self._bytes_held = 0

    def application(self) -> Starlette:
        async def health(_: Request) -> Response:
            return JSONResponse({"ready": True})

        return Starlette(routes=[Route("/get_reward", self._get_reward, methods=["POST"]), Route("/health", health)])

    async def _get_reward(self, request: Request) -> Response:
        body = bytearray()
        try:
            self._check_headers(request)
            await self._read(request, body)
            scoring = asyncio.create_task(self._verdicts(*self._parse(body)))
            leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
            await asyncio.wait([scoring, leaving], return_when=asyncio.FIRST_COMPLETED)
            leaving.cancel()
            if scoring.cancel():  # what has not begun is not scored
                raise ClientDisconnect
            return JSONResponse(answer_of(scoring.result()))
        except ClientDisconnect:
            return Response(status_code=400)  # which nobody reads
        except _Refusal as refusal:
            return refusal.response
        finally:
            self._bytes_held -= len(body)

    def _check_headers(self, request: Request) -> None:
        offered = request.headers.get("Authorization", "").encode()
        if self.token and not hmac.compare_digest(offered, f"Bearer {self.token}".encode()):
            raise _Refusal(401, "Give the token, as Authorization: Bearer TOKEN.")
        if not self.token and "Origin" in request.headers:  # a web page can point its own host name at loopback
            raise _Refusal(403, "A request from a web page needs a token. Start the server with --token_env.")
        if not request.headers.get("Content-Type", "").startswith("application/json"):  # as no web form can
            raise _Refusal(415, "Send Content-Type: application/json.")

    async def _read(self, request: Request, body: bytearray) -> None:
        """Into `body`, whose bytes count as held until the request ends."""
        limit = self.settings.max_request_mb * 1e6
        try:
            async with asyncio.timeout(SECONDS_TO_SEND):
                async for chunk in request.stream():
                    body += chunk
                    self._bytes_held += len(chunk)
                    if max(len(body), int(request.headers.get("Content-Length", 0))) > limit:
                        raise _Refusal(413, f"The request has over {limit / 1e6:g} MB. Send fewer episodes.")
                    if self._bytes_held > LARGEST_REQUESTS_HELD * limit:
                        raise _Refusal(503, "Too many requests are waiting. Try again later.")
        except TimeoutError:
            raise _Refusal(408, f"The request took over {SECONDS_TO_SEND:g} s to arrive.") from None

    def _parse(self, body: bytearray) -> tuple[Context, tuple[str, ...], list[Case]]:
        """The request's context, the names of its columns, and its cases."""
        most = self.settings.max_request_episodes
        try:
            fields = from_json(body)  # which bounds the nesting
        except ValueError as error:
            raise _Refusal(400, f"Invalid JSON: {error}") from None
        lists = [fields.get(key) for key in ("query", "episodes")] if isinstance(fields, dict) else []
        if any(isinstance(items, list) and len(items) > most for items in lists):
            raise _Refusal(413, f"The request has over {most} episodes. Send fewer.")
        try:
            given = RewardRequest.model_validate(fields)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            raise _Refusal(400, f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".lstrip(": ")) from None
        cases = given.cases()
        columns = tuple(dict.fromkeys(name for case in cases for name in case.columns))
        if len(columns) > MOST_COLUMNS:
            raise _Refusal(413, f"The request has over {MOST_COLUMNS} columns. Send only those that the reward reads.")
        if len(columns) * len(cases) > len(body):  # a reward gets every column for every episode
            raise _Refusal(413, "The episodes have too many different columns. Give each the same ones.")
        if _has_more_values(
            [part for case in cases for part in (case.prompt, case.columns, case.messages)], MOST_VALUES
        ):
            raise _Refusal(413, f"The columns and messages hold over {MOST_VALUES} values. Send fewer.")
        return given.context, columns, cases

    async def _verdicts(self, context: Context, columns: tuple[str, ...], cases: list[Case]) -> list[WeightedScore]:
        """A batch at a time, each from the back of the queue, so that a large request holds up no other."""
        size = self.settings.batch_size
        weighted_scores: list[WeightedScore] = []
        for start in range(0, len(cases), size):
            job = Job((context, columns), cases[start : start + size], Future())
            self.jobs.put(job)
            try:
                weighted_scores += await asyncio.wrap_future(job.result)
            except (UsageError, TrainingError) as error:
                raise _Refusal(422 if isinstance(error, UsageError) else 500, str(error)) from None
        return weighted_scores


def _has_more_values(values: list[Any], limit: int) -> bool:
    """Counts what lists and dicts hold, at any depth, and stops at the limit."""
    count = 0
    while values:
        if isinstance(value := values.pop(), list | dict):
            count += len(value)
            if count > limit:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False
