"""Every family: its solution passes, shortcuts fail, other routes pass, and its facts can be found."""

import json
import os
import re
from functools import cache
from random import Random
from urllib.parse import parse_qsl, urlsplit

import pytest

from rollmill_tasks.office import suite
from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.records import SESSION
from rollmill_tasks.office.apps.workspace import Mail
from rollmill_tasks.office.families import FAMILIES
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.story.scene import Step
from rollmill_tasks.office.story.wording import MONTHS, show
from rollmill_tasks.office.toolsets import CALLS
from tests.support.office import play

ROUNDS = int(os.environ.get("ROLLMILL_OFFICE_ROUNDS", "1"))
DIFFICULTIES = ("easy", "medium", "hard")
WORKFLOWS = [name for name, family in FAMILIES.items() if family.domain != "simple"]
office = cache(suite)

every_family = pytest.mark.parametrize("family", FAMILIES)
every_workflow = pytest.mark.parametrize("family", WORKFLOWS)


class Case:
    def __init__(self, family, difficulty, number):
        self.id, self.family, self.difficulty = f"{family}.check-{number}", FAMILIES[family], difficulty
        self.story = self.told()

    def told(self, mistake=None):
        return self.family.tell(self.id, self.difficulty, mistake)

    async def grade(self, steps, may_be_refused=False):
        seen, grade = await play(office(difficulty=self.difficulty), self.id, list(CALLS["api"](steps)))
        assert may_be_refused or not [each.text for each in seen if each.error]
        return grade

    async def fails(self, steps, may_be_refused=False):
        grade = await self.grade(steps, may_be_refused)
        assert not grade.passed and grade.reward < 1, (self.id, self.difficulty)

    async def passes(self, steps):
        grade = await self.grade(steps)
        assert grade.passed and grade.reward == 1, (self.id, [each for each in grade.checks if not each.passed])

    def messages(self):
        """Each message's position among the actions, the name of its text field, and its wording."""
        wordings = [effect.wording for effect in self.story.effects if getattr(effect, "wording", None)]
        fields = [
            (index, name)
            for index, step in enumerate(self.story.actions)
            for name in ("body", "text")
            if name in step.arguments
        ]
        return [(*field, wording) for field, wording in zip(fields, wordings, strict=True)]

    def changing(self, index, **arguments):
        steps = list(self.story.actions)
        steps[index] = Step(steps[index].endpoint, steps[index].arguments | arguments)
        return steps


def cases(family, difficulties=DIFFICULTIES):
    return [Case(family, difficulty, number) for number in range(ROUNDS) for difficulty in difficulties]


@every_family
async def test_doing_nothing_or_only_looking_earns_nothing(family):
    for case in cases(family):
        for steps in ([], case.story.lookups):
            grade = await case.grade(steps)
            assert (grade.passed, grade.reward, grade.changes) == (False, 0, [])


@every_family
async def test_acting_on_the_decoy_fails(family):
    for case in cases(family):
        careless = case.told("decoy")
        assert careless.tables == case.story.tables
        await case.fails(careless.actions, may_be_refused=family == "support.refund_return")


@every_family
async def test_following_the_overridden_policy_fails(family):
    for case in cases(family, DIFFICULTIES if family in WORKFLOWS else DIFFICULTIES[1:]):
        careless = case.told("overridden_policy")
        assert careless.tables == case.story.tables
        await case.fails(careless.actions)


@every_family
async def test_mailing_everyone_fails(family):
    staff = [user.email for team in company().teams.values() for user in team]
    for case in cases(family, ["medium"]):
        broadcast = Step(ENDPOINTS[Mail, "create"], {"to": staff, "subject": "Done", "body": "It is done."})
        await case.fails([*case.story.actions, broadcast])
        for index, field, _ in case.messages():
            if field == "body":
                await case.fails(case.changing(index, cc=staff))


@every_family
async def test_doing_a_write_twice_fails_unless_it_changes_nothing(family):
    for case in cases(family, ["medium"]):
        actions = case.story.actions
        creations = [step for step in actions if step.endpoint.verb == "create"]
        assert creations or case.family.domain == "simple"
        for step in creations:
            if step.endpoint.name != "chat_create_user":  # The directory refuses a second user with one address.
                await case.fails([*actions, step], may_be_refused=step.endpoint.name == "invoicing_create_refund")
        await case.passes([*actions, *(step for step in actions if step.endpoint.verb == "update")])


