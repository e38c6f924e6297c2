from pathlib import Path

import pytest

from rlhf.cli import flags
from rlhf.errors import UsageError
from rlhf.utils.yaml_files import parse_yaml, read_yaml


def chained(form, levels, width):
    """YAML in which each level holds `width` aliases of the level before."""
    lines = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * width)) for n in range(1, levels)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


REFUSED = {
    "lists of aliases": (chained("[{}]", 9, 9), "aliases repeat over"),
    "merges of aliases": (chained("{{<<: [{}]}}", 9, 9), "aliases repeat over"),
    "aliases of a long text": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "aliases repeat over"),
    "a long chain": (chained("[{}]", 60, 1), "over 50 levels"),
    "brackets": ("[" * 600, "over 50 levels"),
    "a cycle": ("a: 1\nb: &b {c: *b}", "line 2.*itself"),
    "a key twice": ("a: 1\nb: 2\na: 3", "line 3: 'a' appears twice"),
    "a wrong tag": ("a: !!bool perhaps", "Fix the YAML"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_yaml_that_would_cost_too_much_or_lose_a_value_is_refused(kind):
    text, message = REFUSED[kind]
    Path("run.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_yaml(Path("run.yaml"))


def test_aliases_and_merges_work():
    text = "a: &a {x: 1, y: 1}\nb: {c: &c {<<: *a, x: 2}}\nd: {<<: *c}"
    assert parse_yaml(text, "run.yaml")["d"] == {"x": 2, "y": 1}


@pytest.mark.parametrize("text", ["[" * 5000, "[" * 51 + "]" * 51], ids=["unclosed", "closed"])
def test_a_deeply_nested_flag_is_refused(text):
    with pytest.raises(UsageError, match="over 50 levels"):
        flags.parse(["--stop", text], "rlhf", "", {})
