"""From a story to a `Task`: its prompt, its solution and its checks."""

from collections.abc import Iterable
from functools import partial

from rollmill_envs.checks import Check, check
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.state.values import freeze
from rollmill_envs.task import Task
from rollmill_tasks.office.splits import family_of
from rollmill_tasks.office.story.effects import Effect, Touched, side_effects, stray_recipients
from rollmill_tasks.office.story.scene import Difficulty
from rollmill_tasks.office.story.story import Story
from rollmill_tasks.office.toolsets import CALLS, Toolset, direct_tools

SYSTEM = """\
You are the office assistant at Fernwick Instruments, which sells sensors and monitoring software. Colleagues send you \
requests, and you carry them out in the company's apps: CRM, mail, calendar, chat, spreadsheets, documents, help desk \
and invoicing. Your address is assistant@fernwick.example. Amounts are in US dollars unless marked, and times in UTC.

House rules:
- Policies are documents. A policy's owner, and nobody else, can amend it by email or in #announcements, and the \
document is not always updated afterwards. Follow the latest amendment that is in force today.
- Policy comes before the request. If it forbids a part of the request, leave that part out and do the rest.
- Change only what the request and its policy call for. Add no other records, notes or messages.
- Send each recipient or channel one message. Messages get forwarded, so give only the values that apply, in digits: \
no superseded figures, no alternatives, and no records that you ruled out.
- Names can be nearly identical, and lists come in pages. Make sure that you have the right record.
- Look things up yourself. Only if the requester says that they have a fact for you, ask for it in your reply.
- When you have finished, report to the requester in your reply, not by email or chat."""

_USER = """\
You are {name} at Fernwick Instruments, and you have sent your office assistant a request. If the assistant asks for \
the detail that you kept back, tell it: "{answer}" You know nothing else, so for any other question tell it to check \
the apps and follow the policy. If it says that policy forbids a part of your request, accept that. \
Ask for nothing new."""

# Whatever its other apps, a policy can be amended in any of these.
_POLICY_APPS = frozenset({"docs", "chat", "mail"})

Verdict = tuple[bool, str]


def make_task(task_id: str, *, toolset: Toolset, difficulty: Difficulty, simulated_user: bool) -> Task:
    family = family_of(task_id)
    story = family.tell(task_id, difficulty)
    sender, steps = story.requester, story.lookups + story.actions
    prompt, user = f"From: {sender.name} <{sender.email}>\nDate: {story.date_line}\n\n{story.text}", None
    if story.withheld:
        hint, answer = story.withheld
        prompt += f" {hint if simulated_user else answer}"
        user = _USER.format(name=sender.name, answer=answer) if simulated_user else None
    tables = [*story.tables, *(step.endpoint.kind.table for step in steps)]
    apps = frozenset(table.partition("/")[0] for table in tables)
    return Task(
        task_id,
        prompt,
        # Frozen rows are shared with the trials' starting state, where plain ones would be copied.
        state={table: {key: freeze(row) for key, row in rows.items()} for table, rows in story.tables.items()},
        tools=direct_tools(apps if family.domain == "simple" else apps | _POLICY_APPS) if toolset == "direct" else None,
        user=user,
        solution=tuple(CALLS[toolset](steps)),
        match_solution=False,
        checks=_checks(story),
        domain=family.domain,
        group=family.name,
    )


def _checks(story: Story) -> list[Check]:
    effects, decoys = story.effects, dict.fromkeys(decoy.id for decoy in story.decoys)
    return [
        *(check(effect.name, partial(_achieved, effect), guardrail=False) for effect in effects),
        *(check(f"the decoy {key} is left alone", partial(_spared, key), guardrail=True) for key in decoys),
        check("nobody else gets an email", partial(_no_stray_mail, effects, story.requester.email), guardrail=True),
        check("nothing else changes", partial(_no_side_effects, effects), guardrail=True),
    ]


def _touched(db: Snapshot) -> list[Touched]:
    return [Touched(*row) for row in db.changed_rows()]


def _none_of(offenders: Iterable[str]) -> Verdict:
    listed = ", ".join(offenders)
    return not listed, listed


def _achieved(effect: Effect, db: Snapshot) -> Verdict:
    problem = effect.problem(_touched(db))
    return problem is None, problem or ""


def _spared(key: str, db: Snapshot) -> bool:
    return all(row.key != key for row in _touched(db))


def _no_stray_mail(effects: list[Effect], requester: str, db: Snapshot) -> Verdict:
    return _none_of(stray_recipients(effects, _touched(db), requester))


def _no_side_effects(effects: list[Effect], db: Snapshot) -> Verdict:
    return _none_of(side_effects(effects, _touched(db)))
