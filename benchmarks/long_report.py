"""Measures how long a report of 10,000 iterations takes to write and to open.

    python benchmarks/long_report.py RUN

The logs of that run are repeated to this length. Open means that Chromium has drawn every chart on the first screen.
"""

import json
import shutil
import sys
import tempfile
import time
from itertools import cycle, groupby
from pathlib import Path

from playwright.sync_api import sync_playwright

from rlhf.reports.html import report

ITERATIONS, TRIES = 10_000, 5
DRAWN = """[...document.querySelectorAll(".chart")]
  .every((chart) => chart.getBoundingClientRect().top > innerHeight || chart.querySelector(".trace"))"""


def lengthen(run: Path, folder: Path) -> None:
    shutil.copy(run / "config.yaml", folder)
    for name in ("metrics.jsonl", "samples.jsonl"):
        records = map(json.loads, (run / name).read_bytes().splitlines())
        by_iteration = [list(group) for _, group in groupby(records, lambda record: record["iteration"])]
        with (folder / name).open("w") as log:
            for iteration, group in zip(range(ITERATIONS + 1), cycle(by_iteration)):
                log.writelines(json.dumps(record | {"iteration": iteration}) + "\n" for record in group)


def main() -> None:
    if len(sys.argv) != 2 or not Path(sys.argv[1], "samples.jsonl").exists():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        lengthen(Path(sys.argv[1]), Path(folder))
        start, path = time.perf_counter(), report([Path(folder)], None)
        print(f"Written in {time.perf_counter() - start:.1f} s, with {path.stat().st_size / 1e6:.1f} MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(TRIES):
            with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
                start = time.perf_counter()
                page.goto(path.as_uri())
                while not page.evaluate(DRAWN):
                    time.sleep(0.01)
                print(f"Open in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
