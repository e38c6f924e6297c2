"""What `rlhf evaluate --require` takes."""

import operator
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from rlhf.config.base import as_list
from rlhf.errors import suggestion

NO_REGRESSION = "no_regression"
GAIN = "gain"
NONE = "none"
COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Threshold(NamedTuple):
    key: str  # without the prefix `eval/`
    compare: Callable[[float, float], bool]
    bound: float


def threshold_of(requirement: str) -> Threshold | None:
    match = re.fullmatch(r"([^<>]+)([<>]=?) *([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)", requirement)
    return match and Threshold(match[1].strip().removeprefix("eval/"), COMPARISONS[match[2]], float(match[3]))


def _requirements(value: Any) -> list[str] | None:
    if value is None:
        return None
    texts = [str(item).strip() for item in as_list(value)]
    texts = [NO_REGRESSION if text == "no-regression" else text for text in texts]
    for text in texts:
        if text not in (NO_REGRESSION, GAIN, NONE) and not threshold_of(text):
            raise ValueError(
                f"require cannot be {text!r:.80}.{suggestion(text, (NO_REGRESSION, GAIN))} Give {NO_REGRESSION}, "
                f"{GAIN}, none, or a threshold in quotes, such as 'reward/mean >= 0.8'"
            )
    return texts


Requirements = Annotated[list[str] | None, BeforeValidator(_requirements)]
