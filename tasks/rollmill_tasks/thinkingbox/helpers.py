"""The simulated user and the judge. Their prompts are read from the framework's checkout, which is not run."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from rollmill_envs.errors import InputError
from rollmill_envs.protocol import HelperModel
from rollmill_tasks.thinkingbox.dataset import parse_python

DONE = "<DONE>"
FRAMEWORK_SOURCES = Path("thinkingbox/common")
FRAMEWORK_COMMIT = "dafead8"

Transcript = Sequence[tuple[str, str]]
"""Who said what, without tool traffic. The speakers are `User` and `Assistant`."""

_SECTION_MARKER = re.compile(
    r"=== END CONVERSATION HISTORY(?= ===)|(?:CONVERSATION_HISTORY|USER_CONTEXT|TASK|LAST_ASSISTANT_MESSAGE)(?=:)"
)
_ROLE_LABEL = re.compile(r"^(?:User|Assistant|System|USER|ASSISTANT|SYSTEM):\s*")
_JUDGE_PUNCTUATION = re.compile("[.,;:]")


@dataclass(frozen=True)
class Template:
    system: str
    user: str

    async def ask(self, model: HelperModel, **fields: str) -> str:
        question = self.user.format(**fields)
        return await model.complete([{"role": "system", "content": self.system}, {"role": "user", "content": question}])


def read_user_prompt(framework: Path) -> Template:
    path = framework / FRAMEWORK_SOURCES / "user_simulated_answer.py"
    return _read(path, "SYSTEM_PROMPT", "USER_PROMPT", {"transcript", "user_context", "last_assistant_message"})


def read_judge_prompt(framework: Path) -> Template:
    path = framework / FRAMEWORK_SOURCES / "judge.py"
    return _read(path, "SYSTEM_TEXT_YESNO", "USER_TEXT_YESNO", {"message", "question"})


def _read(path: Path, system: str, user: str, fields: set[str]) -> Template:
    texts = {}
    for statement in parse_python(path).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))):
                texts[name] = text
    if system not in texts or {field for _, field, _, _ in Formatter().parse(texts.get(user, "")) if field} != fields:
        raise InputError(f"{path}: {system} and {user} are not as expected. Check out the commit {FRAMEWORK_COMMIT}.")
    return Template(texts[system], texts[user])


async def user_reply(model: HelperModel, prompt: Template, context: str, transcript: Transcript, latest: str) -> str:
    reply = await prompt.ask(
        model,
        transcript="\n\n".join(f"{speaker}: {_escaped(text)}" for speaker, text in transcript),
        user_context=_escaped(context),
        last_assistant_message=_escaped(latest or "(none)"),
    )
    reply = _ROLE_LABEL.sub("", reply.strip())
    if len(reply) > 1 and reply[0] == reply[-1] and reply[0] in "\"'":
        reply = reply[1:-1].strip()
    return reply or "I don't know."


def _escaped(text: str) -> str:
    return _SECTION_MARKER.sub(r"\g<0> (escaped)", text).replace(DONE, "(DONE - escaped)")


async def judge_reply(model: HelperModel, prompt: Template, question: str, text: str) -> str:
    return await prompt.ask(model, message=text.replace("<", "&lt;").replace(">", "&gt;"), question=question)


def says_yes(reply: str) -> bool:
    words = _JUDGE_PUNCTUATION.sub(" ", reply).lower().split()
    return "yes" in words[:1] + words[-1:]
