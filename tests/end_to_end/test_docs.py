"""The docs say what the code does. `python -m tests.end_to_end.test_docs` writes docs/settings.md."""

import re

import rlhf
from rlhf.cli.flags import choices
from rlhf.config.base import MAY_CHANGE
from rlhf.config.hooks import HookEntry
from rlhf.config.rewards import RewardEntry
from rlhf.config.supervised import DpoConfig, KtoConfig, RewardConfig, SftConfig
from rlhf.config.tree import Config
from tests import dialogues, labelled, tiny

DOCS = tiny.ROOT / "docs"
INTRODUCTION = """# Settings

One tree serves Python (`kl={"coef": 0.1}`), YAML (`kl: {coef: 0.1}`) and flags (`--kl.coef 0.1`). As a flag's value,
`null` unsets a setting, and a list or mapping is JSON. A relative path starts at the working directory.

A resume may change the settings that are marked ↻. [Checkpoints](checkpoints.md#resuming) has the rules for the others.
"""


def table(settings, keep=lambda name, field: True):
    lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in (leaf for leaf in settings.leaves() if keep(*leaf)):
        default = field.get_default(call_default_factory=True)
        shown = (
            "required"
            if field.is_required()
            else ""
            if default in (None, [], {})
            else f"`{str(default).lower() if isinstance(default, bool) else default}`"
        )
        options = f" One of `{'`, `'.join(choices(field))}`." if choices(field) else ""
        mark = " ↻" if MAY_CHANGE in field.metadata else ""
        lines.append(f"| `{name}`{mark} | {shown} | {field.description}{options} |")
    return "\n".join(lines) + "\n"


def settings_page():
    entries = f"## An entry of `reward`\n\nJudges take the same, but no weight.\n\n{table(RewardEntry)}"
    entries += f"\n## An entry of the hooks, evaluators and trackers\n\n{table(HookEntry)}"
    of_train = {name: repr(field) for name, field in Config.leaves()}
    for tree in (SftConfig, DpoConfig, KtoConfig, RewardConfig):
        shared = [name for name, field in tree.leaves() if of_train.get(name) == repr(field)]
        own = table(tree, lambda name, _, shared=shared: name not in shared)
        entries += f"\n## rlhf {tree.command}\n\n{own}\nAs above: `{'`, `'.join(shared)}`.\n"
    return f"{INTRODUCTION}\n{table(Config)}\n{entries}"


def examples(*pages):
    """The classes and functions that these pages define."""
    text, names = "".join((DOCS / f"{page}.md").read_text() for page in pages), {"rlhf": rlhf, "re": re}
    for example in re.findall(r"```python\n((?:class|def) .*?)```", text, re.DOTALL):
        exec(example, names)
    return names


def test_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == settings_page()


def test_metrics_page_defines_every_metric_and_no_other():
    evaluation = {"samples": 2, "judges": tiny.lower_case, "parallel": True}
    lines = tiny.train(reward=[tiny.lower_case] * 2, evaluation=evaluation, max_staleness=1).metrics
    lines += tiny.train(
        **dialogues.settings(dialogues.WITH_TOOLS, tools=[examples("turns")["add"]], group_size=2)
    ).metrics
    logged = {re.sub(r"@\d+", "@K", re.sub("^eval/|_low$|_high$", "", key)) for line in lines for key in line}
    page = (DOCS / "metrics.md").read_text().partition("## Trackers")[0]
    documented = set(re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE))
    assert {re.sub("(part|judge)/[^/]*", r"\1/NAME", key) for key in logged} == documented


def test_the_supervised_page_defines_every_metric_of_its_trainers(model_folder):
    mixed = labelled.pairs() + labelled.thumbs()
    lines = labelled.train("train-reward", model_folder, eval_preferences=mixed).metrics
    for command in ("sft", "dpo", "kto"):
        lines += labelled.train(command, model_folder).metrics
    logged = {re.sub("^eval/|_low$|_high$", "", key) for line in lines for key in line}
    assert logged <= set(re.findall("`([^`]+)`", (DOCS / "supervised.md").read_text().rpartition("```")[2]))


def test_the_hooks_and_the_evaluator_of_the_manual_run():
    names = examples("hooks", "evaluation")
    hooks = {"callbacks": names["Questions"], "connectors": names["FirstLine"]}
    after = tiny.train(**hooks, evaluation={"evaluators": names["capitals"]}).after
    assert after["eval/capitals"] == 0 and 0 <= after["eval/questions"] <= 1


def test_the_algorithm_environment_and_dense_reward_of_the_manual_run():
    names = examples("algorithms", "turns", "rewards")
    own = {"algorithm": names["BestOfGroup"], "environment": names["Guess"], "reward": names["tidy"]}
    episodes, metrics = dialogues.rolled_out(["no<end>", "a!!b!<end>"], **own, max_turns=2, stop=[])
    assert set(map(sum, tiny.token_rewards(episodes))) == {1 - 2 * 0.5} and metrics["update/steps"] == 1
    assert metrics["reward/part/environment/success"] == 0 and metrics["reward/flat_groups"] == 1


def test_links_lead_somewhere():
    for page in [tiny.ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} → {target}"


if __name__ == "__main__":
    (DOCS / "settings.md").write_text(settings_page())
