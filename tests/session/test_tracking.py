import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from accelerate.tracking import GeneralTracker
from hypothesis import given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.runtime.trackers import Tracker
from tests import labelled, launching, tiny


class Recorder(GeneralTracker):
    name, requires_logging_directory, tracker = "recorder", False, None

    def __init__(self):
        self.lines, self.tables, self.settings, self.finished = [], [], None, False

    def store_init_configuration(self, values):
        self.settings = values

    def log(self, values, step=None):
        self.lines.append({"iteration": step} | values)

    def log_table(self, name, columns, data, step):
        self.tables.append((step, [dict(zip(columns, row, strict=True)) for row in data]))

    def finish(self):
        self.finished = True


def without_nulls(lines):
    return [{key: value for key, value in line.items() if value is not None} for line in lines]


def test_a_tracker_gets_the_lines_the_samples_and_no_keywords():
    reward = {"spec": lambda completions, key: tiny.lower_case(completions), "kwargs": {"key": "secret"}}
    result = tiny.train(report_to=(recorder := Recorder()), reward=reward)
    assert recorder.lines == without_nulls(result.metrics) and recorder.finished
    assert [(step, rows[-1]["prompt"]) for step, rows in recorder.tables] == [(0, "of training"), (2, "of training")]
    assert recorder.settings["kl.coef"] == 0.05 and "secret" not in str(recorder.settings)


ODD = st.sampled_from([math.nan, math.inf, -math.inf, None, np.float32("nan"), np.array(np.inf), 10**400, 1e308, 2.5])


@settings(max_examples=8)
@given(evaluated=ODD, reduced=ODD, logged=st.lists(ODD, max_size=3))
def test_pitfall_14_no_tracker_receives_a_nan(evaluated, reduced, logged):
    class Logs(rlhf.Callback):
        def on_iteration_end(self, run, metrics):
            json.dumps(dict(metrics), allow_nan=False)
            run.log("sum", logged, "sum")
            for name in ("own", "parts", "raises"):
                run.log(name, 1, name)

    own = {"own": lambda _: reduced, "parts": lambda _: {"a": reduced}, "raises": lambda _: 1 / 0}
    result = tiny.train(
        iterations=1,
        report_to=(recorder := Recorder()),
        callbacks=Logs,
        reducers=own,
        evaluation={"evaluators": lambda _: {"odd": evaluated, "deep": {"er": evaluated}}},
    )
    assert all(math.isfinite(value) for line in recorder.lines for value in line.values())
    last = tiny.read_lines(result.output / "metrics.jsonl")[-1]
    plain = [value if isinstance(value, float) and value in (1e308, 2.5) else None for value in (evaluated, reduced)]
    assert [last[key] for key in ("eval/odd", "own", "eval/deep/er", "parts/a", "raises")] == [*plain, *plain, None]


@pytest.mark.parametrize("method", ["start", "store_init_configuration", "log", "log_table", "finish"])
def test_a_failing_tracker_never_ends_a_run(method, caplog):
    broken, sound = Recorder(), Recorder()
    setattr(broken, method, lambda *_, **__: sys.exit("no quota"))
    result = tiny.train(report_to=[broken, sound], iterations=7)
    assert sound.lines == without_nulls(result.metrics) and (result.output / "model").is_dir()
    assert sum("Recorder failed with SystemExit: no quota" in message for message in caplog.messages) == 1


def test_a_stuck_tracker_does_not_stall_the_run(monkeypatch, caplog):
    stuck, release = Recorder(), threading.Event()
    stuck.log = lambda *_, **__: release.wait()
    monkeypatch.setattr("rlhf.session.tracking.CLOSE_TIMEOUT", 0.1)
    assert len(tiny.train(report_to=stuck).metrics) == 3 and "does not answer" in caplog.text
    release.set()


def test_an_unknown_tracker_is_refused():
    with pytest.raises(rlhf.UsageError, match="Did you mean 'tensorboard'"):
        tiny.trainer(report_to="tensorbord")


@pytest.fixture
def statuses(monkeypatch):
    told = []
    monkeypatch.setattr(Tracker, "finish", lambda _, status: told.append(status))
    return told


@pytest.mark.parametrize("command", ["train", "sft", "train-reward"])
def test_a_tracker_learns_how_the_run_ended(command, models, statuses, monkeypatch):
    def begun():
        if command == "train":
            run = iter(tiny.trainer(report_to=Recorder(), iterations=2))
        else:
            run = iter(
                labelled.loop(command, models / ("llama" if command == "sft" else "reward"), report_to=Recorder())
            )
        next(run)
        return run

    try:
        raise KeyError("an error that the caller is handling is not the run's")
    except KeyError:
        list(begun())
    begun().close()
    for step, error in ((lambda *_: 1 / 0, ZeroDivisionError), (lambda *_: sys.exit(128 + signal.SIGTERM), SystemExit)):
        run = begun()
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr("rlhf.optim.optimizer.Optimizer.step", step)
            next(run)
    assert statuses == ["FINISHED", "KILLED", "FAILED", "KILLED"]


def test_a_break_after_the_last_iteration_is_reported_as_finished(statuses):
    next(iter(tiny.trainer(report_to=Recorder(), iterations=1)))
    assert statuses == ["FINISHED"]


@pytest.fixture
def mlflow(monkeypatch):
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{Path.cwd()}/store.db"}
    monkeypatch.setattr(os, "environ", os.environ | OFFLINE | store)
    import mlflow

    return mlflow


def test_mlflow_obeys_its_variables_and_a_copied_folder_gets_its_own_run(mlflow, model_folder, monkeypatch):
    client = mlflow.MlflowClient()
    os.environ["MLFLOW_EXPERIMENT_ID"] = experiment = client.create_experiment("mine")
    settings = {"model": model_folder, "report_to": "mlflow", "evaluation.every": 0}

    def runs():
        found = {}
        for info in (run.info for run in client.search_runs([experiment])):
            steps = sorted(point.step for point in client.get_metric_history(info.run_id, "reward/mean"))
            assert found.setdefault(info.run_name, (info.status, steps)) == (info.status, steps)
        return found

    tiny.train(output="run", iterations=1, **settings)
    note = Path("run/.mlflow.json")
    note.write_text(json.dumps(json.loads(note.read_text())["id"]))  # as an older version wrote it
    tiny.train(output=shutil.copytree("run", "older copy"), iterations=2, **settings)
    tiny.train(output="run", iterations=2, **settings)
    tiny.train(output=shutil.copytree("run", "copy"), iterations=3, **settings)
    expected = {"run": ("FINISHED", [1, 2]), "older copy": ("FINISHED", [1, 2]), "copy": ("FINISHED", [1, 2, 3])}
    assert runs() == expected

    client.delete_run(json.loads(note.read_text())["id"])
    tiny.train(output="run", iterations=3, **settings)
    with monkeypatch.context() as patch, pytest.raises(rlhf.UsageError):  # before it has logged another line
        patch.setattr("rlhf.rewards.scorer.Scorer.score", Mock(side_effect=rlhf.UsageError("a wrong count")))
        tiny.train(output="run", iterations=4, **settings)
    os.environ["MLFLOW_RUN_ID"] = client.create_run(experiment, run_name="given").info.run_id
    tiny.train(output="other", iterations=1, **settings)
    assert runs() == expected | {"run": ("FAILED", [1, 2, 3]), "given": ("FINISHED", [1])}
    assert client.get_experiment_by_name("rlhf") is None


def test_wandb_obeys_its_variables_and_learns_of_a_crash(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "init", init := Mock(return_value=Mock(id="given")))
    monkeypatch.setattr(wandb, "config", Mock())
    for name in ("PROJECT", "NAME", "DIR", "RUN_ID", "RESUME"):
        monkeypatch.setenv(f"WANDB_{name}", "given")
    run = iter(tiny.trainer(report_to={"spec": "wandb", "kwargs": {"name": "mine"}}, **{"evaluation.every": 0}))
    next(run)
    with pytest.raises(KeyError):
        run.throw(KeyError())
    arguments = {key: value for key, value in init.call_args.kwargs.items() if key != "settings" and value}
    assert arguments == {"name": "mine"}  # any other would override its variable
    init.return_value.finish.assert_called_once_with(exit_code=1)


