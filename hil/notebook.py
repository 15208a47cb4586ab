"""The display of results in a Jupyter notebook."""

import re
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar

CSS_CLASSES = "hil tex2jax_ignore mathjax_ignore"  # so that a user's text is not typeset as TeX
PAGE_PATTERN = re.compile(r"<style>(.*?)</style>.*?<body>(.*)</body>", re.DOTALL)


class NotebookDisplay:
    """A base class that makes a result show as tables and figures in a notebook.

    `PAGE_RENDERER` names, as "module:function", a function that returns the HTML page of a result.
    It is imported on first use, since it needs matplotlib. By default the page is report.html in
    the result's `folder`.
    """

    PAGE_RENDERER: ClassVar[str] = "hil.notebook:read_report_page"

    def _repr_html_(self) -> str | None:
        """Return the body of the page with its styles scoped to it, or None if there is no page."""
        if not (match := PAGE_PATTERN.search(resolve_name(self.PAGE_RENDERER)(self))):
            return None
        style = match[1].replace(" body {", " & {")
        return f'<div class="{CSS_CLASSES}"><style>.hil {{{style}}}</style>{match[2]}</div>'


def read_report_page(result: object) -> str:
    """Return report.html in the `folder` of `result`, or an empty string if there is none."""
    path = Path(vars(result)["folder"], "report.html")
    return path.read_text(encoding="utf-8") if path.is_file() else ""
