"""One table, as text for a terminal, CSV, Markdown and LaTeX. Whatever users wrote stays text in each."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len

from experiments.storage.records import write_text
from experiments.storage.spreadsheet import write_csv

LATEX_LINE = 60
"""The characters that fit a page's line. A wider table has its headings wrapped, and is shrunk to fit."""
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # a row's end would take them as its own
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "≥": r"$\geq$",
        "λ": r"$\lambda$",
        "γ": r"$\gamma$",
    }
)


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files."""
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """How many columns at the left hold words. The rest hold numbers, and align right."""
    folded: bool = False
    """Whether a page hides it until it is asked for."""

    def to_text(self) -> str:
        rows = [[_one_line(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def padded(column: int, cell: str) -> str:
            space = " " * (widths[column] - cell_len(cell))
            return cell + space if column < self.text_columns else space + cell

        lines = ["  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in rows]
        return "\n".join([_one_line(self.caption), *lines])

    def to_markdown(self) -> str:
        header, *rows = ([_markdown(cell) for cell in row] for row in (self.header, *self.rows))
        rule = [":--" if column < self.text_columns else "--:" for column in range(len(header))]
        return f"{_markdown(self.caption)}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def to_latex(self) -> str:
        """Needs the booktabs package, and graphicx if it is wide."""
        is_wide = sum(max(map(len, column)) + 2 for column in zip(self.header, *self.rows, strict=True)) > LATEX_LINE
        alignment = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        headings = map(_stacked, self.header, alignment) if is_wide else map(_latex, self.header)
        header, *rows = (" & ".join(row) + r" \\" for row in (headings, *(map(_latex, row) for row in self.rows)))
        body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        tabular = [f"\\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"]
        if is_wide:
            tabular = [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% needs graphicx", *tabular]
            tabular[-1] += "}"
        caption = f"\\caption{{{_latex(self.caption)}}}"
        return "\n".join([r"\begin{table}", r"\centering", caption, *tabular, r"\end{table}", ""])


def write_tables(folder: Path, tables: Iterable[Table], simulated: bool) -> None:
    for table in tables:
        # CSV has no caption to say so.
        heading, mark = (["Data"], ["simulated"]) if simulated else ([], [])
        write_csv(folder / f"{table.name}.csv", [*table.header, *heading], ([*row, *mark] for row in table.rows))
        write_text(folder / f"{table.name}.md", table.to_markdown())
        write_text(folder / f"{table.name}.tex", table.to_latex())


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_LATEX))  # or a flag's hyphens become a dash


def _stacked(heading: str, side: str) -> str:
    lines = textwrap.wrap(heading, 14, break_long_words=False)
    return f"\\shortstack[{side}]{{" + r"\\".join(f"\\strut {_latex(line)}" for line in lines) + "}"
