"""`kvdelta bench --report`: one HTML page that needs no other file."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.2rem; margin-top: 2.5rem } img { width: 100% }
div { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { padding: 0.2rem 0.6rem; text-align: right; border-bottom: 1px solid #ddd; font-variant-numeric: tabular-nums }
td { white-space: nowrap } th:nth-child(-n+2), td:nth-child(-n+2) { text-align: left }
"""


def section(
    title: str, about: str, figure: Any, headings: Sequence[str] = (), rows: Iterable[Sequence[str]] = ()
) -> str:
    """Return the HTML of a heading, a sentence, a matplotlib figure and, if there are `headings`, a table."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    figure.savefig(drawing := io.BytesIO(), format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
    image = f'<img alt="{html.escape(title)}" src="{source}">'
    headings = [heading.replace("/\n", "/") for heading in headings]  # Undo the line breaks meant for a terminal.
    table = f"<div><table>{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table></div>"
    return f"<h2>{html.escape(title)}</h2><p>{html.escape(about)}</p>{image}{table if headings else ''}"


def page(title: str, sections: Sequence[str]) -> bytes:
    head = (
        f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{html.escape(title)}</title>'
    )
    body = f"<h1>{html.escape(title)}</h1>{''.join(sections)}"
    return f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>{body}</html>'.encode(errors="replace")
