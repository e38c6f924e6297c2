"""math-verify's comparison of two formulas, in helper processes.

Its own time limit is a signal, which only a main thread gets, and no thread can be stopped in the middle of 9^9^9^9.
So this file is also a script, which answers one line with another and ends itself when a comparison takes too long.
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

SECONDS = 5.0  # as in math-verify
TOO_SLOW = 1  # the exit status that faulthandler gives
# Without math-verify's removal of units, which takes the variable from 2m and 3ab.
NORMALISATION = LatexNormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
)

_at_once = threading.Semaphore(min(os.cpu_count() or 1, 8))
_idle: defaultdict[int, list["subprocess.Popen[str]"]] = defaultdict(list)  # by owner, since a fork must not share them


def is_close(first: Any, second: Any) -> bool:
    """For numbers of which one is a decimal: equal to six places and four digits, or up to a float's rounding."""
    gap = abs(first - second)
    size = max(abs(first), abs(second))
    return bool(gap * 10**15 <= size or (gap * 2 * 10**6 <= 1 and gap * 10**4 <= size))


def is_equal(truth: str, given: str) -> bool:
    """Both are LaTeX. False if the comparison takes over `SECONDS`."""
    with _at_once:
        helper = _take_helper()
        assert helper.stdin and helper.stdout
        try:
            print(json.dumps([truth, given, SECONDS]), file=helper.stdin, flush=True)
            reply = helper.stdout.readline()
        except BaseException:
            _end(helper)
            raise
        if reply:
            _idle[os.getpid()].append(helper)
            return json.loads(reply)
        helper.communicate()
        if helper.returncode != TOO_SLOW:
            raise RuntimeError(f"the process that compares formulas ended with status {helper.returncode}")
        return False


def _take_helper() -> "subprocess.Popen[str]":
    while True:
        try:
            helper = _idle[os.getpid()].pop()
        except IndexError:
            break
        if helper.poll() is None:
            return helper
    helper = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # a run finishes its iteration after Ctrl-C, which must not reach the helper
    )
    if not (helper.stdout and helper.stdout.readline()):
        _end(helper)
        raise RuntimeError("the process that compares formulas did not start")
    return helper


def _end(helper: "subprocess.Popen[str]") -> None:
    helper.kill()
    helper.communicate()


@atexit.register
def close() -> None:
    """End the idle helpers. One also ends by itself when its owner is gone."""
    for helper in _idle.pop(os.getpid(), []):
        _end(helper)


def _compare(truth: str, given: str) -> bool:
    try:
        expected, found = (parse_latex_cached(normalize_latex(text, NORMALISATION)) for text in (truth, given))
        are_numbers = all(isinstance(each, Expr) and each.is_number for each in (expected, found))
        if are_numbers and (expected.has(Float) or found.has(Float)):  # math-verify takes any two tiny ones for equal
            return is_close(expected.doit().evalf(30), found.doit().evalf(30))
        return verify(expected, found, allow_set_relation_comp=True, timeout_seconds=None)
    except Exception:  # the parser raises a plain Exception for what is no formula
        return truth.replace(" ", "") == given.replace(" ", "")


def _serve() -> None:
    logging.disable()  # math-verify would warn that it has no time limit
    replies = sys.stdout
    with open(os.devnull, "w") as sys.stdout:
        _compare(r"\frac{x}{2}", "0.5 x")  # the first comparison loads the parser, and is not on the clock
        print("ready", file=replies, flush=True)
        for line in sys.stdin:
            truth, given, seconds = json.loads(line)
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stdout)
            verdict = _compare(truth, given)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(bool(verdict)), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
