"""This logs to TensorBoard, W&B and MLflow, through Accelerate's trackers."""

import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from accelerate import tracking

from rlhf.config.hooks import HookEntry
from rlhf.errors import UsageError, suggestion
from rlhf.hooks.loading import make
from rlhf.utils.specs import is_spec, name_of

Sample = Mapping[str, Any]
Status = Literal["FINISHED", "FAILED", "KILLED"]  # how a run ended, in MLflow's words
COLUMNS = ("split", "prompt", "completion", "reward")
PROJECT = "rlhf"


class Tracker:
    """Wraps a user's Accelerate `GeneralTracker`. The built-in trackers derive from this."""

    stores_in_run_folder = False  # if so, its data goes along when the folder is moved or copied

    def __init__(self, name: str, source: Any) -> None:
        """`source` is the user's tracker, or the kwargs of a built-in one."""
        self.name = name
        self.source = source
        self.inner: Any = None

    def start(self, output: Path, previous_id: str | None, first_iteration: int | None) -> str | None:
        """Returns the id by which a resumed run finds this one. `first_iteration` is None if no line will follow."""
        self.inner = self.source
        self.inner.start()
        return None

    def configure(self, settings: Mapping[str, Any]) -> None:
        self.inner.store_init_configuration(dict(settings))

    def log(self, metrics: Mapping[str, float], iteration: int) -> None:
        self.inner.log(dict(metrics), step=iteration)

    def log_samples(self, samples: Sequence[Sample], iteration: int) -> None:
        if hasattr(self.inner, "log_table"):
            self.inner.log_table("samples", columns=list(COLUMNS), data=_rows(samples), step=iteration)

    def finish(self, status: Status) -> None:
        """Accelerate's `finish` takes no status, and so reports success whatever has happened."""
        if isinstance(self.inner, tracking.WandBTracker):
            self.inner.tracker.finish(exit_code=int(status != "FINISHED"))
        elif isinstance(self.inner, tracking.MLflowTracker):
            import mlflow

            mlflow.end_run(status)
        else:
            self.inner.finish()


class _TensorBoard(Tracker):
    stores_in_run_folder = True

    def start(self, output: Path, previous_id: str | None, first_iteration: int | None) -> str:
        self._iteration = 0
        options = {"run_name": "tensorboard", "logging_dir": output} | self.source
        self.inner = tracking.TensorBoardTracker(**options, purge_step=first_iteration if previous_id else None)
        self.inner.start()
        return "started"

    def configure(self, settings: Mapping[str, Any]) -> None:
        self.inner.log({"settings": _code_block(json.dumps(settings, indent=1))}, step=0)

    def log(self, metrics: Mapping[str, float], iteration: int) -> None:
        self._iteration = max(self._iteration, iteration)
        super().log(metrics, iteration)

    def finish(self, status: Status) -> None:
        self.inner.log({"status": status}, step=self._iteration)
        super().finish(status)

    def log_samples(self, samples: Sequence[Sample], iteration: int) -> None:
        texts = ("\n".join(map("{}: {}".format, COLUMNS, row)) for row in _rows(samples))
        self.inner.log({"samples": _code_block("\n\n".join(texts))}, step=iteration)


class _WeightsAndBiases(Tracker):
    """W&B's step must never decrease, as a parallel evaluation's or a resumed run's would, so we log `iteration`."""

    def start(self, output: Path, previous_id: str | None, first_iteration: int | None) -> str:
        defaults = {
            "WANDB_PROJECT": ("project", PROJECT),
            "WANDB_RUN_ID": ("id", previous_id or secrets.token_hex(6)),
            "WANDB_RESUME": ("resume", "allow"),
            "WANDB_NAME": ("name", output.name),
            "WANDB_DIR": ("dir", output),
        }
        # An argument of `wandb.init` overrides its variable, so ours are given only where the user has set none.
        options = dict(option for variable, option in defaults.items() if not os.environ.get(variable)) | self.source
        # W&B's metadata holds the command line, and with it any secret in a flag's kwargs.
        settings = options.get("settings") or {}
        if not isinstance(settings, Mapping):
            settings = settings.model_dump(include=settings.model_fields_set)
        options["settings"] = {"x_disable_meta": True, **settings}
        self.inner = tracking.WandBTracker(options.pop("project", None), **options)
        self.inner.start()
        self.inner.tracker.define_metric("*", step_metric="iteration")
        return self.inner.tracker.id

    def log(self, metrics: Mapping[str, float], iteration: int) -> None:
        self.inner.log({**metrics, "iteration": iteration})

    def log_samples(self, samples: Sequence[Sample], iteration: int) -> None:
        rows = [[iteration, *row] for row in _rows(samples)]
        self.inner.log_table("samples", columns=["iteration", *COLUMNS], data=rows)


