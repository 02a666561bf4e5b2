"""A report as one HTML file that needs nothing else."""

import base64
import hashlib

from markupsafe import Markup

from rollmill.reducer.report import Report
from rollmill.viewer.pages.overview import overviews
from rollmill.viewer.rendering import asset, render


def html_report(report: Report) -> str:
    style, script = asset("viewer.css"), asset("viewer.js")
    policy = f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    page = render("report.html", overviews=overviews(report), policy=policy, style=Markup(style), script=Markup(script))
    # As ASCII, it is right whatever encoding the shell that redirects it uses.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
