"""Environments, tools and scripted turns for the tests of several turns."""

import random
from contextlib import contextmanager

import torch

import rlhf
from rlhf.inference.sampler import Turn
from tests import tiny

# In the manner of reasoning models, it rewrites every answer but the last.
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
        self.chance = random.Random(seed)
        self.left = self.chance.randint(1, 3)
        return options["prompt"] + "!" * self.chance.randint(0, 3), {}

    def step(self, text):
        self.left -= 1
        return (
            "go on"[: self.chance.randint(1, 5)],
            tiny.lower_case([text])[0],
            self.left == 0,
            False,
            {"left": self.left},
        )


def replying(*steps, first=None):
    """An environment that gives these results in turn."""

    class Replying:
        def reset(self):
            self.steps, self.heard = iter(steps), []
            Replying.last = self
            return first

        def step(self, action):
            self.heard.append(action)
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
    own = {"model": tiny.model(architecture, max_position_embeddings=2048), "tokenizer": tiny.tokenizer(template)}
    return own | {"evaluation": {"every": 0}, "iterations": 1} | overrides


def played(script=None, **overrides):
    """The first iteration's episodes and metrics. `script` is what the policy says in each turn."""
    run = tiny.trainer(**settings(callbacks=(keep := Keep()), **overrides))
    with scripted(run, script):
        metrics = next(iter(run))
    return keep.episodes, metrics


@contextmanager
def scripted(run, script):
    sampler, turns = run._parts.policy.sampler, iter(script or ())

    def say(contexts, *_, **__):
        ids = run.tokenizer.encode(next(turns))
        return [Turn(list(ids), [-5.0] * len(ids), [torch.zeros(len(ids), 32)]) for _ in contexts]

    if script:
        sampler.sample = say
    yield
    vars(sampler).pop("sample", None)


def text_of(episode):
    return tiny.tokenizer().decode(episode.tokens)