class _MLflow(Tracker):
    def start(self, output: Path, previous_id: str | None, first_iteration: int | None) -> str:
        import mlflow

        # Accelerate reads MLFLOW_EXPERIMENT_NAME, but not MLFLOW_EXPERIMENT_ID. It would also rename a run that exists.
        options = {"experiment_name": PROJECT, "run_name": output.name}
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        run_id = os.environ.get("MLFLOW_RUN_ID") or self.source.get("run_id") or _existing_mlflow_run(previous_id)
        if run_id:
            options = {"run_id": run_id}
            experiment_id = mlflow.get_run(run_id).info.experiment_id
        if experiment_id:
            options["experiment_name"] = mlflow.get_experiment(experiment_id).name
        self.inner = tracking.MLflowTracker(**options | self.source)
        self.inner.start()
        self._is_new = self.inner.tracker.info.run_id != previous_id
        return self.inner.tracker.info.run_id

    def configure(self, settings: Mapping[str, Any]) -> None:
        if self._is_new:  # MLflow refuses to change a parameter of an existing run
            super().configure(settings)

    def log(self, metrics: Mapping[str, float], iteration: int) -> None:
        super().log({_mlflow_name(key): value for key, value in metrics.items()}, iteration)

    def log_samples(self, samples: Sequence[Sample], iteration: int) -> None:
        import mlflow

        columns = {column: [_cell(sample.get(column)) for sample in samples] for column in COLUMNS}
        mlflow.log_table(columns, f"samples/iteration-{iteration:08}.json")


KNOWN: dict[str, type[Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases, "mlflow": _MLflow}


def tracker(entry: HookEntry) -> Tracker:
    """Builds the tracker that an entry of `report_to` names, without starting it."""
    spec = entry.spec
    if isinstance(spec, str) and not is_spec(spec):
        if spec not in KNOWN:
            raise UsageError(f"report_to cannot be '{spec}'.{suggestion(spec, KNOWN)} Choose from {list(KNOWN)}.")
        if find_spec(spec) is None:
            raise UsageError(f"report_to names {spec}, which is not installed. Run `pip install {spec}`.")
        return KNOWN[spec](spec, entry.kwargs)
    source = make(entry, "tracker")
    if not isinstance(source, tracking.GeneralTracker):
        raise UsageError(
            f"The tracker {name_of(source)} is no accelerate.tracking.GeneralTracker. Derive it from that."
        )
    return Tracker(name_of(source), source)


def _rows(samples: Sequence[Sample]) -> list[list[Any]]:
    return [[_cell(sample.get(column)) for column in COLUMNS] for sample in samples]


def _cell(value: Any) -> Any:
    """A conversation becomes JSON text."""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list) else value


def _code_block(text: str) -> str:
    """TensorBoard reads text as Markdown, in which an indented block stays as it is."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _existing_mlflow_run(run_id: str | None) -> str | None:
    """None if the run has been deleted, or if MLFLOW_TRACKING_URI now names another store."""
    import mlflow

    try:
        return run_id if run_id and mlflow.get_run(run_id).info.lifecycle_stage == "active" else None
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def _mlflow_name(key: str) -> str:
    """MLflow accepts few characters in a metric's name, and only names that are plain relative paths."""
    parts = re.sub(r"[^\w\-. /]", "_", key.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]
