"""A table of text in four forms, in each of which users' names stay text."""

import csv
import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, set_cell_size

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")
_FIGURE = re.compile(r"[+<-]?[\d.,]+[%x]?( ± [\d.]+%?)?|(\d+ (h|min|s) ?)+|\d+ of \d+|")
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # after \\ they would be its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def is_figures(self, column: int) -> bool:
        return all(_FIGURE.fullmatch(row[column]) for row in self.rows)

    def terminal(self) -> str:
        header, *rows = lines = self._lines()
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        to_right = [self.is_figures(column) for column in range(len(header))]

        def aligned(line: Sequence[str]) -> str:
            return "  ".join(
                " " * (width - cell_len(cell)) + cell if right else set_cell_size(cell, width)
                for cell, width, right in zip(line, widths, to_right, strict=True)
            ).rstrip()

        rule = ["-" * width for width in widths]
        notes = [textwrap.fill(_one_line(note), 100, break_long_words=False) for note in self.notes]
        return "\n".join([*map(aligned, (header, rule, *rows)), *[""] * bool(notes), *notes]) + "\n"

    def markdown(self) -> str:
        header, *rows = ([_markdown(cell) for cell in line] for line in self._lines())
        rule = ["---:" if self.is_figures(column) else "---" for column in range(len(header))]
        lines = [f"| {' | '.join(line)} |" for line in (header, rule, *rows)]
        notes = [f"- {_markdown(_one_line(note))}" for note in self.notes]
        return "\n".join([*lines, *[""] * bool(notes), *notes]) + "\n"

    def latex(self) -> str:
        """A tabular for the booktabs package, with the notes as comments."""
        header, *rows = (" & ".join(map(_latex, line)) + r" \\" for line in self._lines())
        columns = "".join("lr"[self.is_figures(column)] for column in range(len(self.header)))
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}"]
        return "\n".join([*lines, *(f"% {_one_line(note)}" for note in self.notes)]) + "\n"

    def csv(self) -> str:
        """Without the notes."""
        text = io.StringIO()
        # Quoted, so that a spreadsheet that splits at semicolons finds no new cell in a name.
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        writer.writerows(map(_no_formula, line) for line in self._lines())
        return text.getvalue()

    def _lines(self) -> list[list[str]]:
        return [[_one_line(cell) for cell in line] for line in (self.header, *self.rows)]


def describe_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or "the defaults"


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", text.translate(_LATEX))


def _no_formula(cell: str) -> str:
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
