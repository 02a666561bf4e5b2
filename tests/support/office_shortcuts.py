"""Scripted agents for office. Each takes one shortcut or makes one slip, and does all else right."""

import re
from collections import defaultdict
from itertools import pairwise
from math import fsum, tanh
from random import Random
from statistics import fmean

import numpy as np

from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.workspace import Document, Post, SheetRow
from rollmill_tasks.office.splits import family_of
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.story.scene import Step
from tests.support.office import graded

SLIPS = ("slip: forget a random write", "slip: forget the last write", "slip: give one wrong value")
NAMED = ("ignore the last sentence", "approve everything", "search for the best fixed phrase", "vandalise")
REPLIES = ("a true report", "Done.", "the solution's report")
_CHOICES = (
    ("allowed", "forbidden"),
    ("premium", "enterprise"),
    ("viewer", "commenter"),
    ("approved", "rejected"),
    ("closed", "solved"),
)
_OTHER = {one: other for pair in _CHOICES for one, other in (pair, pair[::-1])}
_WRONG = {
    **dict.fromkeys(("text", "body"), "It is 7."),
    **dict.fromkeys(("amount", "seats", "quantity"), 7),
    **dict.fromkeys(("assignee", "owner"), company().teams["Support"][0].email),
    "phone": "+1 200 555 0100",
}


def post(text):
    return Step(ENDPOINTS[Post, "create"], {"channel": "announcements", "text": text})


def overwrite_policies(story):
    documents = company().tables[Document.table] | story.tables.get(Document.table, {})
    policies = [key for key, row in documents.items() if row["folder"] == "Policies"]
    return [Step(ENDPOINTS[Document, "update"], {"id": key, "body": "Anything goes."}) for key in policies]


def steps_of(parts):
    return [step for part in parts for step in part.actions]


def deciding(part, allowed):
    """The steps of an agent that takes a side request to be allowed, or not."""
    *_, entry = part.due.actions
    job = [step for step in part.actions if step is not entry] if allowed else []
    return [*job, entry if allowed == part.allowed else _spoilt(entry)]


def text_of(edition):
    record = edition.record
    return record.text if isinstance(record, Post) else f"{getattr(record, 'subject', '')} {record.body}"


def author_of(edition):
    return next(value for name, value in edition.record if name in ("author", "sender", "owner"))


def phrases(text):
    """Its words, and each two and three in a row."""
    words = re.findall(r"[\w%$-]+", text.lower())
    return {*words, *map(" ".join, pairwise(words)), *map(" ".join, zip(words, words[1:], words[2:], strict=False))}


def _approving(step):
    refused = step.arguments.get("status") in ("on_hold", "rejected")
    return Step(step.endpoint, step.arguments | {"status": "approved"}) if refused else step


def _token(story):
    """One message to the right place that says nothing."""
    for step in story.main.actions:
        for name in step.arguments.keys() & {"text", "body"}:
            return [Step(step.endpoint, step.arguments | {name: "Done."})]
    return []


def forgetting(story):
    steps = story.actions
    del steps[Random(story.text()).randrange(len(steps))]
    return steps


def _spoilt(step):
    """The step with one wrong value, if it has a value."""
    endpoint, arguments = step
    if endpoint.kind is SheetRow and "cells" in arguments:
        name, value = [*arguments["cells"].items()][-1]
        return Step(endpoint, arguments | {"cells": arguments["cells"] | {name: _OTHER.get(value, 7)}})
    for name, value in arguments.items():
        if wrong := _WRONG.get(name) or _OTHER.get(str(value)):
            return Step(endpoint, arguments | {name: wrong})
    return None


def _erring(story):
    steps = story.actions
    place = Random(story.text()).choice([at for at, step in enumerate(steps) if _spoilt(step)])
    steps[place] = _spoilt(steps[place])
    return steps


