"""Environments, tools and scripted turns for the multi-turn tests."""

import random
from collections import defaultdict

import torch

import rlhf
from tests import tiny

# As those of reasoning models do, this template rewrites every answer but the last.
REWRITING = (
    "{% for m in messages %}{{ m.role }}:"
    "{{ 'gone' if m.role == 'assistant' and messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list"
    " else m.content }}<end>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Chatter:
    """One to three turns, with replies of unequal length. Each turn is paid for its lower-case letters."""

    def reset(self, seed, options):
        self.rng = random.Random(seed)
        self.left = self.rng.randint(1, 3)
        return options["prompt"] + "!" * self.rng.randint(0, 3), {}

    def step(self, text):
        self.left -= 1
        return (
            "go on"[: self.rng.randint(1, 5)],
            tiny.lower_case([text])[0],
            self.left == 0,
            False,
            {"left": self.left},
        )


def replying(*steps, first=None):
    """An environment that gives these results in turn."""

    class Replying:
        def reset(self):
            self.steps = iter(steps)
            self.actions = []
            Replying.last = self
            return first

        def step(self, action):
            self.actions.append(action)
            return next(self.steps)

    return Replying


def going(reply, reward=None):
    return reply, reward, False, False, {}


def ending(reward, reply=None):
    return reply, reward, True, False, {}


class Keep(rlhf.Callback):
    def __init__(self):
        self.episodes = []

    def on_episode_end(self, run, episode):
        if not run.evaluating:
            self.episodes.append(episode)


def settings(template=tiny.TEMPLATE, architecture="llama", **overrides):
    merged = {"model": tiny.model(architecture, max_position_embeddings=2048), "tokenizer": tiny.tokenizer(template)}
    return merged | {"evaluation": {"every": 0}, "iterations": 1} | overrides


def rolled_out(script=None, **overrides):
    """The first iteration's episodes and metrics. `script` is what the policy says in each turn."""
    keep = Keep()
    run = trainer(script, callbacks=keep, **overrides)
    return keep.episodes, next(iter(run))


def trainer(script=None, **overrides):
    merged = settings(**overrides)
    if script:
        merged["engine"] = ScriptedEngine(merged["model"], merged["tokenizer"], script)
    return tiny.trainer(**merged)


class ScriptedEngine(rlhf.Engine):
    """It answers each request id with the script's turns, in order. `model` is the one that is trained."""

    def __init__(self, model, tokenizer, script):
        self.model = model
        self.tokenizer = tokenizer
        self.turns = defaultdict(lambda: iter(script))
        self.waiting = {}

    def submit(self, request):
        self.waiting[request.id] = request

    def abort(self, id):
        self.waiting.pop(id, None)

    def update_weights(self, weights, version):
        self.version = version

    @torch.no_grad()
    def step(self):
        completions = []
        for id in list(self.waiting):
            request = self.waiting.pop(id)
            taken = self.tokenizer.encode(next(self.turns[id]))[: request.max_tokens]
            logits = tiny.logits(self.model, request.tokens + taken)[0, len(request.tokens) - 1 : -1]
            log_probs = (logits / request.temperature).log_softmax(-1)[range(len(taken)), taken].tolist()
            completions.append(rlhf.Completion(id, taken, log_probs, "length", self.version, self.version))
        return completions


def text_of(episode):
    return tiny.tokenizer().decode(episode.tokens)
