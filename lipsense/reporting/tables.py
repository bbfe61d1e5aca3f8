"""Result rows as a table in Markdown, LaTeX and CSV."""

import csv
import io
import itertools
import re
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tabulate import LATEX_ESCAPE_RULES, tabulate

Row = dict[str, Any]
FLAGS = ("clean", "attacked", "certified")
KEYS = ("backend", "certifier", "reasoning", "norm", "eps")
UNITS = {None: "", "std": " std", "budgets": " budgets"}
UNIT_NAMES = {None: "", "std": ", in standard deviations", "budgets": ", in budgets"}
_MARKDOWN = re.compile(r"([\\`*_\[\]<>|&~$!])")
_NORMS = {"linf radius": r"$\ell_\infty$ radius", "l2 radius": r"$\ell_2$ radius"}
# A spreadsheet would run text that starts like a formula, unless all of it is a number.
_FORMULA = re.compile(r"(?![+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)\s*[=+@-]")
_MEASURES = {  # field: heading, factor, decimals
    "clean": ("clean %", 100, 2),
    "attacked": ("attacked %", 100, 2),
    "certified": ("certified %", 100, 2),
    "train_seconds": ("train s", 1, 0),
    "certify_seconds": ("certify s", 1, 2),
}


class RunResults(Protocol):
    """A run's description, its rows, and each row's per-sample numbers."""

    run: dict[str, Any]
    rows: list[Row]

    def samples(self, row: Row) -> Any: ...


def show_budget(eps: float) -> str:
    """The shortest exact spelling, which is n/255 for budgets given that way."""
    decimal, steps = repr(float(eps)).removesuffix(".0"), round(min(eps, 1e30) * 255)
    return min(decimal, f"{steps}/255", key=len) if steps / 255 == eps else decimal


def _escaped(text: str) -> str:
    return "".join(LATEX_ESCAPE_RULES.get(character, character) for character in text)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


@dataclass(frozen=True)
class Table:
    """Lines of text by heading. The first `words` columns are aligned left.

    `notes` follow the table. In LaTeX, headings that differ only in one of the `radii` at their end
    stand under one heading.
    """

    lines: list[dict[str, str]]
    words: int
    notes: str = ""
    radii: tuple[str, ...] = ()

    def markdown(self) -> str:
        notes = _MARKDOWN.sub(r"\\\1", _wrapped(self.notes))
        return self._render("pipe", _MARKDOWN) + (notes and f"\n{notes}\n")

    def latex(self) -> str:
        text = self._render("latex_booktabs", None)
        if self.radii:
            begin, rule, _, rest = text.split("\n", 3)
            # The spread is set small, which lets several radii fit a page.
            rest = re.sub(r" ± ([\d.]+)(?= +(&|\\\\))", r"{\\scriptsize$\\,\\pm$\1}", rest)
            lines = r"{\small\setlength{\tabcolsep}{3pt}%", begin, rule, self._two_headings(), rest
            text = "\n".join(lines).rstrip() + "}\n"
        if notes := _escaped(self.notes):
            for plain, symbol in _NORMS.items():
                notes = notes.replace(plain, symbol)
            text += f"\\par\\smallskip\n{{\\footnotesize\n{_wrapped(notes)}\\par}}\n"
        # After a line break, a bracket or a star would be read as its argument.
        text = re.sub(r"(?m)^ (?=[\[*])", " {}", text)
        return text.replace("±", r"$\pm$").replace("|", r"\textbar{}")

    def files(self, stem: str, rows: Sequence[Row]) -> dict[str, bytes]:
        """The CSV file holds `rows`, with every digit."""
        texts = {"md": self.markdown(), "tex": self.latex(), "csv": rows_as_csv(rows)}
        return {f"{stem}.{suffix}": text.encode() for suffix, text in texts.items()}

    @property
    def _headings(self) -> list[str]:
        return list(dict.fromkeys(heading for line in self.lines for heading in line))

    def _two_headings(self) -> str:
        parts = (_escaped(heading).rpartition(" ") for heading in self._headings)
        pairs = [(a, c) if c in self.radii else ("", a + b + c) for a, b, c in parts]
        upper, rules, first = [], "", 1
        for name, group in itertools.groupby(name for name, _ in pairs):
            span = len(list(group))
            upper += [f"\\multicolumn{{{span}}}{{c}}{{{name}}}"] if name else [""] * span
            rules += f"\\cmidrule(lr){{{first}-{first + span - 1}}}" if name else ""
            first += span
        lower = " & ".join(heading for _, heading in pairs)
        return f" {' & '.join(upper)} \\\\\n{rules}\n {lower} \\\\"

    def _render(self, style: str, special: re.Pattern[str] | None) -> str:
        headings = self._headings
        cells = [[" ".join(line.get(h, "-").split()) for h in headings] for line in self.lines]
        if special:
            cells = [[re.sub(special, r"\\\1", cell) for cell in line] for line in cells]
        alignment = ["left"] * self.words + ["right"] * (len(headings) - self.words)
        return tabulate(cells, headings, style, disable_numparse=True, colalign=alignment) + "\n"


