"""Summarises how a source of prompts was read, for `rlhf check`."""

from typing import Any

from rlhf.data.mixture import Mixture
from rlhf.data.prompts import Prompts

ROWS_SHOWN = 3


def report(prompts: Prompts) -> dict[str, Any]:
    reading = prompts.reading
    shares = dict(zip(prompts.parts, prompts.shares(), strict=True)) if isinstance(prompts, Mixture) else {}
    return {
        "rows": len(prompts),
        "sources": reading.sources,
        "sets": {name: {"rows": len(prompts.parts[name]), "share": share} for name, share in shares.items()},
        "prompt_from": reading.shape or "each row itself",
        "conversations": sum(not isinstance(content, str) for content in prompts.contents()),
        "columns": list(prompts[0].columns),
        "dropped": dict(+reading.dropped),  # the plus removes counts of zero
        "changed": dict(reading.changed),
        "first_rows": [{"prompt": prompt.content, "columns": prompt.columns} for prompt in prompts[:ROWS_SHOWN]],
    }
