"""`rlhf evaluate` and `rlhf generate` roll out a model and its baseline on the same prompts, and compare them."""

import logging
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlhf.commands.comparison import ComparedSet, Comparison, load_comparison
from rlhf.commands.evaluate_reward import asks_for_a_reward_model, evaluate_reward
from rlhf.commands.results_folder import LONGEST_TEXT, RESULTS, Evaluation, Row, output_folder, write_results
from rlhf.commands.suite import with_suite
from rlhf.config.base import as_list
from rlhf.config.tree import dotted
from rlhf.data.rows import Texts
from rlhf.episode import Episode
from rlhf.errors import UsageError
from rlhf.evaluation import reward_hacking
from rlhf.evaluation.pairing import Pairing, RowScores, row_scores
from rlhf.evaluation.plan import Measurement
from rlhf.metrics import console
from rlhf.metrics.findings import findings
from rlhf.metrics.regressions import without_prefix
from rlhf.metrics.summary import Metrics, mean, prefixed, strict_json
from rlhf.reports import evaluation, gate, html
from rlhf.session.health import HealthMonitor
from rlhf.session.run_logger import SHOWN
from rlhf.session.samples import sample_of
from rlhf.session.truncation import truncate_messages, truncate_value

log = logging.getLogger(__name__)


class MeasuredSet(NamedTuple):
    """The keys of its metrics have no prefix."""

    name: str
    before: Metrics
    after: Metrics
    rows: list[Row]
    warnings: list[str]  # of the text's health, and of reward hacking


def evaluate(*model_and_suite: Any, **settings: Any) -> Evaluation:
    """Measure a model, adapter, run folder or `Result` against its `baseline`. The settings are the command's flags."""
    arguments = with_suite(model_and_suite, settings)
    if asks_for_a_reward_model(arguments):
        return evaluate_reward(arguments)
    with load_comparison("evaluate", arguments) as comparison:
        options, model, baseline, sets, runtime, progress = comparison
        measured = [_measure(each, comparison) for each in sets]
        before, after = (_joined(measured, side) for side in ("before", "after"))
        results = [
            result
            for each, compared in zip(measured, sets, strict=True)
            for result in gate.set_results(each.name, each.before, each.after, compared.has_own_reward)
        ]
        requirements = options.require or []
        decision = gate.decide(results, without_prefix(after), requirements)
        found = [_of_set(each, text) for each in measured for text in findings(*_with_prefix(each))]
        of_health = [_of_set(each, text) for each in measured for text in each.warnings]
        rows = [row for each in measured for row in each.rows]
        result = Evaluation(
            output_folder(options.output, runtime),
            model,
            baseline,
            before,
            after,
            found + of_health,
            decision.headline,
            not decision.unmet if requirements else None,
            decision.unmet,
            rows,
            list(options.sets or ()),
        )
        page = partial(evaluation.page, model, baseline, decision, requirements, results, rows, of_health)
        runtime.on_main(lambda: write_results(result, page()))
    if progress and runtime.is_main:
        _print(result, measured)
    else:
        for text in [*found, *result.unmet]:
            log.warning(text)
    return result


def _measure(compared: ComparedSet, comparison: Comparison) -> MeasuredSet:
    measurements: dict[str, Measurement] = {}
    metrics: dict[str, Metrics] = {"before": {}}
    baseline_scores: RowScores = {}
    health = HealthMonitor()
    for side, (setup, runner, iteration) in compared.sides.items():
        name = comparison.baseline if side == "before" else comparison.model
        log.info(f"Evaluating {name}" + (f" on '{compared.name}'" if compared.name else ""))
        measured = measurements[side] = setup.plan.measure_in_process(runner, setup.hooks.evaluators, iteration, None)
        metrics[side] = measured.metrics(baseline_scores, setup.config.evaluation)
        if measured.trials:
            health.observe_evaluation(metrics[side], [trial.episode for trial in measured.trials])
        if side == "before":
            baseline_scores = row_scores(measured.trials, measured.names)
    after = measurements["after"]
    health.warn(dict(reward_hacking.overoptimisation(after.trials, after.names, baseline_scores, "the baseline")))
    overlap = {f"{name}/overlap": count for name, count in compared.overlap.items() if name}
    metrics["after"] |= overlap | {"overlap": sum(compared.overlap.values())}
    rows = _result_rows(compared.name, measurements, baseline_scores)
    return MeasuredSet(compared.name, metrics["before"], metrics["after"], rows, health.unwritten)


def _joined(measured: Sequence[MeasuredSet], side: str) -> Metrics:
    """A suite's sets may have different rewards, so there is no figure over all of them."""
    lines = (prefixed(f"eval/{each.name}".rstrip("/"), getattr(each, side)) for each in measured)
    return {key: value for line in lines for key, value in line.items()}


def _with_prefix(measured: MeasuredSet) -> tuple[Metrics, Metrics]:
    return prefixed("eval", measured.before), prefixed("eval", measured.after)


def _of_set(measured: MeasuredSet, text: str) -> str:
    return f"On the set '{measured.name}': {text}" if measured.name else text


def _print(result: Evaluation, measured: Sequence[MeasuredSet]) -> None:
    sides = ["before", "after"] if result.baseline else ["after"]
    for each in measured:
        paired = [row for row in each.rows if row.keys() >= set(sides)]
        samples = [[row[side]["episodes"][0] for side in sides] for row in paired[: 0 if each.name else SHOWN]]
        console.print_result({}, {}, [], [f"The set '{each.name}':"] if each.name else [])
        console.print_result(*_with_prefix(each), samples, [], result.headings)
    files = f"The report is {result.output / html.NAME}", f"Each prompt's result is in {result.output / RESULTS}"
    console.print_result({}, {}, [], [result.verdict, *result.unmet, *files])


def generate(model: Any, prompt: str | list[str] | None = None, **settings: Any) -> list[Row]:
    """For each of the first prompts, the completions `before` (if there is a baseline) and `after`."""
    if prompt is not None:
        if "prompts" in settings:
            raise UsageError("Give prompt or prompts, not both.")
        texts = Texts(as_list(prompt))
        settings = {"count": len(texts)} | settings | {"prompts": texts}
    rows: dict[tuple[str, int], Row] = {}
    with load_comparison("generate", dotted(settings) | {"model": model}) as comparison:
        for side, (_, runner, _) in comparison.sets[0].sides.items():
            for name, spec in runner.specs.items():
                for episode in runner.roll_out(0, name, range(len(spec.env)), None).episodes:
                    row = rows.setdefault((name, episode.prompt_index), {"prompt": episode.prompt})
                    row[side] = console.transcript(sample_of(episode, limit=sys.maxsize))
    return list(rows.values())


def _result_rows(suite_set: str, measurements: Mapping[str, Measurement], baseline_scores: RowScores) -> list[Row]:
    """The lines of results.jsonl: for each prompt, both sides' episodes and the gain in reward."""
    pairing = Pairing(measurements["after"].trials, "reward", baseline_scores)
    rows: dict[str, Row] = {}
    for side, measurement in measurements.items():
        episodes_by_row = defaultdict(list)
        for trial in measurement.trials:
            inner_set, prompt, episode, _ = trial
            set_name = "/".join(filter(None, (suite_set, inner_set)))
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
