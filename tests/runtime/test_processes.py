"""Compares one process with several CPU processes over gloo: replicated and sharded, on one machine and on two."""

import json
import os
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import transformers as tf
from safetensors.torch import load_file

from rlhf.cli import main
from tests import launching, on_processes, tiny

CASES = list(on_processes.cases(Path()))


class Layout(NamedTuple):
    config: str
    processes: int
    machines: int = 1


LAYOUTS = {
    "1 sharded": Layout("fsdp2", 1),
    "2 replicated": Layout("multi_cpu", 2),
    "2 sharded": Layout("fsdp2", 2),
    "3 replicated": Layout("multi_gpu", 3),
    "3 sharded": Layout("fsdp2", 3),
    "2 machines": Layout("multi_machine", 2, 2),
    "2 machines sharded": Layout("fsdp2", 2, 2),
}
SEVERAL = list(LAYOUTS)[1:]
# These run every case. The other layouts differ only in the launcher or the count, so they run a few.
THOROUGH = ["2 replicated", "2 sharded", "3 sharded"]
USUAL = ["2 replicated", "2 sharded"]


def on_each(layouts, *before):
    """A pytest parameter set for each layout, after the values `before`. Only the usual layouts run by default."""
    return [(pytest.param if name in USUAL else tiny.wide)(*before, name) for name in layouts]


