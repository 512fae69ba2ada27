"""Alarms, and what each says."""

from collections import namedtuple
from typing import Any

from .._typing import Array
from ._sequential import Move

Alarm = namedtuple("Alarm", ["period", "kind", "subject", "message"])
Finding = tuple[str, Any, str]  # an alarm without its period

_CHECK = "Check the data's source, and label a random sample to see if it does harm."


def column_moved(name: Any, bins: tuple[str, ...], move: Move) -> Finding:
    before, after, n_rows = move
    rise, fall = (
        f"values that are {bins[i]} went from {before[i]:.1%} to {after[i]:.1%}"
        for i in ((after - before).argmax(), (after - before).argmin())
    )
    moved = f"Column {name!r} moved by {abs(after - before).sum() / 2:.2f} in total "
    moved += f"variation over the last {n_rows:,} rows: {rise}, and {fall}."
    return "column", name, f"{moved} {_CHECK}"


def share_moved(flag: str | None, label: Any, move: Move) -> Finding:
    before, after, n_rows = move
    moved = f"The share of rows that are {flag or f'predicted as {label!r}'} went from "
    moved += f"{before[0]:.1%} to {after[0]:.1%} over the last {n_rows:,} rows."
    return flag if flag == "unfamiliar" else "decisions", label, f"{moved} {_CHECK}"


def rate_rose(name: str, before: float, counts: Array) -> Finding:
    n_rows, n_errors = counts
    seen = f"{n_errors:,.0f} of {n_rows:,.0f} recent labelled rows"
    if (counts % 1).any():
        seen = f"in recent labels that count as {n_rows:,.0f} independent rows"
    now = f"{n_errors / n_rows:.1%} ({seen})"
    if name == "error":
        rose = f"The error rose from {before:.1%} on the reference to {now}."
        return name, None, f"{rose} Mend any broken column, or retrain on recent rows."
    rose = f"The promise {name} is broken: its rate went from at most {before:.1%} to "
    return "promise", name, f"{rose}{now}. Fit the review again on recent rows."
