"""A reward for structured output. It needs jsonschema."""

import json
import re
from typing import Any, NoReturn

from jsonschema.validators import validator_for
from referencing import Registry


class ValidJSON:
    """1 if the completion is JSON, alone or in one code fence, and meets the schema. With none, any object or list."""

    def __init__(self, schema: dict[str, Any] | None = None) -> None:
        schema = schema or {"type": ["object", "array"]}
        validator = validator_for(schema)
        validator.check_schema(schema)
        self.validator = validator(schema, registry=Registry())  # an empty one, so that no $ref is downloaded

    def __call__(self, completion: str) -> float:
        fenced = re.fullmatch(r"```(?:json)?\n(.*)```", completion.strip(), re.DOTALL)
        try:
            return float(
                self.validator.is_valid(json.loads(fenced[1] if fenced else completion, parse_constant=_refuse))
            )
        except (ValueError, RecursionError):
            return 0.0


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
