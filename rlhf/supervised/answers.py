"""Samples a language model's answers to a few held-out prompts, which the report shows before and after training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice

from rlhf.chat.completions import CompletionDecoder
from rlhf.config.supervised import LanguageModelConfig
from rlhf.config.tree import Config
from rlhf.data.held_out import unique_prompts
from rlhf.data.prompts import Prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.errors import brief
from rlhf.inference.engine import Completion, Request
from rlhf.inference.local_engine import LocalEngine
from rlhf.models import pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.network import Network
from rlhf.models.parity_checks import probe_tokens
from rlhf.models.policy import Policy
from rlhf.runtime.processes import Runtime
from rlhf.session.samples import Sample
from rlhf.supervised.records import shortened
from rlhf.utils.seeding import Stream

log = logging.getLogger(__name__)

TEMPERATURE = 0.7  # at 1, a small model rambles, and that would look like the training's doing


class _LoadedPolicy(Policy):
    """What the engine needs of a model that is being trained. Its weights are gathered, so nothing is collective."""

    def __init__(self, network: Network, source: ModelSource, runtime: Runtime) -> None:
        self.network = network
        self.runtime = runtime
        self.tokenizer = source.tokenizer
        self.probe = probe_tokens(source)


class AnswerSampler:
    """Samples once. Its engine is gone afterwards, so the training has all of the memory."""

    def __init__(
        self,
        config: LanguageModelConfig,
        source: ModelSource,
        encoder: PromptEncoder,
        stop_ids: Sequence[int],
        runtime: Runtime,
    ) -> None:
        self._config = config
        self._source = source
        self._encoder = encoder
        self._stop_ids = frozenset([*stop_ids, *source.stop_ids()])
        self._runtime = runtime
        self._failures: list[str] = []

    def sample(self, network: Network, held_out: Prompts) -> list[Sample]:
        """Collective. Any sharded weights must be gathered."""
        runtime = self._runtime
        prompts = unique_prompts(held_out)
        engine = None
        with ExitStack() as stack:
            # The engine's checks change the weights for a moment, so they are outside the work that can be cancelled.
            with self._noting_failure():
                shown = list(islice(self._requests(prompts), self._config.evaluation.shown_prompts))
                if requests := runtime.local_share(shown, lambda request: request.max_tokens):
                    settings = Config.model_construct(micro_batch_tokens=self._config.micro_batch_tokens)
                    policy = _LoadedPolicy(network, self._source, runtime)
                    engine = stack.enter_context(closing(LocalEngine(policy, settings)))

            def local_samples() -> list[Sample]:
                with self._noting_failure():
                    return list(self._answers(engine, requests, prompts)) if engine else []
                return []

            samples = list(chain(*runtime.attempt(local_samples)))
        if failures := list(chain(*runtime.gather(lambda: self._failures))):
            log.warning(f"Sampling answers for the report failed ({failures[0]}). The training is not affected.")
        return samples

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A lack of memory after the last step must cost the samples, and not the trained model."""
        try:
            yield
        except Exception as error:
            self._failures.append(brief(error))

    def _requests(self, prompts: Prompts) -> Iterator[Request]:
        """One for each prompt that leaves room for an answer. Its noise is the same at any iteration, on any rank."""
        config = self._config
        limits = [config.max_length, self._source.context_length]
        switch = pretrained.longrope_switch(self._source.config)
        for number, prompt in enumerate(prompts):
            tokens = self._encoder.encode(prompt)
            ends = filter(None, [*limits, switch if switch and len(tokens) <= switch else None])
            room = min([config.evaluation.max_new_tokens, *(end - len(tokens) for end in ends)])
            if room > 0:
                seed_key = (config.seed, int(Stream.EVALUATION), number)
                yield Request(number, tokens, room, temperature=TEMPERATURE, seed_key=seed_key, stop_ids=self._stop_ids)

    def _answers(self, engine: LocalEngine, requests: Sequence[Request], prompts: Prompts) -> Iterator[Sample]:
        completions: dict[int, Completion] = {}
        with engine.awake():
            for request in requests:
                engine.submit(request)
            while len(completions) < len(requests):
                completions |= {completion.id: completion for completion in engine.step()}
        encoder = self._encoder
        decoder = CompletionDecoder(encoder.markup, encoder.renderer.syntax if encoder.chat else None)
        for request in requests:
            completion = completions[request.id]
            ending = completion.finish_reason
            text = decoder.text_after(request.tokens, completion.tokens[: -1 if ending == "stop_token" else None])
            yield shortened({"prompt": prompts[request.id].content, "completion": text, "ending": ending})
