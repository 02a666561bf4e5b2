"""A story: a scene, a request, the policy that governs it, and what should happen.

A family is a function that tells one. Each action that it narrates is both a step of the solution and a goal of the
grader, so the two cannot disagree. Told with a `mistake`, the same function narrates what a careless agent would do
in the same scene, which is how tests show that shortcuts fail.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.business import Comment, Ticket
from rollmill_tasks.office.apps.records import Record
from rollmill_tasks.office.apps.rest import new_id, singular
from rollmill_tasks.office.apps.workspace import Department, Mail, Post, SheetRow
from rollmill_tasks.office.story.effects import Addition, Delivery, Edit, Effect
from rollmill_tasks.office.story.phrasing import asking, letter
from rollmill_tasks.office.story.policies import Edition, Rule, permission, publish
from rollmill_tasks.office.story.scene import Difficulty, Scene, Step, T, Table, plain
from rollmill_tasks.office.story.wording import Fact, Wording, fact_of, show

Mistake = Literal["decoy", "overridden_policy"]
Thing = Fact | Record
SideRequest = Callable[["Story"], tuple[str, str]]

_SIDE_REQUESTS = {"easy": 0, "medium": 2, "hard": 2}
_ROUTINE = "[Carry out|Do] [as asked|without further ado] any job that no numbered rule covers."
_LOGGING = """[For each request that a numbered rule covers, add|Each request under a numbered rule gets] one row in the
Decision log sheet, with the rule's number and the ruling: allowed or forbidden."""


@dataclass
class Part:
    """One thing that the requester asks for, and what carrying it out takes."""

    text: str = ""
    allowed: bool = True
    actions: list[Step] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    refusal: "Part | None" = None
    """What declining a forbidden one takes, so that ignoring it is not the same."""

    @property
    def due(self) -> "Part":
        return self.refusal or self


