"""A reward for structured output. It needs jsonschema."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from jsonschema import FormatChecker
from jsonschema.validators import validator_for
from jsonschema_specifications import REGISTRY  # the drafts' own schemas, and no way to download another
from referencing import Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from reward_models.inputs import Completion, answer_text, whole_text

# jsonschema passes any text as one of these formats, unless a further package is installed.
FORMATS_OF_EXTRAS = {"duration", "hostname", "idn-hostname", "iri", "iri-reference", "json-pointer", "time"}
FORMATS_OF_EXTRAS |= {"relative-json-pointer", "uri-reference", "uri-template"}
FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class ValidJSON:
    """1 if the answer is JSON, alone or in one code fence, and meets the schema: by default, any object or list."""

    def __init__(self, schema: dict[str, Any] | bool | None = None, check_formats: bool = True) -> None:
        schema = {"type": ["object", "array"]} if schema is None else schema
        draft = validator_for(schema)
        draft.check_schema(schema)
        formats = _format_checker(draft)
        root = specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
        for subschema, resolver in _subschemas(root, REGISTRY.resolver_with_root(root)):
            if check_formats and subschema.get("format") in FORMATS_OF_EXTRAS - formats.checkers.keys():
                raise ValueError(
                    f"to check the format '{subschema['format']}', install jsonschema[format], "
                    "or set check_formats to false"
                )
            try:
                resolver.lookup(subschema.get("$ref", "#"))
            except Unresolvable:
                raise ValueError(
                    f"the schema's $ref '{subschema['$ref']}' is not in it, and none is downloaded"
                ) from None
        self.validator = draft(schema, registry=REGISTRY, format_checker=formats if check_formats else None)

    def __call__(self, completion: Completion) -> float:
        # A completion that is JSON as a whole has no reasoning, whatever marks its strings hold.
        return float(self._is_valid(answer_text(completion) or "") or self._is_valid(whole_text(completion)))

    def _is_valid(self, text: str) -> bool:
        fenced = FENCED.fullmatch(text.strip())
        try:
            return self.validator.is_valid(json.loads(fenced[1] if fenced else text, parse_constant=_refuse_constant))
        except (ValueError, OverflowError, RecursionError):
            return False


def _subschemas(resource: Resource, resolver: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields a schema and those inside it, each with the resolver of its references."""
    if isinstance(resource.contents, dict):
        yield resource.contents, resolver
        for inner in resource.subresources():
            if isinstance(inner.contents, dict):
                yield from _subschemas(inner, resolver.in_subresource(inner))


def _format_checker(draft: Any) -> FormatChecker:
    """The draft's formats, with the two commonest of those that jsonschema leaves to further packages."""
    checker = FormatChecker(())
    checker.checks("date-time", ValueError)(lambda value: not isinstance(value, str) or _is_date_time(value))
    checker.checks("uri")(lambda value: not isinstance(value, str) or _is_uri(value))
    checker.checkers.update(draft.FORMAT_CHECKER.checkers)
    return checker


def _is_date_time(text: str) -> bool:
    """Checks against RFC 3339, which is stricter than Python's parser."""
    has_the_form = re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)", text.upper())
    return bool(has_the_form and datetime.fromisoformat(text.upper()))


def _is_uri(text: str) -> bool:
    """Checks for a scheme, followed by only the characters that RFC 3986 allows."""
    return bool(re.fullmatch(r"(?ai)[a-z][a-z\d+.-]*:(?:[\w.~:/?#\[\]@!$&'()*+,;=-]|%[\da-f]{2})*", text))


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
