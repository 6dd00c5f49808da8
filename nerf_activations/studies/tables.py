"""A study's results as CSV, Markdown and LaTeX. Names stay text in each."""

from __future__ import annotations

import csv
import io
import re
import statistics
from collections.abc import Sequence
from typing import Any

Record = dict[str, Any]
Rows = Sequence[Sequence[Any]]

_MEASURES = {"psnr": ("PSNR", 2), "ssim": ("SSIM", 3), "lpips": ("LPIPS", 3)}
_RUN_COLUMNS = (
    "scene",
    "method",
    "settings",
    "seed",
    "status",
    *_MEASURES,
    "parameters",
    "train_seconds",
    "steps",
    "folder",
)


def grouped(records: list[Record], *keys: str) -> dict[tuple[Any, ...], list[Record]]:
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[key] for key in keys), []).append(record)
    return groups


def finished(records: list[Record]) -> list[Record]:
    return [record for record in records if record["status"] == "finished"]


def _mean(values: list[float], digits: int) -> str:
    """The mean, with the sample standard deviation if there are several values."""
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}" if values else ""


def summary_table(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    """A row for each scene, method and setting, over its seeds; then, with several scenes, their mean."""
    measures = {
        key: value for key, value in _MEASURES.items() if any(record.get(key) is not None for record in records)
    }
    groups = grouped(records, "scene", "method", "settings")
    if len(scenes := grouped(records, "scene")) > 1:
        for (method, settings), runs in grouped(records, "method", "settings").items():
            groups[f"mean of {len(scenes)}", method, settings] = [
                _over_scenes(each) for each in grouped(runs, "seed").values()
            ]
    rows = []
    for names, runs in groups.items():
        good = finished(runs)
        row = [
            _mean([run[key] for run in good if run.get(key) is not None], digits)
            for key, (_, digits) in measures.items()
        ]
        row += [
            f"{statistics.fmean(run[key] for run in good):,.0f}" if good else ""
            for key in ("parameters", "train_seconds", "steps")
        ]
        rows.append([*names, *row, str(len(good)) + f" ({len(runs) - len(good)} failed)" * (len(good) < len(runs))])
    titles = [title for title, _ in measures.values()]
    return ["Scene", "Method", "Settings", *titles, "Parameters", "Seconds", "Steps", "Seeds"], rows


def _over_scenes(runs: list[Record]) -> Record:
    """One seed's mean. If a scene failed there is none: the others alone would flatter or wrong it."""
    if finished(runs) != runs:
        return {"status": "failed"}
    keys = [
        key
        for key in (*_MEASURES, "parameters", "train_seconds", "steps")
        if all(run.get(key) is not None for run in runs)
    ]
    return {"status": "finished", **{key: statistics.fmean(run[key] for run in runs) for key in keys}}


def run_table(records: list[Record]) -> tuple[Sequence[str], Rows]:
    return _RUN_COLUMNS, [[record.get(key) for key in _RUN_COLUMNS] for record in records]


def csv_table(header: Sequence[str], rows: Rows) -> str:
    """A spreadsheet would run text that starts like a formula; an apostrophe before it keeps it text."""
    out = io.StringIO()
    safe = [[re.sub(r"^(?=\s*[=+\-@])", "'", cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    csv.writer(out).writerows([header, *safe])
    return out.getvalue()


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(cell.replace('&', '&amp;').replace('<', '&lt;') for cell in escaped)} |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


_LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
        **{
            "<": r"\textless{}",
            ">": r"\textgreater{}",
            "±": r"$\pm$",
            "×": r"$\times$",
            "[": "{[}",
            "*": "{*}",
            "\n": " ",
        },
    }
)


def latex_table(header: Sequence[str], rows: Rows) -> str:
    head, *body = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in [header, *rows])
    start = rf"\begin{{tabular}}{{lll{'r' * (len(header) - 3)}}}"
    return "\n".join([start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
