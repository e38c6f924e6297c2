"""Run folders with made-up logs."""

import json
from pathlib import Path

import yaml


def evaluation(iteration, reward, gain=None, kl=2.0, spread=0.1, **others):
    metrics = {"reward/mean": reward, "reward/gain": gain}
    bounds = {
        f"{key}_{end}": value + sign * spread
        for key, value in metrics.items()
        for end, sign in (("low", -1), ("high", 1))
        if value is not None
    }
    metrics |= bounds | {"kl/mean": kl} | others
    return {"iteration": iteration} | {f"eval/{key}": value for key, value in metrics.items()}


def run_folder(name, lines, samples=(), warnings=(), **settings):
    (folder := Path(name)).mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": "a/b", "algorithm": "ppo"} | settings))
    for log, records in (("metrics", lines), ("samples", samples), ("warnings", warnings)):
        (folder / f"{log}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder
