"""A MkDocs hook that turns formulas into MathML, so that the site needs no script from elsewhere."""

import html
import re

from latex2mathml.converter import convert

FORMULA = re.compile(r'<(span|div) class="arithmatex">(?:\\\()?(.*?)(?:\\\))?</\1>', re.DOTALL)


def on_page_content(page_html: str, **_: object) -> str:
    displays = {"span": "inline", "div": "block"}
    return FORMULA.sub(lambda found: convert(html.unescape(found[2]), display=displays[found[1]]), page_html)
