"""This runs `rlhf serve-reward`. The web server gets a thread, and the rewards keep the main one for its signals."""

import ipaddress
import logging
import socket
import threading
from collections.abc import Callable
from queue import SimpleQueue

from rlhf.config.rewards import RewardSettings, ServerSettings
from rlhf.errors import TrainingError, UsageError, brief
from rlhf.rewards.conventions import TrainerState
from rlhf.rewards.protocol import Job
from rlhf.rewards.remote import token_from
from rlhf.rewards.scorer import Scorer
from rlhf.runtime.processes import Runtime

log = logging.getLogger(__name__)


def serve(rewards: RewardSettings, runtime: Runtime, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """Serves until it is interrupted. `announce` is called with the URL."""
    try:
        import uvicorn

        from rlhf.rewards.endpoint import Endpoint
    except ImportError as error:
        raise UsageError(f"Serving needs {error.name}. Run `pip install starlette uvicorn`.") from None
    jobs: SimpleQueue[Job] = SimpleQueue()
    application = Endpoint(jobs, token_from(settings.token_env, "token_env"), settings).application()
    with _listen(settings) as listener:
        with runtime.loading():
            scorer = Scorer(rewards, False, settings.micro_batch_tokens, settings.trust_remote_code, runtime)
        server = uvicorn.Server(uvicorn.Config(application, log_level="warning", lifespan="off"))
        threading.Thread(target=server.run, args=([listener],), name="rlhf-server", daemon=True).start()
        host, port = listener.getsockname()[:2]
        if ":" in host:  # IPv6
            host = f"[{host}]"
        announce(f"http://{host}:{port}/get_reward")
        with scorer.ready():
            while True:
                _score_what_waits(jobs, scorer, settings.batch_size)


def _listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        # The name is resolved once, so that the address that is checked is the one that is bound.
        address = socket.getaddrinfo(settings.host or None, settings.port, family, flags=socket.AI_PASSIVE)[0][4]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.token_env or settings.allow_no_token):
            raise UsageError(
                f"On {address[0]}, whoever can reach this machine could run the reward on any text. Put a token in an "
                "environment variable and name that in --token_env or, if you trust the network, give --allow_no_token."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot listen on {settings.host}:{settings.port} ({brief(error)}). Choose another host or port."
        ) from None


def _score_what_waits(jobs: SimpleQueue[Job], scorer: Scorer, batch_size: int) -> None:
    """Batches the requests that arrived during the last batch, so that none waits for a batch to fill."""
    batch = [jobs.get()]
    while not jobs.empty() and sum(len(job.cases) for job in batch) < batch_size:
        batch.append(jobs.get())
    for kind in dict.fromkeys(job.kind for job in batch):
        if same_kind := [job for job in batch if job.kind == kind and job.result.set_running_or_notify_cancel()]:
            _score(same_kind, scorer)


def _score(jobs: list[Job], scorer: Scorer) -> None:
    """Scores jobs of one kind as one batch, and sets their futures."""
    context, columns = jobs[0].kind
    try:
        scorer.check_columns(columns)
        scorer.expect_conversations(context.messages)
        for classifier in scorer.classifiers:
            classifier.expect(context.chat)
        state = TrainerState(context.global_step, context.max_steps)
        weighted_scores = iter(scorer.weighted_scores([case for job in jobs for case in job.cases], state))
    except Exception as error:
        if len(jobs) > 1:  # one client's mistake must not fail another's request
            for job in jobs:
                _score([job], scorer)
        else:
            log.warning(f"A request failed with {brief(error)}")
            jobs[0].result.set_exception(error if isinstance(error, UsageError) else TrainingError(brief(error)))
    else:
        for job in jobs:
            job.result.set_result([next(weighted_scores) for _ in job.cases])
