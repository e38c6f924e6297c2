"""This shows a result in a notebook, with the table that the terminal gets."""

from collections.abc import Mapping, Sequence
from html import escape

from rlhf.metrics.console import Record, metrics_table, printable


def result_html(notes: Sequence[str], tables: Mapping[str, Sequence[Record]], headings: Sequence[str]) -> str:
    """`tables` has the `eval/` metrics before and after, by the table's title."""
    parts = [_element("p", note) for note in notes]
    for title, (before, after) in tables.items():
        if before or after:
            columns = metrics_table(before, after, headings).columns
            head = "".join(_element("th", column.header) for column in columns)
            body = zip(*(column.cells for column in columns), strict=True)
            rows = [head, *("".join(_element("td", cell) for cell in row) for row in body)]
            caption = _element("caption", f"{title} (95% intervals)".strip())
            parts.append(f"<table>{caption}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
    # These classes keep a notebook from reading the text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _element(tag: str, content: object) -> str:
    return f'<{tag} style="text-align: left; white-space: pre-wrap">{escape(printable(str(content)))}</{tag}>'
