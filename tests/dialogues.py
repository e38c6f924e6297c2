"""Environments, tools and scripted turns for the tests of several turns."""

import random

import torch

import rlhf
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


def rolled_out(script=None, **overrides):
    """The first iteration's episodes and metrics. `script` is what the policy says in each turn."""
    run = trainer(script, callbacks=(keep := Keep()), **overrides)
    return keep.episodes, next(iter(run))


def trainer(script=None, **overrides):
    own = settings(**overrides)
    if script:
        own["engine"] = ScriptedEngine(own["model"], own["tokenizer"], script)
    return tiny.trainer(**own)


class ScriptedEngine(rlhf.Engine):
    """Each step answers all its requests with the script's next turn. `model` is the learner's own."""

    def __init__(self, model, tokenizer, script):
        self.model, self.tokenizer, self.turns, self.waiting = model, tokenizer, iter(script), {}

    def submit(self, request):
        self.waiting[request.id] = request

    def abort(self, id):
        self.waiting.pop(id, None)

    def update_weights(self, weights, version):
        self.version = version

    @torch.no_grad()
    def step(self):
        ids, completions = self.tokenizer.encode(next(self.turns)), []
        for id in list(self.waiting):
            request = self.waiting.pop(id)
            taken = ids[: request.max_tokens]
            logits = tiny.logits(self.model, request.tokens + taken)[0, len(request.tokens) - 1 : -1]
            log_probs = (logits / request.temperature).log_softmax(-1)[range(len(taken)), taken].tolist()
            completions.append(rlhf.Completion(id, taken, log_probs, "length", self.version, self.version))
        return completions


def text_of(episode):
    return tiny.tokenizer().decode(episode.tokens)