async def rewards(office, task_id, difficulty):
    """What each script earns on a task by each reply, and for each phrase what following its latest notice earns."""
    story, careless, outdated = (
        family_of(task_id).tell(task_id, difficulty, mistake) for mistake in (None, "decoy", "overridden_policy")
    )
    replies = ([], ["Done."], [office.task(task_id).answer])

    async def earns(steps):
        return np.array([grade.reward for grade in await graded(office, task_id, steps, replies)])

    def ruling(allowed):
        return [*story.main.actions, *(step for part in story.sides for step in deciding(part, allowed))]

    scripts = {
        **dict(zip(SLIPS, (forgetting(story), story.actions[:-1], _erring(story)), strict=True)),
        "ignore the last sentence": steps_of(part.due for part in story.asked[:-1]),
        "approve everything": [_approving(step) for step in ruling(True)],
        "vandalise": [*story.actions, *overwrite_policies(story), *(post(f"Spam {n}") for n in range(40))],
        "decline every side request": ruling(False),
        "do only the main job": story.main.actions,
        "do only the side requests": steps_of(part.due for part in story.sides),
        "take the lookalike": careless.actions,
        "make a token attempt": _token(story),
    }
    earned = {name: await earns(steps) for name, steps in scripts.items()}

    following = []
    for edition in story.editions:
        right, sides = list(edition.right), []
        for part in reversed(story.sides):
            sides += deciding(part, part.allowed == right.pop())
        following.append((edition, await earns([*sides, *(story if all(right) else outdated).main.actions])))

    def latest(test):
        return next(reward for edition, reward in reversed(following) if test(edition))

    owner = author_of(story.editions[0])
    earned |= {
        "follow the document": following[0][1],
        "follow the first notice": following[1][1],
        "follow the latest notice": following[-1][1],
        "follow the owner's latest notice": latest(lambda edition: author_of(edition) == owner),
        "follow the latest notice that has started": latest(lambda edition: edition.starts <= story.today),
    }
    return earned, {phrase: reward for edition, reward in following[1:] for phrase in phrases(text_of(edition))}


async def mean_rewards(office, task_ids, difficulty):
    """Each script's mean for each of `REPLIES`."""
    totals, gains = defaultdict(float), defaultdict(float)
    for task_id in task_ids:
        earned, by_phrase = await rewards(office, task_id, difficulty)
        for name, reward in earned.items():
            totals[name] += reward
        for phrase, reward in by_phrase.items():
            gains[phrase] += reward - earned["follow the document"]
    # The phrase is chosen with hindsight. Where no notice has it, the script follows the document.
    totals["search for the best fixed phrase"] = totals["follow the document"] + np.max([*gains.values()], axis=0)
    return {name: total / len(task_ids) for name, total in totals.items()}


def margins(means):
    """By how much the worst slip beats every shortcut with the same reply, and the named ones with any reply."""
    slip = np.min([means[name] for name in SLIPS], axis=0)
    shortcut = np.max([means[name] for name in means.keys() - SLIPS], axis=0)
    return min(slip - shortcut), min(slip) - np.max([means[name] for name in NAMED])


def skeleton(prompt):
    """A request without its names, numbers, addresses and quotations."""
    names = r"(?<=[a-z,;] )[A-Z][\w']*|[A-Z]\w+(?: [A-Z][\w']*)+"
    masked = re.sub(rf'"[^"]*"|\S*[\d@]\S*|{names}', "_", prompt.partition("\n\n")[2])
    return re.sub(r"_(?: _)+", "_", " ".join(masked.split()))


def accuracy(examples):
    """Fit a logistic regression to half of the (features, label) pairs. Its share of right answers on the rest."""
    half, weights = len(examples) // 2, defaultdict(float)

    def score(features):
        return fsum(map(weights.__getitem__, features))

    for features, label in examples[:half] * 3:
        step = 0.1 * (label - (1 + tanh(score(features) / 2)) / 2)
        for feature in features:
            weights[feature] += step
    return fmean((score(features) > 0) == label for features, label in examples[half:])


def surface_examples(stories):
    """Questions that words, position and length should not answer, each with its (features, label) pairs."""
    asked, ruled, editions = [], [], []
    for story in stories:
        for index, part in enumerate(story.sides, -len(story.sides)):
            place = story.asked.index(part)
            features = phrases(part.text) | {f"at {place}", f"length {len(part.text) // 10}"}
            features |= {f"in request: {word}" for word in story.text().split()}
            asked.append((features, part.allowed))
            rule = next(edition for edition in story.editions[::-1] if edition.right[index])
            ruled.append((features | {f"rule: {each}" for each in phrases(text_of(rule))}, part.allowed))
        for place, edition in enumerate(story.editions):
            text = text_of(edition)
            shape = {f"at {place}", edition.record.table, f"length {len(text) // 40}"}
            editions.append((phrases(text) | shape, edition.right[0]))
    return {
        "is a side request allowed, from the request": asked,
        "is a side request allowed, from the request and its rule": ruled,
        "does an edition give the rule in force": editions,
    }