@pytest.fixture(scope="module")
def one(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("one")
    for case in CASES:
        on_processes.run_case(models, case, folder)
    for case in on_processes.SUPERVISED:
        on_processes.run_supervised(models, case, folder)
    on_processes.measure_what_is_held(models, folder)
    on_processes.with_hooks(models, folder)
    next(iter(on_processes.trainer(models, "all", folder / "begun", checkpoint={"every": 1})))
    return folder


@pytest.fixture(scope="module")
def on(tmp_path_factory, models, one):
    """The folder with a layout's results. Each is launched once."""

    @cache
    def outcome(name):
        layout = LAYOUTS[name]
        folder = tmp_path_factory.mktemp("launch")
        shutil.copytree(one / "begun", folder / "from one")
        for earlier in ("2 sharded", "2 replicated") if layout.processes == 3 else ():
            shutil.copytree(results(earlier) / "begun", folder / f"from {earlier}")
        try:
            arguments = ("-m", "tests.on_processes", models, folder)
            with patch.dict(os.environ, FEW_CASES="" if name in THOROUGH else "1"):
                launching.run(layout.config, *arguments, processes=layout.processes, machines=layout.machines)
        except AssertionError as failure:
            return failure
        assert notes(folder, "sharded") == [layout.config == "fsdp2"] * layout.processes
        return folder

    def results(name):
        if isinstance(actual := outcome(name), AssertionError):
            raise actual
        return actual

    return results


def notes(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-?.json"))]


def assert_same_log(actual, expected):
    actual, expected = (tiny.without_times(tiny.read_lines(run / "metrics.jsonl")) for run in (actual, expected))
    # The untrained model's KL is 0 or mere rounding, and a mean of equal values has no interval.
    for line in (actual[0], expected[0]):
        line |= {key: line[key] or 0 for key in ("eval/kl/mean_low", "eval/kl/mean_high") if key in line}
    assert actual == [
        {key: value if value is None else pytest.approx(value, rel=1e-3, abs=1e-4) for key, value in line.items()}
        for line in expected
    ]


@pytest.mark.parametrize(
    "case, layout",
    [pair for case in CASES for pair in on_each(LAYOUTS if case in on_processes.FEW_CASES else THOROUGH, case)],
)
def test_pitfall_12_any_number_of_processes_do_the_same_training(one, on, layout, case):
    folders = (on(layout), one)
    actual, expected = (json.loads((folder / f"{case}.json").read_text()) for folder in folders)
    same = sum(a == b for a, b in zip(actual, expected, strict=True))
    error = tiny.relative_error(*(load_file(folder / f"{case}.safetensors") for folder in folders))
    print(f"{same} of {len(actual)} completions are identical, and the gradients' relative error is {error:.1e}")
    assert same >= 0.99 * len(actual) and error < 1e-4
    assert_same_log(*(folder / case for folder in folders))


@pytest.mark.parametrize("layout", USUAL)
@pytest.mark.parametrize("case", on_processes.SUPERVISED)
def test_the_supervised_trainers_train_the_same_on_several_processes_and_resume_exactly(one, on, layout, case):
    folders = (on(layout), one)
    error = tiny.relative_error(*(load_file(folder / f"{case}.safetensors") for folder in folders))
    print(f"The gradients' relative error is {error:.1e}")
    assert error < 1e-4 and tiny.outcome(folders[0] / case) == tiny.outcome(folders[0] / f"{case}, unbroken")
    assert_same_log(*(folder / case for folder in folders))
    if on_processes.SUPERVISED[case][0] != "train-reward":
        answers, expected = (tiny.read_lines(folder / case / "samples.jsonl") for folder in folders)
        assert len(answers) == 6 and answers == expected


@pytest.mark.parametrize("layout", on_each(["2 sharded", "3 sharded"]))
def test_each_rank_holds_only_its_shard(one, on, layout):
    (whole,) = notes(one, "held")
    count = LAYOUTS[layout].processes
    for held in notes(on(layout), "held"):
        parts = {name: held[name] / whole[name] for name in whole if not name.startswith("reductions")}
        print(parts)
        assert len(parts) == 5 and all(part == pytest.approx(1 / count, abs=0.03) for part in parts.values())


def test_sharded_gradients_are_reduced_once_in_a_step(on):
    for held in notes(on("2 sharded"), "held"):
        units = 2 + 2 + 1  # the policy's blocks, the critic's, and the root
        assert held["reductions"] == units < held["reductions in every pass"]


@pytest.mark.parametrize("layout", on_each(SEVERAL))
def test_pitfall_13_a_process_without_a_valid_episode_carries_on(on, layout):
    line = tiny.read_lines(on(layout) / "no valid episode" / "metrics.jsonl")[1]
    assert (line["reward/invalid"], line["update/steps"]) == (4, 1)


@pytest.mark.parametrize("layout", on_each(SEVERAL))
@pytest.mark.parametrize(
    "mistake, cause", [("wrong count", "scores for"), ("other settings", "their seed"), ("everywhere", "is empty")]
)
def test_pitfall_13_a_usage_error_reaches_every_rank_and_one_prints_it(on, layout, mistake, cause):
    messages, printing = zip(*notes(on(layout), mistake), strict=True)
    assert len(messages) == LAYOUTS[layout].processes and all(cause in message for message in messages)
    assert sum(printing) == 1


@pytest.mark.parametrize("layout", on_each(LAYOUTS))
def test_pitfall_10_all_processes_skip_a_step_together(on, layout):
    lines = tiny.read_lines(on(layout) / "inf" / "metrics.jsonl")
    assert [line["update/skipped"] for line in lines[1:]] == [2, 0, 0]


@pytest.mark.parametrize("layout", on_each(LAYOUTS))
@pytest.mark.parametrize("case", ["all", "lora, own critic"])
def test_bf16_trains_on_any_layout(on, layout, case):
    lines = tiny.read_lines(on(layout) / f"bf16 {case}" / "metrics.jsonl")
    assert lines[0]["eval/kl/mean"] < 0.01 and lines[-1]["eval/kl/mean"] > lines[0]["eval/kl/mean"]
    assert all(line["policy/ratio_error"] < 0.05 and line["policy/grad_norm"] > 0 for line in lines[1:])


@pytest.mark.parametrize("layout", on_each(THOROUGH))
@pytest.mark.parametrize("way", ["same trainer", "new trainer"])
def test_a_signal_to_one_rank_stops_all_within_an_update_and_nothing_is_lost(on, layout, way):
    folder = on(layout)
    stops = notes(folder, way)
    assert len(stops) == LAYOUTS[layout].processes
    assert all(status == 143 and any("-step-" in name for name in saved) for status, saved in stops)
    assert tiny.outcome(folder / way) == tiny.outcome(folder / "unbroken")


@pytest.mark.parametrize(
    "saved_on, layout",
    on_each(LAYOUTS, "one") + [pair for earlier in USUAL for pair in on_each(["3 sharded", "3 replicated"], earlier)],
)
def test_a_run_resumes_on_more_processes(one, on, saved_on, layout):
    assert_same_log(on(layout) / f"from {saved_on}", one / "all")


@pytest.mark.parametrize("layout", on_each(THOROUGH))
def test_a_run_of_several_processes_resumes_on_one(models, one, on, layout):
    run = on_processes.trainer(models, "all", shutil.copytree(on(layout) / "begun", "run"))
    assert run.iteration == 1
    assert_same_log(run.run().output, one / "all")


@pytest.mark.parametrize("layout", on_each(THOROUGH))
def test_several_processes_save_the_same_whole_model_as_one(one, on, layout):
    folders = (on(layout), one)
    actual, expected = (tf.AutoModelForCausalLM.from_pretrained(folder / "all" / "model") for folder in folders)
    assert actual.lm_head.weight is actual.transformer.wte.weight
    assert tiny.relative_error(tiny.weights(actual), tiny.weights(expected)) < 1e-3
    actual, expected = (load_file(folder / "lora" / "model" / "adapter_model.safetensors") for folder in folders)
    assert tiny.relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("layout", on_each(["2 sharded", "3 sharded"]))
def test_a_sharded_checkpoint_is_exported_by_one_process(on, layout):
    run = on(layout) / "all, own critic"
    main(["export", str(run), "--output", "exported"])
    assert (
        tiny.relative_error(*(load_file(Path(path, "model.safetensors")) for path in ("exported", run / "model"))) == 0
    )


@pytest.mark.parametrize("layout", on_each(THOROUGH))
def test_pitfall_14_evaluation_and_hooks_count_each_episode_once(on, one, layout):
    """Two sharded processes have a parallel worker, and the others evaluate by themselves."""

    def metrics(run):
        lines = tiny.without_times(tiny.read_lines(run / "metrics.jsonl"))
        return {(line["iteration"], key): value for line in lines for key, value in line.items()}

    actual = metrics(on(layout) / "hooks")
    in_tokens = metrics(on(layout) / "tokens")
    assert [actual[3, f"eval/row {row}"] for row in range(7)] == [1] * 7 and actual[3, "eval/episodes"] == 7
    assert (actual[3, "sampled"], max(actual)[0], in_tokens[1, "eval/tokens"]) == (21, 3, 61)
    assert actual == pytest.approx(metrics(one / "hooks"), abs=2e-3)
    assert in_tokens == pytest.approx(metrics(one / "tokens"), abs=2e-3)
    assert notes(on(layout), "compared")[-1] == pytest.approx(notes(one, "compared")[0], abs=2e-3)