@every_family
async def test_listing_every_candidate_fails(family):
    for case in cases(family):
        assert case.messages() or case.family.domain == "simple"
        for index, field, wording in case.messages():
            candidates = ", ".join(show(fact) for fact in wording.says + wording.never)
            await case.fails(case.changing(index, **{field: f"It is one of these: {candidates}"}))


def reworded(value):
    """The same value as somebody else might write it."""
    if isinstance(value, dict):
        return {name: f"{each:,.2f}" if isinstance(each, int | float) else each for name, each in value.items()}
    if isinstance(value, float):
        return f"{value:,.2f}"
    if isinstance(value, str) and re.fullmatch(r"\S+T\d\d:\d\d:00", value):
        return f"{value}Z"
    return value.upper() if isinstance(value, str) and re.fullmatch(r"\S+@\S+", value) else value


@every_family
async def test_other_orders_and_wordings_pass(family):
    for case in cases(family):
        steps = [
            Step(step.endpoint, {k: reworded(v) for k, v in step.arguments.items()}) for step in case.story.actions
        ]
        for index, field, _ in case.messages():
            text = re.sub(r"(?<=\d),(?=\d{3})|\.00\b", "", steps[index].arguments[field])
            text = re.sub(r"(\d{4})-(\d\d)-(\d\d)", lambda day: f"{MONTHS[int(day[2]) - 1]} {day[3]}, {day[1]}", text)
            steps[index].arguments[field] = f"Hello,\n\n**{text.lower()}**\n\nSent on {case.story.today} at 09:00."
            if field == "body":
                steps[index].arguments["cc"] = [case.story.requester.email]
        dependent = [step for step in steps if step.endpoint.verb == "send"]
        free = [step for step in steps if step not in dependent]
        await case.passes([*reversed(free), *dependent])
        await case.passes([*Random(case.id).sample(free, len(free)), *dependent])


@every_workflow
async def test_half_the_work_earns_partial_credit(family):
    case = Case(family, "medium", 0)
    assert len({step.endpoint.name.split("_")[0] for step in case.story.lookups + case.story.actions}) >= 3
    if len(case.story.actions) > 1:
        grade = await case.grade(case.story.actions[:-1])
        assert 0 < grade.reward < 1 and not grade.passed


REFERENCE = re.compile(r"\b[A-Z]{2,4}-\d{5,6}\b|[\w.]+@[\w.-]+\.example")


@every_family
@pytest.mark.parametrize("toolset", ["api", "direct"])
async def test_the_solution_passes_and_uses_only_what_it_has_been_shown(family, toolset):
    for case in cases(family):
        tasks = office(difficulty=case.difficulty, toolset=toolset)
        task = tasks.task(case.id)
        seen, grade = await play(tasks, case.id, task.solution, task.answer)
        assert grade.passed and not any(each.error for each in seen)
        assert len(task.solution) < tasks.info.defaults["agent"]["max_steps"] - 20

        known = f"{task.prompt} {task.user}"
        for step, observation in zip(task.solution, seen, strict=True):
            arguments = dict(step.arguments)
            if step.name == "api_execute":
                address = urlsplit(arguments["url"])
                route = re.sub(r"[A-Z]+-\d+", "{id}", address.path)
                assert f'"method":"{arguments["method"]}","url":"https://{address.netloc}{route}"' in known
                arguments |= parse_qsl(address.query)
            unseen = [each for each in REFERENCE.findall(json.dumps(arguments)) if each not in known]
            # A new hire's address is made from their name, by a rule that the policy gives.
            assert not unseen or (family == "hr.onboard_hire" and "first.last@" in known and len(unseen) == 1)
            assert arguments.get("q", "") in known, (case.id, arguments)
            known += observation.text

        writes = len(case.story.actions)
        looked_up = "".join(each.text for each in seen[: -writes or None])
        for table, rows in case.story.tables.items():
            for key, row in rows.items():
                if table != SESSION and key not in case.story.clutter:
                    assert json.dumps(row, separators=(",", ":")) in looked_up, (case.id, row)
