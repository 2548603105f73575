"""A report as one HTML page."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

import jinja2


def render(report: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"base64": _base64, "sha256": _sha256, "shown_as": _shown_as}
    templates.globals["labelling_task"] = _labelling_task
    script = resources.files(__package__).joinpath("labelling.js").read_text("utf-8")
    return templates.get_template("report.html.jinja").render(report=report, script=script)


def _labelling_task(report: Any) -> dict[str, Any]:
    """What labelling.js reads. It keeps the answers under `key`, which other images or classes never share."""
    questions = [(it.cell, it.use, _base64(it.jpeg)) for it in report.questions]
    return {
        "key": _sha256(json.dumps([questions, report.class_cells])),
        "classes": [{"name": name, "cell": cell} for name, cell in zip(report.names, report.class_cells, strict=True)],
        "questions": [{"cell": it.cell, "use": it.use, "guesses": it.guesses} for it in report.questions],
        "earlier": report.earlier_labels,
    }


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _sha256(text: str) -> str:
    return _base64(hashlib.sha256(text.encode()).digest())


def _shown_as(value: float, kind: str) -> str:
    return format(value, {"count": ",", "share": ".1%", "number": ".2f" if value < 100 else ".0f"}[kind])