TRACKED = """
import sys
from tests import tiny
sys.argv += ["--reward", "{kwargs: {key: sk-" + "planted}}"]
settings = dict(model=tiny.save("base", tiny.model()), output="run", iterations=4, checkpoint={"every": 2})
settings |= dict(report_to=["tensorboard", "wandb", "mlflow"], evaluation={"every": 2, "samples": 2, "by": "topic"})
settings["eval_prompts"] = [{"prompt": "<b>held</b>", "topic": "a&b"}, {"prompt": "out", "topic": ".."}]
next(line for line in tiny.trainer(**settings) if line["iteration"] == 3)
tiny.train(**settings)
"""
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A run that was resumed, and so logged its third iteration twice."""
    folder = tmp_path_factory.mktemp("tracked")
    homes = {f"WANDB_{name}_DIR": str(folder / name) for name in ("CACHE", "CONFIG", "DATA")}
    variables = launching.environment(**OFFLINE, **homes, MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db")
    done = subprocess.run([sys.executable, "-c", TRACKED], cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "failed with" not in done.stderr, done.stderr
    return folder


def by_key(folder):
    series = {}
    for line in without_nulls(tiny.read_lines(folder / "run" / "metrics.jsonl")):
        for key in line.keys() - {"iteration"}:
            series.setdefault(key, {})[line["iteration"]] = line[key]
    assert list(series["reward/mean"]) == [1, 2, 3, 4] and list(series["eval/pass@2"]) == [0, 2, 4]
    return series


def test_no_tracker_stores_the_command_line(tracked):
    assert not [path for path in tracked.rglob("*") if path.is_file() and b"sk-planted" in path.read_bytes()]


def test_tensorboard_stores_the_logged_metrics(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tracked / "run" / "tensorboard")).Reload()
    for key, expected in by_key(tracked).items():
        assert [event.step for event in events.Scalars(key)] == list(expected)
        assert [event.value for event in events.Scalars(key)] == pytest.approx(list(expected.values()), rel=1e-6)
    assert b"\n    prompt: <b>held</b>" in events.Tensors("samples/text_summary")[-1].tensor_proto.string_val[0]
    assert events.Tensors("status/text_summary")[-1].tensor_proto.string_val == [b"FINISHED"]


def test_mlflow_stores_the_logged_metrics(tracked, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | OFFLINE)
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{tracked}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("rlhf").experiment_id])
    for key, expected in by_key(tracked).items():
        name = key.replace("@", "_at_").replace("&", "_").replace("..", "_")
        history = sorted(client.get_metric_history(run.info.run_id, name), key=lambda point: point.timestamp)
        assert {point.step: point.value for point in history} == expected
    table = client.download_artifacts(run.info.run_id, "samples/iteration-00000004.json", ".")
    assert "<b>held</b>" in json.loads(Path(table).read_text())["data"][-4] and run.data.params["kl.coef"] == "0.05"


def test_wandb_stores_the_logged_metrics(tracked):
    files, found = sorted(tracked.glob("run/wandb/offline-run-*/*.wandb")), {}
    for file in files:
        command = [sys.executable, "-m", "wandb", "leet", "history", file, "--keys", "*"]
        for row in json.loads(subprocess.check_output(command, env=os.environ | OFFLINE))["rows"]:
            for key in row if "iteration" in row else ():
                found.setdefault(key, {})[row["iteration"]] = row[key]
    assert len({file.name for file in files}) == 1  # one run
    assert all(found[key] == expected for key, expected in by_key(tracked).items())
    tables = [json.loads(path.read_text()) for path in tracked.glob("run/wandb/offline-run-*/files/media/table/*")]
    assert {row[0] for table in tables for row in table["data"] if row[2] == "<b>held</b>"} == {0, 2, 4}
