"""This writes the report of one or more runs, as one self-contained HTML file."""

import base64
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from rlhf.errors import UsageError, brief
from rlhf.metrics.console import printable
from rlhf.reports import charts, comparability, mistakes, samples
from rlhf.reports.lineage import lineage_of, whose_before
from rlhf.reports.run import StoredRun, read
from rlhf.reports.verdict import verdict_of

NAME = "report.html"
SIGNATURE = b'<meta name="generator" content="rlhf">'
STATES = {
    "finished": "Finished after iteration {last}",
    "running": "Running, at iteration {last}{of}. Reload for more",
    "stopped": "Stopped after iteration {last}{of}",
    "unfinished": "Still running or stopped, at iteration {last}{of}",
}


def report(folders: Sequence[Path], output: Path | None) -> Path:
    """Does the work of `rlhf report`, and returns the file that it wrote."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    runs = [read(folder) for folder in folders]
    names = Counter(run.name for run in runs)
    for index, folder in enumerate(folders):
        if names[runs[index].name] > 1:  # runs of one name are told apart by their paths
            runs[index] = replace(runs[index], name=str(folder))
    output = output or (Path(NAME) if len(folders) > 1 else folders[0] / NAME)
    try:
        if output.exists() and (not output.is_file() or SIGNATURE not in output.read_bytes()[:1000]):
            raise UsageError(f"'{output}' exists, and is no report. Give --output another file.")
        output.parent.mkdir(parents=True, exist_ok=True)
        write(runs, output)
    except OSError as error:
        raise UsageError(f"Cannot write '{output}' ({brief(error)}). Give --output another file.") from None
    return output


def write(runs: Sequence[StoredRun], path: Path) -> None:
    """Writes atomically, so that a browser never sees half a page, even if a run and `rlhf report` write at once."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.write_bytes(page(runs))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def page(runs: Sequence[StoredRun]) -> bytes:
    sections = charts.sections(runs)
    scripts = _scripts()
    shown = {
        "runs": [printable(run.name) for run in runs],
        "charts": [chart for section in sections.values() for chart in section],
        "held_out": samples.held_out_rows(runs),
        "training": samples.training_rows(runs),
        "failures": samples.failures(runs),
    }
    settings = {
        name: [_setting_text(run.settings[name]) if name in run.settings else "" for run in runs]
        for name in dict.fromkeys(name for run in runs for name in run.settings)
    }
    body = render(
        "report.html",
        title=", ".join(run.name for run in runs),
        runs=[
            {
                "name": run.name,
                "about": _about(run),
                "verdict": verdict_of(run),
                "lineage": (lineage := lineage_of(run)),
                "whose_before": whose_before(lineage),
                "mistakes": mistakes.of_last_evaluation(run),
            }
            for run in runs
        ],
        has_rewards=any(run.command == "train" for run in runs),
        sections=sections,
        unlike=comparability.notices(runs),
        shown=shown,
        differences={name: row for name, row in settings.items() if len(set(row)) > 1 and name != "output"},
        settings=settings,
        invalid=sum(sum(run.series(key).values()) for run in runs for key in ("reward/invalid", "eval/reward/invalid")),
        allowed_scripts=" ".join(digest for _, digest in scripts),
    )
    inline = (b"<script>" + script + b"</script>" for script, _ in scripts)
    return b"".join([body, *inline, b"</body></html>"])


def render(template: str, allowed_scripts: str = "'none'", **values: Any) -> bytes:
    written = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    text = _environment().get_template(template).render(allowed_scripts=allowed_scripts, written=written, **values)
    return text.encode(errors="backslashreplace")


def _about(run: StoredRun) -> list[str]:
    method = _setting_text(run.settings.get("algorithm", run.command))
    of_total = f" of {run.settings['iterations']}" if "iterations" in run.settings else ""
    return [_setting_text(run.settings.get("model")), method, STATES[run.state].format(last=run.last, of=of_total)]


def _setting_text(value: Any) -> str:
    if isinstance(value, list) and value:
        return ", ".join(map(_setting_text, value))
    if isinstance(value, dict) and "spec" in value:
        options = [
            f"{key}: {_setting_text(option)}"
            for key, option in value.items()
            if key != "spec" and option not in (None, {})
        ]
        spec = _setting_text(value["spec"])
        return f"{spec} ({', '.join(options)})" if options else spec
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("rlhf.reports", "page"), autoescape=True)
    environment.filters["printable"] = printable
    return environment


@cache
def _scripts() -> list[tuple[bytes, str]]:
    """Each script with its digest. The page's security policy lets no other script run."""
    sources = (files("plotly") / "package_data/plotly.min.js", files("rlhf.reports") / "page/report.js")
    scripts = [source.read_bytes().replace(b"\r\n", b"\n") for source in sources]  # as a browser hashes them
    return [(script, f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'") for script in scripts]
