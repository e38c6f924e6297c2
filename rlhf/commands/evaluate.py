"""`rlhf evaluate` and `rlhf generate` roll out a model and its baseline on the same prompts, and compare them."""

import logging
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rlhf.commands.comparison import load_comparison
from rlhf.commands.evaluate_reward import asks_for_a_reward_model, evaluate_reward
from rlhf.commands.results_folder import LONGEST_TEXT, Evaluation, Row, output_folder, write_results
from rlhf.episode import Episode
from rlhf.evaluation import reward_hacking
from rlhf.evaluation.pairing import Pairing, RowScores, row_scores
from rlhf.evaluation.plan import Measurement
from rlhf.metrics import console
from rlhf.metrics.findings import findings
from rlhf.metrics.summary import Metrics, mean, strict_json
from rlhf.session.health import HealthMonitor
from rlhf.session.run_logger import SHOWN
from rlhf.session.samples import sample_of
from rlhf.session.truncation import truncate_messages, truncate_value

log = logging.getLogger(__name__)


def evaluate(model: Any, **settings: Any) -> Evaluation:
    """Measure a model, adapter, run folder or `Result` against its `baseline`. The settings are the command's flags."""
    arguments = {"model": model} | settings
    if asks_for_a_reward_model(arguments):
        return evaluate_reward(arguments)
    with load_comparison("evaluate", arguments) as (options, sides):
        measurements: dict[str, Measurement] = {}
        metrics: dict[str, Metrics] = {"before": {}}
        baseline_name = None
        baseline_scores: RowScores = {}
        health = HealthMonitor(None, "")
        # The model is the last side, so after the loop these variables are its own.
        for side, (resolved, setup, runner) in sides.items():
            log.info(f"Evaluating {resolved.name}")
            iteration = resolved.saved_note("iteration", 0)
            measured = measurements[side] = setup.plan.measure_in_process(
                runner, setup.hooks.evaluators, iteration, None
            )
            side_metrics = measured.metrics(baseline_scores, setup.config.evaluation)
            metrics[side] = {f"eval/{key}": value for key, value in side_metrics.items()}
            if measured.trials:
                health.observe_evaluation(side_metrics, [trial.episode for trial in measured.trials])
            if side == "before":
                baseline_name = resolved.name
                baseline_scores = row_scores(measured.trials, measured.names)
        hacking = reward_hacking.overoptimisation(measured.trials, measured.names, baseline_scores, "the baseline")
        health.warn(dict(hacking))
        runtime = runner.spec.policy.runtime
        output = output_folder(options.output, runtime)
        before, after = metrics.values()
        found = findings(before, after)
        rows = _result_rows(measurements, baseline_scores)
        result = Evaluation(output, resolved.name, baseline_name, before, after, found + health.unwritten, rows)
        runtime.on_main(lambda: write_results(result))
    if setup.config.progress and runtime.is_main:
        paired = [row for row in rows if row.keys() >= sides.keys()]
        samples = [[row[side]["episodes"][0] for side in sides] for row in paired[:SHOWN]]
        closing = [f"Each prompt's result is in {output / 'results.jsonl'}"]
        console.print_result(before, after, samples, closing, ["baseline", "model"][-len(sides) :])
    else:
        for text in found:
            log.warning(text)
    return result


def generate(model: Any, **settings: Any) -> list[Row]:
    """For each of the first prompts, the completions `before` (if there is a baseline) and `after`."""
    rows: dict[tuple[str, int], Row] = {}
    with load_comparison("generate", {"model": model} | settings) as (_, sides):
        for side, (_, _, runner) in sides.items():
            for name, spec in runner.specs.items():
                for episode in runner.roll_out(0, name, range(len(spec.env)), None).episodes:
                    row = rows.setdefault((name, episode.prompt_index), {"prompt": episode.prompt})
                    row[side] = console.transcript(sample_of(episode, limit=sys.maxsize))
    return list(rows.values())


def _result_rows(measurements: Mapping[str, Measurement], baseline_scores: RowScores) -> list[Row]:
    """The lines of results.jsonl: for each prompt, both sides' episodes and the gain in reward."""
    pairing = Pairing(measurements["after"].trials, "reward", baseline_scores)
    rows: dict[str, Row] = {}
    for side, measurement in measurements.items():
        episodes_by_row = defaultdict(list)
        for trial in measurement.trials:
            set_name, prompt, episode, _ = trial
            if trial.row not in rows:
                cut: Any = truncate_value if isinstance(prompt.content, str) else truncate_messages
                rows[trial.row] = ({"held_out": set_name} if set_name else {}) | {
                    "row": episode.prompt_index,
                    "prompt": cut(prompt.content, LONGEST_TEXT),
                    "columns": {name: truncate_value(value, LONGEST_TEXT) for name, value in prompt.columns.items()},
                }
            episodes_by_row[trial.row].append(episode)
        for key, episodes in episodes_by_row.items():
            reward = mean(episode.score for episode in episodes if episode.score is not None)
            rows[key][side] = {"reward": reward, "episodes": list(map(_episode_details, episodes))}
    for key, row in rows.items():
        row["gain"] = pairing.now[key] - pairing.then[key] if key in pairing.now and key in pairing.then else None
    return strict_json(list(rows.values()))


def _episode_details(episode: Episode) -> Row:
    totals = {"tokens": sum(episode.is_action), "kl": sum(episode.stats.kls) if episode.stats.kls else None}
    return {"parts": {}, "judges": {}} | sample_of(episode, LONGEST_TEXT) | totals
