"""`rlhf evaluate` on a reward model scores pairs or thumbs, as an evaluation of `rlhf train-reward` does."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from rlhf.commands.results_folder import LONGEST_TEXT, RESULTS, Evaluation, check_output, output_folder, write_results
from rlhf.commands.reward_lookup import ResolvedReward, is_own_reward_model, resolve_reward
from rlhf.config.commands import ROW_READING, RewardEvaluationSettings, comparison_fields, reward_only_fields
from rlhf.config.requirements import NONE, threshold_of
from rlhf.config.tree import validated
from rlhf.data.held_out import hashes
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts, ReadOptions, read_prompts
from rlhf.errors import UsageError
from rlhf.metrics import console
from rlhf.metrics.summary import prefixed, without_nan
from rlhf.reports import html, reward_evaluation
from rlhf.reports.gate import missed_threshold
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.trainable_model import THUMB_OFFSET
from rlhf.runtime.processes import Runtime
from rlhf.supervised.comparisons import Assessment, RatedTexts, assess, default_separator
from rlhf.supervised.length_bias import row_weights
from rlhf.supervised.ranking import ranking_warnings
from rlhf.supervised.ratings import rating_of
from rlhf.supervised.records import shortened

log = logging.getLogger(__name__)

SMALLEST_PROBABILITY = 1e-7  # an fp32 probability nearer to 1 than this is 1


def asks_for_a_reward_model(arguments: Mapping[str, Any]) -> bool:
    has_own_setting = any(arguments.get(name) is not None for name in reward_only_fields())
    return has_own_setting or is_own_reward_model(arguments["model"])


def evaluate_reward(arguments: Mapping[str, Any]) -> Evaluation:
    settings = _settings(arguments)
    if settings.output:
        check_output(Path(settings.output))
    runtime = Runtime(settings)
    console.show_notices(runtime.is_main, settings.progress)
    with ExitStack() as stack, runtime.failing_together():
        model = resolve_reward(settings.model, settings.checkpoint, settings.trust_remote_code, stack)
        rows, labels = _rows(settings, model)
        is_trained_on, warnings = _trained_prompts(model, rows)
        options = {} if settings.layout == "auto" else {"layout": settings.layout}
        with runtime.loading():
            classifier = Classifier(
                model.model,
                options,
                bool(default_separator(rows, labels)),
                settings.micro_batch_tokens,
                settings.trust_remote_code,
                settings.reward_device,
                runtime,
            )
        metrics, scored = _assess(classifier, rows, labels, _log_odds(classifier, model), runtime)
        metrics = without_nan(metrics | {"overlap": is_trained_on and sum(is_trained_on)})
        warnings += ranking_warnings(metrics).values()
        if "thumbs_up" in metrics and not (classifier.trained_with or classifier.gives_probability):
            warnings.append("A score above 0 counts as a thumb up, which this model may not have been trained for.")
        lines = [
            shortened(line, LONGEST_TEXT) | {"trained_on": is_trained_on and is_trained_on[line["row"]]}
            for line in scored
        ]
        output = output_folder(settings.output, runtime)
        unmet = [text for requirement in settings.require or () for text in missed_threshold(requirement, metrics)]
        passed = not unmet if settings.require else None
        verdict = reward_evaluation.headline(metrics["accuracy"], passed)
        after = prefixed("eval", metrics)
        result = Evaluation(output, model.name, None, {}, after, warnings, verdict, passed, unmet, lines)
        runtime.on_main(lambda: _write(result, settings.preferences))
    if settings.progress and runtime.is_main:
        closing = [
            *(f"warning: {text}" for text in warnings),
            verdict,
            *unmet,
            f"The worst mistakes are in {output / html.NAME}",
            f"Each row's scores are in {output / RESULTS}",
        ]
        console.print_result({}, result.after, [], closing, ["model"])
    else:
        for text in [*warnings, *unmet]:
            log.warning(text)
    return result


def _settings(arguments: Mapping[str, Any]) -> RewardEvaluationSettings:
    known = RewardEvaluationSettings.model_fields
    for name in [name for name in arguments if name not in known]:
        if name in comparison_fields("evaluate"):
            raise UsageError(f"{name} does not apply to a reward model, which is evaluated on preferences. Remove it.")
    settings = validated(RewardEvaluationSettings, arguments, "rlhf evaluate")
    settings.require = [text for text in settings.require or () if text != NONE]
    if not all(map(threshold_of, settings.require)):
        raise UsageError("A reward model has no baseline, so require takes only thresholds, as in 'accuracy >= 0.6'.")
    return settings


def _rows(settings: RewardEvaluationSettings, model: ResolvedReward) -> tuple[Prompts, Labels]:
    """New rows are read with the run's columns, but not its encoding, which would misread a UTF-8 file."""
    given = settings.model_dump(include=set(ROW_READING), exclude_unset=True)
    columns = {**model.run_settings, **given}
    labels = Labels(columns.get("answer_column"), columns.get("label_column"))
    if settings.preferences is None:
        if given:
            raise UsageError(f"{next(iter(given))} would have no effect without preferences. Give them, or remove it.")
        return model.held_out_rows(), labels
    options = ReadOptions(settings.encoding)
    rows = read_prompts(
        settings.preferences, columns.get("prompt_column"), "preferences", True, labels.preference, options
    )
    return rows, labels


def _trained_prompts(model: ResolvedReward, rows: Prompts) -> tuple[list[bool] | None, list[str]]:
    """For each row, whether the run trained on its prompt, if that can be told. Then any warning about it."""
    if not model.run_settings:
        return None, []
    try:
        trained = set(hashes(model.training_rows()))
    except UsageError as error:
        return None, [f"The rows whose prompt the run trained on cannot be counted. {error}"]
    is_trained_on = [value in trained for value in hashes(rows)]
    count = sum(is_trained_on)
    warning = f"{count} of {len(rows)} rows have a prompt that the run trained on, which may flatter the model."
    return is_trained_on, [warning] if count else []


def _log_odds(classifier: Classifier, model: ResolvedReward) -> Callable[[float], float]:
    """Turns a score into the log-odds of a thumb up."""
    if classifier.gives_probability:
        return lambda score: float(logit(np.clip(score, SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)))
    offset = classifier.trained_with.get(THUMB_OFFSET)
    if offset is None:
        offset = model.logged_offset() or classifier.trained_with.get("offset", 0.0)
    return lambda score: score + offset


def _assess(
    classifier: Classifier, rows: Prompts, labels: Labels, log_odds: Callable[[float], float], runtime: Runtime
) -> Assessment:
    """Collective."""
    texts = RatedTexts(classifier.reader, labels, classifier.model.config.get_text_config().vocab_size)
    weights = row_weights([rating_of(row, labels) for row in rows], classifier.trained_with.get("length_bias", "keep"))
    comparisons = texts.add(rows, weights, "preferences")
    share = runtime.local_share(texts, lambda text: len(text["input_ids"]))
    with classifier.weights.offload.loaded():
        scores = list(chain(*runtime.attempt(lambda: classifier.score(share))))
    if not np.isfinite(scores).all():
        raise UsageError("The reward model gives scores that are not finite. Try precision 'fp32'.")
    return assess(rows, labels, comparisons, dict(enumerate(scores)), log_odds)


def _write(result: Evaluation, preferences: Any) -> None:
    data = preferences if isinstance(preferences, str) else "Held out by its run" if preferences is None else "As given"
    notes = [*result.unmet, *result.warnings]
    write_results(result, reward_evaluation.page(result.model, data, result.verdict, result.after, notes, result.rows))
