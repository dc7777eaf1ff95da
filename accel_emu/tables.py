"""Paragraphs and tables, for a terminal or a notebook. Every cell stays text in both."""

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias


class Table(NamedTuple):
    labels: int  # the first so many columns are words, and the rest are figures
    rows: Sequence[Sequence[object]]  # the first is the heading

    def texts(self) -> list[list[str]]:
        return [[f"{x:,}" if type(x) is int else printable(str(x)) for x in y] for y in self.rows]


Report: TypeAlias = list[str | Table]


def printable(text: str) -> str:
    """A name from the user's code may hold control characters."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def as_text(report: Report) -> str:
    def aligned(table: Table) -> Iterable[str]:
        rows = table.texts()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = enumerate(zip(row, widths, strict=True))
            yield "  ".join(x.ljust(n) if at < table.labels else x.rjust(n) for at, (x, n) in cells)

    parts = (aligned(x) if isinstance(x, Table) else map(printable, x.split("\n")) for x in report)
    return "\n\n".join(map("\n".join, parts))


def as_html(report: Report) -> str:
    def rows(table: Table) -> Iterable[str]:
        for number, row in enumerate(table.texts()):
            tag, sides = "td" if number else "th", ["left"] * table.labels + ["right"] * len(row)
            cells = zip(sides, map(html.escape, row), strict=False)
            yield "".join(f'<{tag} style="text-align:{side}">{x}</{tag}>' for side, x in cells)

    return "".join(
        f"<table><tr>{'</tr><tr>'.join(rows(part))}</tr></table>"
        if isinstance(part, Table)
        else f"<p>{'<br>'.join(html.escape(printable(x)) for x in part.splitlines())}</p>"
        for part in report
    )
