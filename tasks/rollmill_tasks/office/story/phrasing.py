"""Saying one thing in many ways. In a template, `[a|b]` is a choice, which may be empty or hold further choices."""

import re
from random import Random

_CHOICE = re.compile(r"\[([^][]*)\]")

_GREETINGS = "[|||Hi. |Hello. |Good morning. |Morning! |Hi there. |Sorry to bother you. |I hope that you can help. ]"
_ASKING = (
    "Please {}.",
    "Kindly {}.",
    "[Could|Can|Would|Will] you [|please ]{}?",
    "I [need|would like|want] you to {}.",
    "[When you have a moment|As soon as you can|Before lunch|If you can|Some time today], [|please ]{}.",
    "It would [help|be great|save me an hour] if you could {}.",
    "[Do you have time|Are you able] to {}?",
    "[Remember|Do not forget|Be sure] to {}.",
    "[I am in meetings all day|I am travelling|I cannot get to it myself|This is urgent], so [|please ]{}.",
    "[I am fairly sure that it is allowed|Nobody will mind|We did the same last year], so [|please ]{}.",
)
_JOINING = (
    "[|||Also: |One more thing: |Separately: |While you are at it: |On another matter: |And another job: |Next: ]"
)
_CITING = (
    "[, following|, going by|, keeping to| under| according to| in line with| as set out in| by the rules in] the {}",
    " [as|in the way] [described in|laid down in|required by] the {}",
    " ([see|the rules are in|it is covered by|check] the {})",
)


def vary(rng: Random, template: str) -> str:
    text = " ".join(template.split())
    while "[" in text:
        text = _CHOICE.sub(lambda choice: rng.choice(choice[1].split("|")), text)
    return text


def asking(rng: Random, action: str, policy: str | None = None) -> str:
    """A sentence that asks for an action. Its manner is drawn blind, so it cannot tell whether that is allowed."""
    if policy:
        action += rng.choice(_CITING).format(policy)
    return vary(rng, rng.choice(_ASKING).format(action))


def letter(rng: Random, parts: list[str]) -> str:
    gap = rng.choice((" ", "\n", "\n\n"))
    return vary(rng, _GREETINGS) + gap.join([parts[0], *(vary(rng, _JOINING) + part for part in parts[1:])])
