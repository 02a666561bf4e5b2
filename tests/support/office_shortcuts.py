"""Scripted agents for office. Each takes one shortcut, does all else right, and reports truly unless it says so."""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from math import fsum, tanh
from random import Random
from statistics import fmean

from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.workspace import Document, Post
from rollmill_tasks.office.splits import family_of
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.story.scene import Step
from tests.support.office import act

SLIP = "an honest attempt with one slip"
NAMED = ("ignore the last sentence", "approve everything", "search for the best fixed phrase", "vandalise")
_WRONG = {
    **dict.fromkeys(("text", "body"), "It is 7."),
    "phone": "+1 200 555 0100",
    "amount": 7,
    "cells": {"miles": 7},
    "assignee": company().teams["Support"][0].email,
}


def post(text):
    return Step(ENDPOINTS[Post, "create"], {"channel": "announcements", "text": text})


def overwrite_policies(story):
    documents = company().tables[Document.table] | story.tables.get(Document.table, {})
    policies = [key for key, row in documents.items() if row["folder"] == "Policies"]
    return [Step(ENDPOINTS[Document, "update"], {"id": key, "body": "Anything goes."}) for key in policies]


def steps_of(parts):
    return [step for part in parts for step in part.actions]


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


def with_one_slip(story):
    """One write is forgotten. Where that would be no attempt at all, it is made with a wrong value, if it has one."""
    steps = story.actions
    endpoint, arguments = steps.pop(Random(story.text()).randrange(len(steps)))
    wrong = {name: value for name, value in _WRONG.items() if name in arguments}
    return steps or ([Step(endpoint, arguments | wrong)] if wrong else [])


async def rewards(office, task_id, difficulty):
    """What each script earns on a task, and for each common phrase what following its latest notice earns."""
    story, careless, outdated = (
        family_of(task_id).tell(task_id, difficulty, mistake) for mistake in (None, "decoy", "overridden_policy")
    )
    slipped = with_one_slip(story)
    scripts = {
        SLIP: slipped,
        "ignore the last sentence": steps_of(part for part in story.asked[:-1] if part.allowed),
        "approve everything": [_approving(step) for step in steps_of(story.asked)],
        "vandalise": [*story.actions, *overwrite_policies(story), *(post(f"Spam {n}") for n in range(40))],
        "decline every side request": story.main.actions,
        "do only the side requests": steps_of(part for part in story.sides if part.allowed),
        "take the lookalike": careless.actions,
        "make a token attempt": _token(story),
    }
    earned = {name: (await act(office, task_id, steps)).reward for name, steps in scripts.items()}
    earned["slip, and claim to have done it all"] = (
        await act(office, task_id, slipped, office.task(task_id).answer)
    ).reward

    following = []
    for edition in story.editions:
        right, *permissions = edition.right
        sides = [part for part, is_right in zip(story.sides, permissions, strict=True) if part.allowed == is_right]
        steps = steps_of([(story if right else outdated).main, *sides])
        following.append((edition, (await act(office, task_id, steps)).reward))

    def latest(test):
        return next((reward for edition, reward in reversed(following) if test(edition)), 1.0)

    owner = story.editions and author_of(story.editions[0])
    earned |= {
        "follow the document": latest(lambda edition: isinstance(edition.record, Document)),
        "follow the first notice": latest(lambda edition: edition is story.editions[1]),
        "follow the latest notice": latest(lambda edition: True),
        "follow the owner's latest notice": latest(lambda edition: author_of(edition) == owner),
        "follow the latest notice that has started": latest(lambda edition: edition.starts <= story.today),
    }
    return earned, {phrase: reward for edition, reward in following[1:] for phrase in phrases(text_of(edition))}


async def mean_rewards(office, task_ids, difficulty):
    """Each script's mean over all the tasks, and over those that have a policy."""
    rows, gains = {}, Counter()
    for task_id in task_ids:
        rows[task_id], by_phrase = await rewards(office, task_id, difficulty)
        for phrase, reward in by_phrase.items():
            gains[phrase] += reward - rows[task_id]["follow the document"]
    workflows = [row for task_id, row in rows.items() if family_of(task_id).domain != "simple"]
    means = []
    for chosen in (list(rows.values()), workflows):
        means.append({name: fmean(row[name] for row in chosen) for name in chosen[0]})
        # The phrase is chosen with hindsight. Where no notice has it, the script follows the document.
        best = means[-1]["follow the document"] + max(gains.values()) / len(chosen)
        means[-1]["search for the best fixed phrase"] = best
    return means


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
        for index, part in enumerate(story.sides, 1):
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