class Story(Scene):
    def __init__(
        self,
        seed: str,
        department: Department,
        difficulty: Difficulty,
        side_requests: Sequence[SideRequest],
        mistake: Mistake | None = None,
    ) -> None:
        super().__init__(seed, department, difficulty)
        self.mistake = mistake
        self.main = self._part = Part()
        self.sides: list[Part] = []
        self.asked = [self.main]
        """The parts in the order of the request."""
        self.withheld: tuple[str, str] | None = None
        """A hint that the requester knows something more, and what they say when asked."""
        self.editions: list[Edition] = []
        self._side_requests = side_requests
        self._policy: str | None = None
        self._letter = "{}"

    @property
    def wanted(self) -> list[Part]:
        return [part.due for part in (*self.sides, self.main)]

    @property
    def actions(self) -> list[Step]:
        return [step for part in self.wanted for step in part.actions]

    @property
    def effects(self) -> list[Effect]:
        return [effect for part in self.wanted for effect in part.effects]

    # The request

    def request(self, action: str, background: str = "") -> None:
        """Ask for the main job, under the policy if there is one. Both texts are templates for `vary`."""
        if self._policy is None and _SIDE_REQUESTS[self.difficulty]:
            self._publish("[Office assistant|Routine requests] [policy|rules|guide]", _ROUTINE, [])
        self.main.text = f"{self.vary(background)} {asking(self.rng, action, self._policy)}".lstrip()
        self.asked = self.shuffled([self.main, *self.sides])
        self._letter = letter(self.rng, ["{}"] * len(self.asked))

    def text(self, remark: str = "") -> str:
        """The whole request, with a remark after the main job."""
        return self._letter.format(*(f"{p.text} {remark}".strip() if p is self.main else p.text for p in self.asked))

    def withholds(self, hint: str, answer: str) -> None:
        self.withheld = (self.vary(hint), self.vary(answer))

    def policy(self, title: str, body: str, rule: str, old: T, new: T) -> T:
        """Write a policy in which `{rule}` has the value `new`, and `old` elsewhere. Return the one to follow."""
        rule = self.vary(rule)
        self._publish(title, body, [Rule(rule.format(new), rule.format(old))])
        return old if self.mistake == "overridden_policy" else new

    def _publish(self, title: str, body: str, rules: list[Rule]) -> None:
        """Draw the side requests, and write the policy with a rule on each."""
        self._policy = self.vary(title)
        misled = self.mistake == "overridden_policy" and not rules  # With no main rule, editions differ only in these.
        if count := _SIDE_REQUESTS[self.difficulty]:
            body, log = f"{body} {_LOGGING}", self.sheet("Decision log", "rule ruling", [])
            drawn = zip(self.rng.sample(self._side_requests, count), self.rng.sample(range(2, 40), count), strict=True)
            for side_request, number in drawn:
                allowed = self.one_of(True, False)
                self._part = part = Part(allowed=allowed != misled)
                topic, action = side_request(self)
                part.text = asking(self.rng, action)
                rules.append(permission(self, f"Rule {number}: {topic}", allowed))
                if not part.allowed:
                    self._part = part.refusal = Part()
                self.append(log, "rule", rule=number, ruling="allowed" if part.allowed else "forbidden")
                self.sides.append(part)
        self._part = self.main
        later_lookups, self.lookups = self.lookups, []
        self.editions = publish(self, self._policy, body, rules)
        for step in later_lookups:
            self._note(step)

    def rather_than(self, right: T, decoy: T) -> T:
        """Choose between what is meant and what is easily taken for it."""
        return decoy if self.mistake == "decoy" else right

    # What should happen

    def update(self, record: Record, **fields: Any) -> None:
        """Change a record's fields, or a spreadsheet row's cells."""
        values = {name: plain(value) for name, value in fields.items()}
        self._act(type(record), "update", id=record.id, **{"cells": values} if isinstance(record, SheetRow) else values)
        self._part.effects.append(Edit(record.table, record.id, fields))

    def delete(self, record: Record) -> None:
        self._act(type(record), "delete", id=record.id)
        self._part.effects.append(Edit(record.table, record.id, None))

    def transition(self, record: Record, verb: str) -> None:
        self._act(type(record), verb, id=record.id)
        self._part.effects.append(Edit(record.table, record.id, {"status": record.transitions[verb][1]}))

    def create(self, record: Record, free: str = "", then: str | None = None) -> None:
        """Create a record and perhaps apply a transition. The fields in `free` may be anything."""
        kind, row = type(record), record.row()
        self._act(kind, "create", **{name: value for name, value in row.items() if name in record.model_fields_set})
        fields = {name: value for name, value in record if name not in ["id", *free.split()]}
        if then:
            self._act(kind, then, id=new_id(record))
            fields["status"] = kind.transitions[then][1]
        self._part.effects.append(Addition(f"one new {singular(kind)} has the right values", kind.table, fields))

    def append(self, table: Table, key: str = "", **cells: Any) -> None:
        """Add a row. Where a sheet gets several, the column `key` tells them apart."""
        sheet = table.sheet
        self._act(SheetRow, "create", sheet_id=sheet.id, cells={name: plain(value) for name, value in cells.items()})
        name = f"one new row in {sheet.title}{f' for {key} {cells[key]}' if key else ''} has the right values"
        self._part.effects.append(Addition(name, SheetRow.table, {"sheet_id": sheet.id, **cells}, key=key))

    def mail(self, to: str, subject: str, text: str, *facts: Thing, never: Iterable[Thing] = ()) -> None:
        """Send an email. Any wording passes that gives `facts` and none of the rivals in `never`."""
        body, wording = _compose(text, facts, never)
        self._act(Mail, "create", to=[to], subject=subject, body=body)
        self._part.effects.append(Delivery(to, wording))

    def post(self, channel: str, text: str, *facts: Thing, never: Iterable[Thing] = ()) -> None:
        self._message(Post, f"post in #{channel}", {"channel": channel}, *_compose(text, facts, never))

    def comment(self, ticket: Ticket, text: str, *facts: Thing, public: bool, never: Iterable[Thing] = ()) -> None:
        what = f"{'public reply' if public else 'internal note'} on {ticket.id}"
        self._message(Comment, what, {"ticket_id": ticket.id, "public": public}, *_compose(text, facts, never))

    def _message(self, kind: type[Record], what: str, address: Mapping[str, Any], text: str, wording: Wording) -> None:
        self._act(kind, "create", **address, text=text)
        self._part.effects.append(Addition(f"one {what} gives the right facts", kind.table, address, wording))

    def _act(self, kind: type[Record], verb: str, /, **arguments: Any) -> None:
        self._part.actions.append(Step(ENDPOINTS[kind, verb], arguments))


def _compose(text: str, things: Iterable[Thing], never: Iterable[Thing]) -> tuple[str, Wording]:
    """Fill each {} of the text with a fact. The last {} takes all that remain, as a list."""
    facts = tuple(map(fact_of, things))
    shown, last = [show(fact) for fact in facts], text.count("{}") - 1
    rivals = tuple(rival for rival in map(fact_of, never) if show(rival) not in shown)
    return text.format(*shown[:last], ", ".join(shown[last:])), Wording(facts, rivals)