def joined(tables: Sequence[Table], stem: str) -> dict[str, bytes]:
    """Tables one after another, as a Markdown and a LaTeX file."""
    return {
        f"{stem}.md": "\n".join(table.markdown() for table in tables).encode(),
        f"{stem}.tex": "\n\\bigskip\n".join(table.latex() for table in tables).encode(),
    }


def grouped(rows: Iterable[Row], keys: Sequence[str]) -> list[list[Row]]:
    """Rows that agree on `keys`, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return list(groups.values())


def summary(values: Iterable[float | None], factor: float, decimals: int) -> str:
    """The mean as text, with the sample standard deviation if there are several values."""
    known = [value * factor for value in values if value is not None]
    if not known:
        return "-"
    spread = f" ± {statistics.stdev(known):.{decimals}f}" if len(known) > 1 else ""
    return f"{statistics.mean(known):.{decimals}f}{spread}"


def left_out(row: Row) -> dict[str, str]:
    """A cell that counts the test samples that were dropped as training samples, if any were."""
    return {"left out (in training set)": str(row["overlap"])} if row.get("overlap") else {}


def accuracies(
    rows: Sequence[Row], keys: Sequence[str] = KEYS, **more: tuple[str, float, int]
) -> Table:
    """The accuracy table. `more` adds columns, each a field's (heading, factor, decimals)."""
    lines = []
    for group in grouped(rows, keys):
        row = group[0]
        line = {key: "none" if row[key] is None else str(row[key]) for key in (*keys, "samples")}
        line["eps"] = show_budget(row["eps"]) + UNITS[row.get("unit")]
        line |= left_out(row)
        if row["confidence"] and "certifier" in line:
            line["certifier"] += f" ({100 * row['confidence']:.12g}%)"
        for name, (heading, factor, decimals) in (_MEASURES | more).items():
            if name in row:
                line[heading] = summary((r[name] for r in group), factor, decimals)
        lines.append(line)
    return Table(lines, words=len(keys) - 1)


def as_csv(headings: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    text = io.StringIO()
    csv.writer(text).writerows([headings, *([inert(cell) for cell in line] for line in lines)])
    return text.getvalue()


def rows_as_csv(rows: Sequence[Row]) -> str:
    """A field that holds a mapping becomes one column for each of its keys."""
    flat = [
        {
            f"{field}.{key}" if key else field: item
            for field, value in row.items()
            for key, item in (value if isinstance(value, dict) else {"": value}).items()
        }
        for row in rows
    ]
    fields = list(dict.fromkeys(field for row in flat for field in row))
    return as_csv(fields, ([row.get(field) for field in fields] for row in flat))
