"""A picture of outputs before and after RL."""

import textwrap
from html import escape

_COLUMNS = [(16, 14), (150, 46), (510, 46)]  # each one's x, and the characters in its lines
_WIDTH = 870
_LINE_HEIGHT = 19
_MOST_LINES = 4
_STYLE = "text{font:14px sans-serif;fill:#222}.bold{font-weight:bold}line{stroke:#ddd}"


def _lines(text: str, characters: int) -> list[str]:
    return textwrap.wrap(text.replace("\n", " | "), characters, max_lines=_MOST_LINES, placeholder=" …")


def before_and_after(rows: list[tuple[str, str, str]]) -> str:
    """An SVG table from rows of a task, its output before RL, and its output after."""
    elements = []
    top = 0
    for row_number, row in enumerate([("", "Before RL", "After RL"), *rows]):
        cells = [_lines(text, characters) for text, (_, characters) in zip(row, _COLUMNS, strict=True)]
        for column, lines in enumerate(cells):
            x, _ = _COLUMNS[column]
            weight = "bold" if row_number == 0 or column == 0 else "plain"
            for n, line in enumerate(lines, 1):
                elements.append(f'<text class="{weight}" x="{x}" y="{top + n * _LINE_HEIGHT}">{escape(line)}</text>')
        top += max(map(len, cells)) * _LINE_HEIGHT + 10
        elements.append(f'<line x1="0" x2="{_WIDTH}" y1="{top}" y2="{top}"/>')

    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top + 1}" width="{_WIDTH}">'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, f"<style>{_STYLE}</style>", background, *elements, "</svg>\n"])
