"""A byte-level chat template. A prompt is the previous prompt, the reply to it, and what was said since."""

from rollmill.simulator.request import Body, Reply

# Ids below 256 are bytes.
CALL, ARGUMENTS, END, _TOOLS, _ASSISTANT, _OTHER_ROLE = range(256, 262)


def prompt_ids(body: Body) -> list[int]:
    ids = [_TOOLS, *bytes(body.tools), END]
    for message in body.messages:
        ids += [_ASSISTANT] if message.role == "assistant" else [_OTHER_ROLE, *message.role.encode(), ord("\n")]
        ids += _message_ids(message.reply)
    return [*ids, _ASSISTANT]


def _message_ids(message: Reply) -> list[int]:
    ids = list(message.text.encode())
    for call in message.calls:
        ids += [CALL, *call.name.encode(), ARGUMENTS, *call.arguments.encode()]
    return [*ids, END]


def logprob(token_id: int) -> float:
    """Made up, but fixed for each id and exact in 32 bits, so that a test can recompute it."""
    return -(token_id % 16 + 1) / 32
