"""This is the HTTP side of `rlhf serve-reward`: authentication, request limits and queueing. It needs starlette."""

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
from rlhf.rewards.protocol import Job, JobKind, RewardRequest, response_of
from rlhf.rewards.scorer import WeightedScore

SECONDS_TO_SEND = 60.0  # how long a client may take to send a request's body
MAX_COLUMNS = 1000
MAX_VALUES = 10**6  # in a request's columns and messages, which are copied for each reward one value at a time
LARGEST_REQUESTS_HELD = 8  # all open requests together may hold this many times `max_request_mb`


class _HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.response = JSONResponse({"error": message.encode(errors="replace").decode()}, status)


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
            scoring = asyncio.create_task(self._score(*self._parse(body)))
            disconnect = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
            await asyncio.wait([scoring, disconnect], return_when=asyncio.FIRST_COMPLETED)
            disconnect.cancel()
            if scoring.cancel():  # it is unfinished, so the client has left. Its queued jobs are dropped
                raise ClientDisconnect
            return JSONResponse(response_of(scoring.result()))
        except ClientDisconnect:
            return Response(status_code=400)  # nobody reads this
        except _HttpError as error:
            return error.response
        finally:
            self._bytes_held -= len(body)

    def _check_headers(self, request: Request) -> None:
        offered = request.headers.get("Authorization", "").encode()
        if self.token and not hmac.compare_digest(offered, f"Bearer {self.token}".encode()):
            raise _HttpError(401, "Give the token, as Authorization: Bearer TOKEN.")
        if not self.token and "Origin" in request.headers:  # a web page can point its own host name at loopback
            raise _HttpError(403, "A request from a web page needs a token. Start the server with --token_env.")
        if not request.headers.get("Content-Type", "").startswith(
            "application/json"
        ):  # a web form cannot send this type
            raise _HttpError(415, "Send Content-Type: application/json.")

    async def _read(self, request: Request, body: bytearray) -> None:
        """Reads the request into `body`, whose bytes count as held until the request ends."""
        limit = self.settings.max_request_mb * 1e6
        try:
            async with asyncio.timeout(SECONDS_TO_SEND):
                async for chunk in request.stream():
                    body += chunk
                    self._bytes_held += len(chunk)
                    if max(len(body), int(request.headers.get("Content-Length", 0))) > limit:
                        raise _HttpError(413, f"The request has over {limit / 1e6:g} MB. Send fewer episodes.")
                    if self._bytes_held > LARGEST_REQUESTS_HELD * limit:
                        raise _HttpError(503, "Too many requests are waiting. Try again later.")
        except TimeoutError:
            raise _HttpError(408, f"The request took over {SECONDS_TO_SEND:g} s to arrive.") from None

    def _parse(self, body: bytearray) -> tuple[JobKind, list[Case]]:
        """Validates the request, and refuses one that would cost too much to score."""
        max_episodes = self.settings.max_request_episodes
        try:
            fields = from_json(body)  # unlike `json.loads`, this limits the nesting
        except ValueError as error:
            raise _HttpError(400, f"Invalid JSON: {error}") from None
        lists = [fields.get(key) for key in ("query", "episodes")] if isinstance(fields, dict) else []
        if any(isinstance(items, list) and len(items) > max_episodes for items in lists):
            raise _HttpError(413, f"The request has over {max_episodes} episodes. Send fewer.")
        try:
            request = RewardRequest.model_validate(fields)
        except ValidationError as error:
            first_error = error.errors(include_input=False)[0]
            raise _HttpError(
                400, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}".lstrip(": ")
            ) from None
        cases = request.cases()
        columns = tuple(dict.fromkeys(name for case in cases for name in case.columns))
        if len(columns) > MAX_COLUMNS:
            raise _HttpError(413, f"The request has over {MAX_COLUMNS} columns. Send only those that the reward reads.")
        if len(columns) * len(cases) > len(body):  # a reward gets every column for every episode
            raise _HttpError(413, "The episodes have too many different columns. Give each the same ones.")
        if _has_too_many_values([part for case in cases for part in (case.prompt, case.columns, case.messages)]):
            raise _HttpError(413, f"The columns and messages hold over {MAX_VALUES} values. Send fewer.")
        return (request.context, columns), cases

    async def _score(self, kind: JobKind, cases: list[Case]) -> list[WeightedScore]:
        """Queues one batch at a time, so that a large request takes turns with the others."""
        size = self.settings.batch_size
        weighted_scores = []
        for start in range(0, len(cases), size):
            job = Job(kind, cases[start : start + size], Future())
            self.jobs.put(job)
            try:
                weighted_scores += await asyncio.wrap_future(job.result)
            except (UsageError, TrainingError) as error:
                raise _HttpError(422 if isinstance(error, UsageError) else 500, str(error)) from None
        return weighted_scores


def _has_too_many_values(values: list[Any]) -> bool:
    """Counts what lists and dicts hold, at any depth, and stops at the limit."""
    count = 0
    while values:
        value = values.pop()
        if isinstance(value, list | dict):
            count += len(value)
            if count > MAX_VALUES:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False
