"""`rlhf serve-reward`. The web server has a thread, and the rewards have the main one, whose signals some need."""

import asyncio
import hmac
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ValidationError, model_validator

from rlhf.episode import Failure, Observation
from rlhf.errors import TrainingError, UsageError, brief
from rlhf.rewards.conventions import Case, TrainerState
from rlhf.rewards.remote import token_from
from rlhf.rewards.scorer import NONE_APPLIES, Scorer, Verdict
from rlhf.rewards.settings import RewardSettings, ServerSettings
from rlhf.runtime.processes import Runtime
from rlhf.runtime.settings import RuntimeSettings

log = logging.getLogger(__name__)


class _Episode(BaseModel):
    prompt: Observation
    completion: str
    completion_ids: list[int] = []
    columns: dict[str, Any] = {}
    messages: list[dict[str, Any]] = []


class _Context(BaseModel, frozen=True):
    messages: bool = False
    chat: bool = False
    global_step: int = 0
    max_steps: int = 0


class _Request(BaseModel):
    query: list[str] = []
    prompts: list[str] = []
    labels: list[Any] = []
    episodes: list[_Episode] = []
    context: _Context = _Context()

    @model_validator(mode="after")
    def _has_one_count(self) -> Self:
        counts = {len(items) for items in (self.query, self.prompts, self.labels, self.episodes) if items}
        if len(counts) != 1 or not (self.query or self.episodes):
            raise ValueError("give 'query' or 'episodes', and as many 'prompts' and 'labels' if any")
        return self

    def cases(self) -> list[Case]:
        cases = []
        for row in range(len(self.query or self.episodes)):
            asked, query = self.prompts[row] if self.prompts else "", self.query[row] if self.query else ""
            labelled = {"label": self.labels[row]} if self.labels else {}
            own = self.episodes[row] if self.episodes else None
            own = own or _Episode(prompt=asked, completion=query.removeprefix(asked), columns=labelled)
            cases.append(Case(own.prompt, own.completion, own.completion_ids, own.columns, asked, query, own.messages))
        return cases


class _Job(NamedTuple):
    kind: tuple[_Context, tuple[str, ...]]  # jobs of one kind can share a batch
    cases: list[Case]
    result: Future[list[Verdict]]


def serve(
    rewards: RewardSettings, hardware: RuntimeSettings, settings: ServerSettings, announce: Callable[[str], None]
) -> None:
    """Until it is interrupted."""
    try:
        import uvicorn

        jobs: SimpleQueue[_Job] = SimpleQueue()
        application = _application(jobs, token_from(settings.token_env, "token_env"), settings)
    except ImportError as error:
        raise UsageError(f"Serving needs {error.name}. Run `pip install starlette uvicorn`.") from None
    with _listen(settings) as listener:
        runtime = Runtime(hardware)
        with runtime.loading():
            scorer = Scorer(rewards, False, settings.micro_batch_tokens, settings.trust_remote_code, runtime)
        server = uvicorn.Server(uvicorn.Config(application, log_level="warning", lifespan="off"))
        threading.Thread(target=server.run, args=([listener],), name="rlhf-server", daemon=True).start()
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback and not settings.token_env:
            log.warning("Whoever can reach this machine can use the reward. Set token_env.")
        announce(f"http://{f'[{host}]' if ':' in host else host}:{port}/get_reward")
        with scorer.ready():
            while True:
                _score_what_waits(jobs, scorer, settings.batch_size)


def _listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        where = f"{settings.host}:{settings.port}"
        raise UsageError(f"Cannot listen on {where} ({brief(error)}). Choose another host or port.") from None


def _score_what_waits(jobs: SimpleQueue[_Job], scorer: Scorer, batch_size: int) -> None:
    """Requests that came in during the last batch make the next, so that none waits for company."""
    batch = [jobs.get()]
    while sum(len(job.cases) for job in batch) < batch_size:
        try:
            batch.append(jobs.get_nowait())
        except Empty:
            break
    for context, columns in dict.fromkeys(job.kind for job in batch):
        alike = [job for job in batch if job.kind == (context, columns) and job.result.set_running_or_notify_cancel()]
        try:
            scorer.check_columns(columns)
            scorer.expect_conversations(context.messages)
            for classifier in scorer.classifiers:
                classifier.expect(context.chat)
            state = TrainerState(context.global_step, context.max_steps)
            verdicts = iter(scorer.verdicts([case for job in alike for case in job.cases], state))
        except Exception as error:
            log.warning(f"A batch failed with {brief(error)}")
            for job in alike:
                job.result.set_exception(error if isinstance(error, UsageError) else TrainingError(brief(error)))
        else:
            for job in alike:
                job.result.set_result([next(verdicts) for _ in job.cases])


def _application(jobs: SimpleQueue[_Job], token: str | None, settings: ServerSettings) -> Any:
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    def refusal(status: int, why: str) -> JSONResponse:
        return JSONResponse({"error": why.encode(errors="replace").decode()}, status)

    async def get_reward(request: Request) -> JSONResponse:
        offered = request.headers.get("Authorization", "").encode()
        if token and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            return refusal(401, "Give the token, as Authorization: Bearer TOKEN.")
        if not request.headers.get("Content-Type", "").startswith("application/json"):  # as no web form can
            return refusal(415, "Send Content-Type: application/json.")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > settings.max_request_mb * 1e6:
                return refusal(413, f"The request has over {settings.max_request_mb:g} MB. Send fewer episodes.")
        try:
            given = _Request.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors()[0]
            return refusal(400, f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".lstrip(": "))
        cases = given.cases()
        columns = tuple(dict.fromkeys(name for case in cases for name in case.columns))
        jobs.put(job := _Job((given.context, columns), cases, Future()))
        try:
            return JSONResponse(_answer(await asyncio.wrap_future(job.result)))
        except (UsageError, TrainingError) as error:
            return refusal(422 if isinstance(error, UsageError) else 500, str(error))

    async def health(_: Request) -> JSONResponse:
        return JSONResponse({"ready": True})

    return Starlette(routes=[Route("/get_reward", get_reward, methods=["POST"]), Route("/health", health)])


def _answer(verdicts: list[Verdict]) -> dict[str, Any]:
    rewards = [None if isinstance(verdict.score, Failure) else verdict.score for verdict in verdicts]
    keys = dict.fromkeys(key for verdict in verdicts for key in verdict.parts)
    return {
        "rewards": rewards,
        "scores": rewards,
        "extra_logs": {key: [verdict.parts.get(key) for verdict in verdicts] for key in keys},
        "dense": [_dense(verdict) for verdict in verdicts],
        "failures": [
            vars(v.score) if isinstance(v.score, Failure) and v.score != NONE_APPLIES else None for v in verdicts
        ],
    }


def _dense(verdict: Verdict) -> dict[str, Any] | None:
    """As a function would return it."""
    if isinstance(verdict.score, Failure) or not verdict.spans:
        return None
    return {
        "score": verdict.score - sum(span.score for span in verdict.spans),
        "spans": [(place, place, score) for _, place, score in verdict.spans if isinstance(place, int)],
        "steps": [(place, score) for _, place, score in verdict.spans if isinstance(place, str)],
    }
