"""The docs say what the code does. `python -m tests.test_docs` writes docs/settings.md."""

import re

from rlhf.config import Config
from rlhf.flags import choices
from rlhf.rewards.settings import RewardEntry
from tests import tiny

DOCS = tiny.ROOT / "docs"
INTRODUCTION = """# Settings

One tree serves Python (`kl={"coef": 0.1}`), YAML (`kl: {coef: 0.1}`) and flags (`--kl.coef 0.1`). As a flag's value,
`null` unsets a setting, and a list or mapping is JSON. A relative path starts at the working directory.
"""


def table(settings):
    lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in settings.leaves():
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else "" if default in (None, [], {}) else f"`{default}`".lower()
        options = f" One of `{'`, `'.join(choices(field))}`." if choices(field) else ""
        lines.append(f"| `{name}` | {shown} | {field.description}{options} |")
    return "\n".join(lines) + "\n"


def settings_page():
    return f"{INTRODUCTION}\n{table(Config)}\n## An entry of `reward`\n\n{table(RewardEntry)}"


def test_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == settings_page()


def test_metrics_page_defines_every_metric_and_no_other():
    logged = {key for line in tiny.train(reward=[tiny.lower_case] * 2).metrics for key in line}
    documented = set(re.findall(r"^\| `([^`]+)` \|", (DOCS / "metrics.md").read_text(), re.MULTILINE))
    assert {re.sub("part/.*", "part/NAME", key.removeprefix("eval/")) for key in logged} == documented


def test_links_lead_somewhere():
    for page in [tiny.ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} → {target}"


if __name__ == "__main__":
    (DOCS / "settings.md").write_text(settings_page())
