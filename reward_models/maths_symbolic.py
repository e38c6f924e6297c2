"""Compares two formulas with math-verify, in worker processes that can be timed out.

math-verify's own time limit is a signal, which only the main thread gets, and no thread can be stopped in the middle of
9^9^9^9. So this file is also a script, which answers each line on its input with one on its output, and exits when a
comparison takes too long.
"""

import atexit
import faulthandler
import json
import logging
import os
import subprocess
import sys
import threading
from collections import defaultdict
from typing import Any

from math_verify import LatexNormalizationConfig, verify
from math_verify.parser import normalize_latex, parse_latex_cached
from sympy import Expr, Float

SECONDS = 5.0  # the time limit of one comparison, as in math-verify
TOO_SLOW = 1  # the exit status that faulthandler gives
# math-verify's removal of units is off, since it would take the variables out of 2m and 3ab.
NORMALISATION = LatexNormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
)

_worker_slots = threading.Semaphore(min(os.cpu_count() or 1, 8))
# By the id of the parent process, since a forked child must not share its parent's workers.
_idle_workers: defaultdict[int, list["subprocess.Popen[str]"]] = defaultdict(list)


def is_close(first: Any, second: Any) -> bool:
    """Whether two numbers, one of them a decimal, agree to six places and four digits, or up to a float's rounding."""
    gap = abs(first - second)
    size = max(abs(first), abs(second))
    return bool(gap * 10**15 <= size or (gap * 2 * 10**6 <= 1 and gap * 10**4 <= size))


def is_equal(truth: str, answer: str) -> bool:
    """Whether two LaTeX formulas are equal. False if the comparison takes over `SECONDS`."""
    with _worker_slots:
        worker = _take_worker()
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([truth, answer, SECONDS]), file=worker.stdin, flush=True)
            reply = worker.stdout.readline()
        except BaseException:
            _kill(worker)
            raise
        if reply:
            _idle_workers[os.getpid()].append(worker)
            return json.loads(reply)
        worker.communicate()
        if worker.returncode != TOO_SLOW:
            raise RuntimeError(f"the process that compares formulas ended with status {worker.returncode}")
        return False


def _take_worker() -> "subprocess.Popen[str]":
    """Returns an idle worker that is still alive, or starts a new one."""
    while True:
        try:
            worker = _idle_workers[os.getpid()].pop()
        except IndexError:
            break
        if worker.poll() is None:
            return worker
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # a run finishes its iteration after Ctrl-C, which must not reach the worker
    )
    if not (worker.stdout and worker.stdout.readline()):
        _kill(worker)
        raise RuntimeError("the process that compares formulas did not start")
    return worker


def _kill(worker: "subprocess.Popen[str]") -> None:
    worker.kill()
    worker.communicate()


@atexit.register
def close() -> None:
    """Ends the idle workers. A worker also exits by itself when its parent is gone."""
    for worker in _idle_workers.pop(os.getpid(), []):
        _kill(worker)


def _compare(truth: str, answer: str) -> bool:
    try:
        expected, actual = (parse_latex_cached(normalize_latex(text, NORMALISATION)) for text in (truth, answer))
        are_numbers = all(isinstance(each, Expr) and each.is_number for each in (expected, actual))
        if are_numbers and (expected.has(Float) or actual.has(Float)):  # math-verify takes any two tiny ones for equal
            return is_close(expected.doit().evalf(30), actual.doit().evalf(30))
        return verify(expected, actual, allow_set_relation_comp=True, timeout_seconds=None)
    except Exception:  # the parser raises a plain Exception for what is no formula
        return truth.replace(" ", "") == answer.replace(" ", "")


def _serve() -> None:
    logging.disable()  # math-verify would warn that it has no time limit
    replies = sys.stdout
    with open(os.devnull, "w") as sys.stdout:
        _compare(r"\frac{x}{2}", "0.5 x")  # the first comparison loads the parser, and is not timed
        print("ready", file=replies, flush=True)
        for line in sys.stdin:
            truth, answer, seconds = json.loads(line)
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stdout)
            verdict = _compare(truth, answer)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(bool(verdict)), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
