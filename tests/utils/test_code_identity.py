"""An edit to the user's code is noticed on a resume, and nothing else is taken for one."""

import sys
from pathlib import Path

import pytest

import rlhf
from rlhf.utils.code_identity import CodeFingerprint
from tests import tiny


def digest(source, value):
    exec(source.replace("VALUE", value), names := {"__name__": "__main__"})
    return CodeFingerprint(names["reward"]).digest


@pytest.mark.parametrize(
    "source",
    [
        "def points(c): return VALUE\ndef reward(c): return points(c)",
        "WORDS = {'a': [{VALUE}]}\ndef reward(c): return c in WORDS",
        "def reward(c, *, sign=VALUE): return sign",
        "def reward(c): return dict(aVALUE=0)",
        "def make(n): return lambda c: n\nreward = make(VALUE)",
        "class R:\n    def __call__(self, c): return VALUE\nreward = R()",
        "class A:\n    n = VALUE\nclass R(A):\n    pass\nreward = R",
        "class R:\n    def __init__(self, n): self.n = [n]\n    def score(self): pass\nreward = R(VALUE).score",
        "class R:\n    @property\n    def n(self): return VALUE\nreward = R()",
        "import functools\n@functools.cache\ndef points(c): return VALUE\ndef reward(c): return points(c)",
        "import functools\nreward = functools.partial(round, ndigits=VALUE)",
        "import torch\n@torch.no_grad()\ndef reward(c): return VALUE",
        "import re\nP = re.compile('VALUE')\ndef reward(c): return P.match(c)",
        "import numpy\nW = numpy.array([VALUE])\ndef reward(c): return W",
        "import argparse\nargs = argparse.Namespace(weight=VALUE)\ndef reward(c): return args.weight",
        "def one(): return VALUE\ndef reward(c): return globals()[c]()",
        "from reward_models.text import Regex\nreward = Regex('VALUE')",
        "import string\nT = string.Template('VALUE $c')\ndef reward(c): return T.substitute(c=c)",
        "import decimal\nW = decimal.Decimal('VALUE')\ndef reward(c): return W",
        "import numpy\nW = numpy.float32(VALUE)\ndef reward(c): return W",
        "import numpy\npoints = numpy.vectorize(lambda c: VALUE)\ndef reward(c): return points(c)",
        "import pandas\nW = pandas.Series({'a': VALUE})\ndef reward(c): return W[c]",
        "import re\nfind = re.compile('VALUE').search\ndef reward(c): return find(c)",
        "import types\nW = types.MappingProxyType({'a': VALUE})\ndef reward(c): return W[c]",
        "import collections\nW = collections.defaultdict(lambda: VALUE)\ndef reward(c): return W[c]",
        "import typing\nclass R(typing.NamedTuple):\n    def score(self): return VALUE\nreward = R().score",
        "import enum\nclass R(enum.Enum):\n    A = 1\n    def score(self): return VALUE\nreward = R.A.score",
        "import functools\nreward = functools.singledispatch(lambda c: 0)\nreward.register(str, lambda c: VALUE)",
        "def reward(c): return reward.weight\nreward.weight = VALUE",
        "def one(c): return VALUE / len(ALL)\nALL = {one}\ndef reward(c): return sum(f(c) for f in ALL)",
        "STOP_TOKEN = '#' * VALUE\ndef reward(c): return STOP_TOKEN in c",
        "SECRET_WORDS = ['banana' + 's' * VALUE]\ndef reward(c): return c in SECRET_WORDS",
        "DIGESTS = ['0a1b' * 8 + 'VALUE']\ndef reward(c): return c in DIGESTS",
        "import pathlib\n(MODEL := pathlib.Path('vVALUE')).mkdir(exist_ok=True)\ndef reward(c): return MODEL",
        "LOG = 'log-20240101-120VALUE'\ndef reward(c): return LOG",
        "S = {'a': 1, 'b': VALUE}\ndef reward(c): return S['a'] + S[c]",
        "import argparse\nargs = argparse.Namespace(a=1, b=VALUE)\ndef reward(c): return args.a + vars(args)[c]",
        "class S:\n    def b(self): return VALUE\ns = S()\ns.a = 1\ndef reward(c): return s.a + s.b()",
    ],
)
def test_an_edit_to_anything_that_a_reward_reaches_changes_its_digest(source):
    assert digest(source, "1") == digest(source, "1") != digest(source, "2")


@pytest.mark.parametrize(
    "source",
    [
        "def reward(c):\n    '''VALUE'''\n    return 0  # VALUE",
        "def other(): return VALUE\ndef reward(c): return 0",
        "SETTINGS = {'iterations': VALUE, 'weight': 1}\ndef reward(c): return SETTINGS['weight']",
        "import argparse\nargs = argparse.Namespace(num_iterations=VALUE)\ndef reward(c): return args",
        "API_KEY = 'key-VALUE'\ndef reward(c): return API_KEY",
        "import threading\nLOCK = threading.Lock()\ndef reward(c): return LOCK",
        "import torch\nW = torch.eye(2).to_sparse()\ndef reward(c): return W",
        "import argparse\nargs = argparse.Namespace(steps=VALUE, weight=1)\ndef reward(c): return args.weight",
        "class S:\n    pass\ns = S()\ns.steps, s.weight = VALUE, 1\nreward = (lambda s: lambda c: s.weight)(s)",
        "SETTINGS = {'steps': VALUE, 'weight': 1}\ndef reward(c): return SETTINGS['weight']",
        "import time\nT0 = time.time()\ndef reward(c): print(time.time() - T0)",
        "import time\nSTARTED = time.perf_counter() // 1 + 0.123456 - VALUE\ndef reward(c): print(STARTED)",
        "import time\nLOG = time.strftime('log-%Y%m%d-%H%M0VALUE.txt')\ndef reward(c): open(LOG)",
        "import os, tempfile\nWORK = tempfile.mkdtemp(dir=os.getcwd())\ndef reward(c): return WORK",
        "import os\nLOG = os.path.abspath('log')\nif VALUE > 1: open(LOG, 'w').close()\ndef reward(c): open(LOG)",
        "import pathlib\nOUT = pathlib.Path('out')\nif VALUE > 1: OUT.mkdir()\ndef reward(c): return OUT",
    ],
)
def test_an_edit_that_changes_no_score_keeps_the_digest(source):
    assert digest(source, "1") == digest(source, "2")


def test_a_project_that_knows_its_own_folder_may_be_renamed():
    def in_folder(name):
        file = Path(name, "r.py").resolve()
        exec(compile("def reward(c): return HERE", file, "exec"), names := {"HERE": file.parent})
        return CodeFingerprint(names["reward"]).digest

    assert in_folder("project") == in_folder("renamed")


FILES = {
    "algorithm": "class It(rlhf.GRPO):\n  def advantages(self, batch):\n    return SIGN * super().advantages(batch)",
    "connector": "class It(rlhf.Connector):\n    def reward(self, reward, episode):\n        return SIGN * reward",
    "judge": "def It(completions):\n    return [SIGN] * len(completions)",
    "helper": "def points(text):\n    return SIGN * len(text)",
}
REWARDS = {
    "from": "from own_helper import points\ndef score(completion):\n    return points(completion)",
    "module": "import own_helper\ndef score(completion):\n    return own_helper.points(completion)",
    "late": "def score(completion):\n    from own_helper import points\n    return points(completion)",
}


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("algorithm", {"algorithm": "own_algorithm.py:It"}),
        ("connector", {"connectors": "own_connector.py:It"}),
        ("judge", {"evaluation": {"judges": "own_judge.py:It"}}),
        *(("helper", {"reward": f"{name}_reward.py:score"}) for name in REWARDS),
    ],
)
def test_pitfall_22_a_finished_run_is_not_handed_back_after_an_edit(model_folder, monkeypatch, kind, settings):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, source in REWARDS.items():
        Path(f"{name}_reward.py").write_text(source)

    def train(sign, **more):
        Path(f"own_{kind}.py").write_text("import rlhf\n" + FILES[kind].replace("SIGN", sign))
        try:
            return tiny.train(model=model_folder, output="run", **settings | more)
        finally:
            sys.modules.pop("own_helper", None)  # as in a new process

    assert train("1").metrics == train("(1)").metrics
    with pytest.raises(rlhf.UsageError, match=r"the code.*has changed"):
        train("-1")
    assert len(train("-1", iterations=3, allow_reward_edit=True).metrics) >= 4


def test_what_a_run_itself_changes_is_no_edit_and_a_later_change_is(model_folder):
    cache, words = {}, ["a"]

    def reward(completion):
        return cache.setdefault(completion, sum(map(completion.count, words)))

    for iterations in (1, 2, 3):
        assert (
            len(tiny.train(model=model_folder, reward=reward, output="run", iterations=iterations).metrics) > iterations
        )
    words.append("b")
    with pytest.raises(rlhf.UsageError, match="has changed"):
        tiny.train(model=model_folder, reward=reward, output="run", iterations=4)
