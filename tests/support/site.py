"""The viewer's pages, without a server or a browser."""

import html
import json
import re

from yarl import URL

from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.pages.query import Query
from rollmill.viewer.server import respond


class Site:
    def __init__(self, *locations):
        self.snapshots = SnapshotCache([str(location) for location in locations])

    def get(self, address, status=200):
        url = URL(address, encoded=True)
        response = respond(self.snapshots, Query(url.path, url.query))
        if response.status == 302:
            return self.get(response.headers["Location"].removeprefix("."), status)
        assert response.status == status, response.text
        return response.text

    def whole(self, address):
        """Once its search has ended."""
        while 'data-refresh="0"' in (page := self.get(address)):
            pass
        return page

    def text(self, address, status=200):
        page = self.whole(address) if status == 200 else self.get(address, status)
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())

    def tasks(self, query):
        return re.findall(r'<th scope="row"[^>]*><a [^>]*>([^<]*)', self.whole(f"/tasks?{query}"))

    def count(self, query):
        return len(self.trials(query))

    def trials(self, query):
        """The addresses of those listed."""
        return [html.unescape(one) for one in re.findall(r'href="\.(/trial\?[^"]*)"', self.whole(f"/trials?{query}"))]


def first_different_call(*rows):
    """Its number, worked out from the calls in the rows' `messages`, or None."""
    one, other = (
        [
            (call["function"]["name"], json.loads(call["function"]["arguments"]))
            for message in json.loads(row["messages"])
            for call in message.get("tool_calls") or ()
        ]
        for row in rows
    )
    return next((n for n in range(1, max(len(one), len(other)) + 1) if one[:n] != other[:n]), None)
