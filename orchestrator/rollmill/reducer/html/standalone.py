"""A report as one HTML file that needs nothing else."""

import base64
import hashlib
from typing import TYPE_CHECKING

from markupsafe import Markup

from rollmill.reducer.html.overview import overview_of
from rollmill.reducer.html.rendering import asset, template_environment

if TYPE_CHECKING:
    from rollmill.reducer.report import Report


def html_report(report: "Report") -> str:
    style, script = asset("viewer.css"), asset("viewer.js")
    policy = f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    template = template_environment().get_template("report.html")
    overviews = [overview_of(report, remarks.suite) for remarks in report.suites]
    page = template.render(overviews=overviews, policy=policy, style=Markup(style), script=Markup(script))
    # As ASCII, it is right whatever encoding the shell that redirects it uses.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
