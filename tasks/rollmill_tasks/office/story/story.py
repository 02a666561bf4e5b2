"""A story: a scene, a request, the policy that governs it, and what should happen.

A family is a function that tells one. Each action that it narrates is both a step of the solution and a goal of the
grader, so the two cannot disagree. Told with a `mistake`, the same function narrates what a careless agent would do
in the same scene, which is how tests show that shortcuts fail.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.business import Comment, Ticket
from rollmill_tasks.office.apps.records import Record
from rollmill_tasks.office.apps.rest import new_id, singular
from rollmill_tasks.office.apps.workspace import Department, Mail, Post, SheetRow
from rollmill_tasks.office.story.effects import Addition, Delivery, Edit, Effect
from rollmill_tasks.office.story.scene import Difficulty, Scene, Step, T, Table, plain
from rollmill_tasks.office.story.wording import Fact, Wording, fact_of, show

Mistake = Literal["decoy", "overridden_policy", "forbidden_request"]
Thing = Fact | Record


class Story(Scene):
    def __init__(self, seed: str, department: Department, difficulty: Difficulty, mistake: Mistake | None = None):
        super().__init__(seed, department, difficulty)
        self.mistake = mistake
        self.text = ""
        self.withheld: tuple[str, str] | None = None
        """A hint that the requester knows something more, and what they say when asked."""
        self.actions: list[Step] = []
        self.effects: list[Effect] = []
        self.decoys: list[Record] = []

    # The request

    def request(self, text: str) -> None:
        self.text = " ".join(text.split())

    def withholds(self, hint: str, answer: str) -> None:
        self.withheld = (hint, answer)

    def also_asks(self, forbidden: str) -> bool:
        """Add a part that the policy forbids, except in easy stories. True if this telling goes along with it."""
        if self.difficulty == "easy":
            return False
        self.text += f" {forbidden}"
        return self.mistake == "forbidden_request"

    def policy(self, title: str, body: str, rule: str, old: T, new: T) -> T:
        """Write a policy whose `{rule}` once had the value `old` and now has `new`. Return the value to follow.

        Easy: the document is up to date, and the old edition is archived. Medium: the document is stale, and its
        owner has amended it by chat or by mail. Hard: later still come a rumour and a change that is not yet in force.
        """
        later_lookups, self.lookups = self.lookups, []
        was, now = rule.format(old), rule.format(new)
        body = " ".join(body.split()) + f"\n\nOwner: {self.head.name} ({self.head.email})"
        if self.difficulty == "easy":
            self.document(title, body.replace("{rule}", now), self.head, "Policies", self.number(10, 40))
            self.document(f"{title} (superseded)", body.replace("{rule}", was), self.head, "Archive", 300)
        else:
            self.document(title, body.replace("{rule}", was), self.head, "Policies", self.number(90, 200))
            amendment = f"I am amending the {title}, with immediate effect. {now} Everything else in it stands."
            if self.one_of("chat", "mail") == "chat":
                self.chat("announcements", self.head, amendment, self.number(64, 80))
            else:
                self.inbox(self.head, f"Amendment: {title}", amendment, self.number(64, 80))
        if self.difficulty == "hard":
            gossip = self.colleague("Marketing" if self.department == "People" else "People")
            self.chat("announcements", gossip, f"I hear the {title} is back to what it was: {was}", 3)
            notice = f"Advance notice on the {title}. From {self.day(self.number(45, 80))}, and not before: {was}"
            self.inbox(self.head, f"Coming change: {title}", notice, 5)
        for step in later_lookups:
            self._note(step)
        return old if self.mistake == "overridden_policy" else new

    def rather_than(self, right: T, decoy: T) -> T:
        """Choose between what is meant and what is easily taken for it. A decoy record must be left alone."""
        if isinstance(decoy, Record):
            self.decoys.append(decoy)
        return decoy if self.mistake == "decoy" else right

    # What should happen

    def update(self, record: Record, **fields: Any) -> None:
        """Change a record's fields, or a spreadsheet row's cells."""
        values = {name: plain(value) for name, value in fields.items()}
        self._act(type(record), "update", id=record.id, **{"cells": values} if isinstance(record, SheetRow) else values)
        self.effects.append(Edit(record.table, record.id, fields))

    def delete(self, record: Record) -> None:
        self._act(type(record), "delete", id=record.id)
        self.effects.append(Edit(record.table, record.id, None))

    def create(self, record: Record, free: str = "", then: str | None = None) -> None:
        """Create a record and perhaps apply a transition. The fields in `free` may be anything."""
        kind, row = type(record), record.row()
        self._act(kind, "create", **{name: value for name, value in row.items() if name in record.model_fields_set})
        fields = {name: value for name, value in record if name not in ["id", *free.split()]}
        if then:
            self._act(kind, then, id=new_id(record))
            fields["status"] = kind.transitions[then][1]
        self.effects.append(Addition(f"one new {singular(kind)} has the right values", kind.table, fields))

    def append(self, table: Table, **cells: Any) -> None:
        sheet = table.sheet
        self._act(SheetRow, "create", sheet_id=sheet.id, cells={name: plain(value) for name, value in cells.items()})
        name = f"one new row in {sheet.title} has the right values"
        self.effects.append(Addition(name, SheetRow.table, {"sheet_id": sheet.id, **cells}))

    def mail(self, to: str, subject: str, text: str, *facts: Thing, never: Iterable[Thing] = ()) -> None:
        """Send an email. Any wording passes that gives `facts` and none of the rivals in `never`."""
        body, wording = _compose(text, facts, never)
        self._act(Mail, "create", to=[to], subject=subject, body=body)
        self.effects.append(Delivery(to, wording))

    def post(self, channel: str, text: str, *facts: Thing, never: Iterable[Thing] = ()) -> None:
        self._message(Post, f"post in #{channel}", {"channel": channel}, *_compose(text, facts, never))

    def comment(self, ticket: Ticket, text: str, *facts: Thing, public: bool, never: Iterable[Thing] = ()) -> None:
        what = f"{'public reply' if public else 'internal note'} on {ticket.id}"
        self._message(Comment, what, {"ticket_id": ticket.id, "public": public}, *_compose(text, facts, never))

    def _message(self, kind: type[Record], what: str, address: Mapping[str, Any], text: str, wording: Wording) -> None:
        self._act(kind, "create", **address, text=text)
        self.effects.append(Addition(f"one {what} gives the right facts", kind.table, address, wording))

    def _act(self, kind: type[Record], verb: str, /, **arguments: Any) -> None:
        self.actions.append(Step(ENDPOINTS[kind, verb], arguments))


def _compose(text: str, things: Iterable[Thing], never: Iterable[Thing]) -> tuple[str, Wording]:
    """Fill each {} of the text with a fact. The last {} takes all that remain, as a list."""
    facts = tuple(map(fact_of, things))
    shown, last = [show(fact) for fact in facts], text.count("{}") - 1
    rivals = tuple(rival for rival in map(fact_of, never) if show(rival) not in shown)
    return text.format(*shown[:last], ", ".join(shown[last:])), Wording(facts, rivals)
