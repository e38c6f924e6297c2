"""Play the same episodes with a model and its baseline, and say how they differ."""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.commands.comparison import compared
from rlhf.episode import Episode, Prompt
from rlhf.evaluation import reward_hacking
from rlhf.evaluation.pairing import Pairing, RowScores, row_scores
from rlhf.evaluation.plan import Measurement
from rlhf.metrics import console
from rlhf.metrics.regressions import regressions, without_prefix
from rlhf.metrics.summary import Metrics, mean, strict_json
from rlhf.session.health import HealthMonitor
from rlhf.session.run_folder import fresh_output, json_lines
from rlhf.session.run_logger import SHOWN
from rlhf.session.samples import sample_of
from rlhf.session.truncation import cut_messages, cut_value
from rlhf.storage import disk

log = logging.getLogger(__name__)

Row = dict[str, Any]

LONGEST_TEXT = 100_000  # characters of a prompt, a column or an episode's text in results.jsonl


@dataclass(frozen=True)
class Evaluation:
    output: Path  # it holds summary.json and results.jsonl
    model: str
    baseline: str | None
    before: Metrics  # the baseline's `eval/` metrics; empty without one
    after: Metrics  # the model's
    warnings: list[str]
    rows: list[Row] = field(repr=False)  # the lines of results.jsonl

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"} | {"output": str(self.output)}


def evaluate(model: Any, **settings: Any) -> Evaluation:
    """Measure a model, adapter, run folder or `Result` against its `baseline`. The settings are the command's flags."""
    with compared("evaluate", {"model": model} | settings) as (own, sides):
        found: dict[str, Measurement] = {}
        for name, (subject, setup, runner) in sides.items():
            log.info(f"Evaluating {subject.name}")
            found[name] = setup.plan.measure_in_process(
                runner, setup.hooks.evaluators, subject.noted("iteration", 0), None
            )
        _, setup, runner = sides["after"]
        after, runtime, health = found["after"], runner.spec.policy.runtime, HealthMonitor(None, "")
        baseline = row_scores(found["before"].trials, after.names) if "before" in found else {}
        lines: dict[str, Metrics] = {"before": {}}
        for name, measurement in found.items():
            figures = measurement.metrics(baseline if name == "after" else {}, setup.config.evaluation)
            lines[name] = {f"eval/{key}": value for key, value in figures.items()}
            if measurement.trials:
                health.observe_evaluation(figures, [trial.episode for trial in measurement.trials])
        health.warn(dict(reward_hacking.overoptimisation(after.trials, after.names, baseline, "the baseline")))
        output = Path(own.output or runtime.on_main(lambda: fresh_output("evaluations"))).resolve()
        names = sides["after"].subject.name, sides["before"].subject.name if "before" in sides else None
        fallen = [fall.text for fall in regressions(without_prefix(lines["before"]), without_prefix(lines["after"]))]
        rows = _rows(found, baseline)
        result = Evaluation(output, *names, lines["before"], lines["after"], fallen + health.unwritten, rows)
        runtime.on_main(lambda: _write(result))
    if setup.config.progress and runtime.is_main:
        both = [row for row in result.rows if row.keys() >= found.keys()]
        pairs = [[row[name]["episodes"][0] for name in found] for row in both[:SHOWN]]
        closing = [f"Each prompt's result is in {output / 'results.jsonl'}"]
        console.print_result(result.before, result.after, pairs, closing, ["baseline", "model"][-len(found) :])
    else:
        for text in fallen:
            log.warning(text)
    return result


def generate(model: Any, **settings: Any) -> list[Row]:
    """For each of the first prompts, the completions `before` (if there is a baseline) and `after`."""
    rows: dict[tuple[str, int], Row] = {}
    with compared("generate", {"model": model} | settings) as (_, sides):
        for side, (_, _, runner) in sides.items():
            for name, spec in runner.specs.items():
                for episode in runner.roll_out(0, name, range(len(spec.env)), None).episodes:
                    row = rows.setdefault((name, episode.prompt_index), {"prompt": episode.prompt})
                    row[side] = console.transcript(sample_of(episode, limit=sys.maxsize))
    return list(rows.values())


def _rows(found: Mapping[str, Measurement], baseline: RowScores) -> list[Row]:
    rows: dict[str, Row] = {}
    for side, measurement in found.items():
        by_row = defaultdict(list)
        for trial in measurement.trials:
            by_row[trial.row].append(trial)
        for key, trials in by_row.items():
            name, prompt, episode, _ = trials[0]
            row: Row = {"held_out": name} if name else {}
            rows.setdefault(key, row | {"row": episode.prompt_index} | _as_given(prompt))
            reward = mean(trial.episode.score for trial in trials if trial.episode.score is not None)
            rows[key][side] = {"reward": reward, "episodes": [_details(trial.episode) for trial in trials]}
    pairing = Pairing(found["after"].trials, "reward", baseline)
    for key, row in rows.items():
        row["gain"] = pairing.now[key] - pairing.then[key] if key in pairing.now and key in pairing.then else None
    return strict_json(list(rows.values()))


def _as_given(prompt: Prompt) -> Row:
    content = prompt.content
    shown = cut_value(content, LONGEST_TEXT) if isinstance(content, str) else cut_messages(content, LONGEST_TEXT)
    columns = {name: cut_value(value, LONGEST_TEXT) for name, value in prompt.columns.items()}
    return {"prompt": shown, "columns": columns}


def _details(episode: Episode) -> Row:
    figures = {"tokens": sum(episode.is_action), "kl": sum(episode.stats.kls) if episode.stats.kls else None}
    return {"parts": {}, "judges": {}} | sample_of(episode, LONGEST_TEXT) | figures


def _write(result: Evaluation) -> None:
    with disk.atomically(result.output) as draft:
        draft.mkdir(parents=True)
        (draft / "summary.json").write_text(json.dumps(result.summary(), indent=1), encoding="utf-8")
        (draft / "results.jsonl").write_text(json_lines(result.rows), encoding="utf-8")
