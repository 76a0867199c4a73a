"""A summary that shows as text or as HTML, with users' text left as they typed it."""

from __future__ import annotations

import html
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MOST_COLUMNS = 10
_TABLE_OPTIONS: dict[str, Any] = {
    "max_rows": 15,
    "max_cols": MOST_COLUMNS,
    "float_format": "{:.4g}".format,
}
_PLAIN_DECIMALS = 6  # on either side of the point; beyond, a number is written with an exponent
_ALL_DIGITS = 16  # that a float64 has


class Page(NamedTuple):
    """A title, named facts and captioned tables."""

    title: str
    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]

    def text(self) -> str:
        """Return the page as plain text."""
        width = max(map(len, self.facts), default=0)
        lines = [self.title, *(f"  {name:{width}}  {fact}" for name, fact in self.facts.items())]
        for caption, table in self.tables.items():
            lines += ["", caption, table.to_string(**_TABLE_OPTIONS)]
        return "\n".join(lines)

    def html(self) -> str:
        """Return the page as HTML in which every name appears as it was typed."""
        cell = "style='text-align: left; padding: 0.1em 1em 0.1em 0'"
        facts = "".join(
            f"<tr style='background: none'><th {cell}>{name}</th>"
            f"<td {cell}>{html.escape(fact)}</td></tr>"
            for name, fact in self.facts.items()
        )
        parts = [f"<p><code>{html.escape(self.title)}</code></p><table>{facts}</table>"]
        for caption, table in self.tables.items():
            parts += [f"<p><strong>{html.escape(caption)}</strong></p>"]
            parts += [table.to_html(border=0, **_TABLE_OPTIONS)]
        # Not every notebook honours the classes, but MathJax never pairs delimiters across tags.
        body = re.sub(r"[$\\]", r"<span>\g<0></span>", "".join(parts))
        return f"<div class='tex2jax_ignore mathjax_ignore'>{body}</div>"


def title(estimator: object) -> str:
    """Return an estimator's `repr` on one line, with any function under its bare name."""
    named = re.sub(r"<function (\S+) at 0x\w+>", r"\1", repr(estimator))
    return re.sub(r"\n\s*", " ", named)


def to_resolution(value: float, spread: float) -> str:
    """Write a number to the third digit of its `spread`, so that no unit or offset hides it."""
    if not spread > 0 or not value:
        return f"{value:.4g}"
    decimals = 2 - int(np.floor(np.log10(spread)))
    if abs(decimals) <= _PLAIN_DECIMALS:
        return f"{value:.{max(decimals, 0)}f}"
    exponent = int(np.floor(np.log10(abs(value))))
    return f"{value:.{np.clip(decimals + exponent, 0, _ALL_DIGITS)}e}"


def counted(n: int, noun: str) -> str:
    """Return, for instance, "1 class" or "3 classes"."""
    if n == 1:
        return f"1 {noun}"
    return f"{n:,} {noun}es" if noun.endswith("s") else f"{n:,} {noun}s"
