"""Tables as Markdown and LaTeX."""

import re
from typing import NamedTuple

_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "α": r"$\alpha$",
        "±": r"$\pm$",
        "†": r"$\dagger$",
        "[": "{[}",
        "\n": " ",
    }
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
)


class Table(NamedTuple):
    """A table of unescaped text."""

    title: str
    header: list[str]
    rows: list[list[str]]


def escape_markdown(text: str) -> str:
    """Escape text for one line of Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def format_markdown(table: Table) -> str:
    """Format a table as Markdown, without its title."""
    rows = (table.header, ["---"] * len(table.header), *table.rows)
    return "".join(f"| {' | '.join(map(escape_markdown, row))} |\n" for row in rows)


def format_latex(table: Table) -> str:
    """Format a table as a LaTeX `table` environment."""
    header, *body = (
        " & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in (table.header, *table.rows)
    )
    opening = rf"\begin{{table}}\centering\small\caption{{{table.title.translate(_LATEX_ESCAPES)}}}"
    opening += rf"\begin{{tabular}}{{{'l' * len(table.header)}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}\end{table}", ""])
