"""Play the same episodes with a model and its baseline, and say how they differ."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.comparison.sides import compared
from rlhf.episode import Episode, Failure
from rlhf.evaluation import verdicts
from rlhf.evaluation.figures import row_scores
from rlhf.evaluation.measuring import Measurement
from rlhf.metrics import console
from rlhf.metrics.summary import Metrics, mean, strict_json
from rlhf.training import disk
from rlhf.training.health import Health
from rlhf.training.journal import SHOWN
from rlhf.training.run_folder import fresh_output, json_lines
from rlhf.training.samples import sample_of

log = logging.getLogger(__name__)

Row = dict[str, Any]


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
        for name, (subject, stage, player) in sides.items():
            log.info(f"Evaluating {subject.name}")
            found[name] = stage.plan.measure_here(player, stage.hooks.evaluators, subject.noted("iteration", 0), None)
        _, stage, player = sides["after"]
        after, runtime, health = found["after"], player.game.actor.runtime, Health(None, "")
        baseline = row_scores(found["before"].trials, after.names) if "before" in found else {}
        lines: dict[str, Metrics] = {"before": {}}
        for name, measurement in found.items():
            figures = measurement.metrics(baseline if name == "after" else {}, stage.config.evaluation)
            lines[name] = {f"eval/{key}": value for key, value in figures.items()}
            if measurement.trials:
                health.observe_evaluation(figures, [trial.episode for trial in measurement.trials])
        health.warn(dict(verdicts.overoptimisation(after.trials, after.names, baseline, "the baseline")))
        output = Path(own.output or runtime.on_main(lambda: fresh_output("evaluations"))).resolve()
        names = sides["after"].subject.name, sides["before"].subject.name if "before" in sides else None
        result = Evaluation(output, *names, lines["before"], lines["after"], health.unwritten, _rows(found))
        runtime.on_main(lambda: _write(result))
    if stage.config.progress and runtime.is_main:
        both = [row for row in result.rows if row.keys() >= found.keys()]
        pairs = [[row[name]["episodes"][0] for name in found] for row in both[:SHOWN]]
        closing = [f"Each prompt's result is in {output / 'results.jsonl'}"]
        console.print_result(result.before, result.after, pairs, closing, ["baseline", "model"][-len(found) :])
    return result


def generate(model: Any, **settings: Any) -> list[Row]:
    """For each of the first prompts, the completions `before` (if there is a baseline) and `after`."""
    rows: dict[tuple[str, int], Row] = {}
    with compared("generate", {"model": model} | settings) as (_, sides):
        for side, (_, _, player) in sides.items():
            for name, game in player.games.items():
                for episode in player.play(0, name, range(len(game.env)), None).episodes:
                    row = rows.setdefault((name, episode.prompt_index), {"prompt": episode.prompt})
                    row[side] = console.transcript(sample_of(episode))
    return list(rows.values())


def _rows(found: Mapping[str, Measurement]) -> list[Row]:
    rows: dict[str, Row] = {}
    for side, measurement in found.items():
        by_row = defaultdict(list)
        for trial in measurement.trials:
            by_row[trial.row].append(trial)
        for key, trials in by_row.items():
            name, prompt, episode, _ = trials[0]
            row: Row = {"held_out": name} if name else {}
            rows.setdefault(
                key, row | {"row": episode.prompt_index, "prompt": prompt.content, "columns": prompt.columns}
            )
            reward = mean(trial.episode.score for trial in trials if trial.episode.score is not None)
            rows[key][side] = {"reward": reward, "episodes": [_details(trial.episode) for trial in trials]}
    for row in rows.values():
        before, after = (row.get(side, {}).get("reward") for side in ("before", "after"))
        row["gain"] = None if before is None or after is None else after - before
    return strict_json(list(rows.values()))


def _details(episode: Episode) -> Row:
    judged = {name: None if isinstance(score, Failure) else score for name, score in episode.judged.items()}
    figures = {"tokens": sum(episode.is_action), "kl": sum(episode.kls) if episode.kls else None}
    return sample_of(episode) | figures | {"parts": episode.parts, "judges": judged}


def _write(result: Evaluation) -> None:
    with disk.atomically(result.output) as draft:
        draft.mkdir(parents=True)
        (draft / "summary.json").write_text(json.dumps(result.summary(), indent=1), encoding="utf-8")
        (draft / "results.jsonl").write_text(json_lines(result.rows), encoding="utf-8")
