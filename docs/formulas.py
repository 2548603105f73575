"""A MkDocs hook that turns formulas into MathML, so that the site needs no script from elsewhere."""

import html
import re

from latex2mathml.converter import convert

FORMULA = re.compile(r'<(span|div) class="arithmatex">(?:\\\()?(.*?)(?:\\\))?</\1>', re.DOTALL)


def on_page_content(page_html: str, **_: object) -> str:
    return FORMULA.sub(mathml, page_html)


def mathml(found: re.Match[str]) -> str:
    latex = html.unescape(found[2])
    return convert(latex) if found[1] == "span" else f"<p>{convert(latex, display='block')}</p>"
