"""Tables and JSON. Whatever came from the database is printed as text, never as markup or escapes.

rich is imported where it is used, which keeps `--help` and `--json` quick.
"""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click
import msgspec

from ..core.checks import MAX_COUNT, printable

STYLES = {
    "waiting": "yellow",
    "processing": "cyan",
    "completed": "green",
    "buried": "red",
    "blocked": "yellow",
    "failed": "red",
    "lost": "red",
}


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str, trim: bool = False) -> None:
    """A row to a line, with whole numbers to the right. With `trim`, the last column is cut to fit a terminal.

    Not rich's Table, which crops numbers to fit, and takes seconds over thousands of rows.
    """
    from rich.cells import cell_len, set_cell_size

    columns = list(zip(headings, *rows, strict=True))
    if len(columns[0]) == 1:
        return click.echo(empty)
    room = shutil.get_terminal_size().columns if trim and sys.stdout.isatty() else MAX_COUNT
    laid_out = []
    for column in columns:
        texts = [_text(cell) for cell in column]
        is_last, to_right = column is columns[-1], any(type(cell) is int for cell in column)
        if is_last:
            room = max(room, 20)
            texts = [text if cell_len(text) <= room else f"{set_cell_size(text, room - 1)}…" for text in texts]
        width = max(map(cell_len, texts))
        room -= width + 2
        cells = []
        for index, text in enumerate(texts):
            gap = " " * (width - cell_len(text))
            text = click.style(text, fg=STYLES.get(text) if index else None, bold=not index, dim=text == "0")
            cells.append(gap + text if to_right else text if is_last else text + gap)
        laid_out.append(cells)
    click.echo("\n".join("  ".join(cells) for cells in zip(*laid_out, strict=True)))


def print_fields(fields: dict[str, object]) -> None:
    """One `name  value` to a line, leaving out the values that are None."""
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        if value is not None:
            text = click.style(printable(str(value), MAX_COUNT), fg=STYLES.get(str(value)))
            click.echo(click.style(name.ljust(width), bold=True) + text)


def print_block(title: str, text: str) -> None:
    click.secho(f"\n{printable(title)}", bold=True)
    click.echo(printable(text.rstrip("\n"), MAX_COUNT, keep="\n\t"))


def counted(count: int, noun: str = "job") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(seconds: float | None) -> str | None:
    """A length of time in its largest unit that leaves two digits of precision."""
    if seconds is None:
        return None
    for size, unit in (86_400, "d"), (3600, "h"), (60, "min"):
        if seconds >= 2 * size:
            return f"{seconds / size:.{seconds < 10 * size:d}f} {unit}"
    return f"{max(seconds, 0):.{seconds < 10:d}f} s"


def moment(at: datetime | None) -> str | None:
    return None if at is None else f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def relative(at: datetime) -> str:
    seconds = (datetime.now(UTC) - at).total_seconds()
    return f"{span(seconds)} ago" if seconds > -1 else f"in {span(-seconds)}"


def _text(value: object) -> str:
    return f"{value:,}" if type(value) is int else "" if value is None else printable(str(value))
