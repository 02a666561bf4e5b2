"""A conversation for an agent in this process, which needs messages and not the bytes of a request."""

from rollmill_envs.protocol import Message, Prompt
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import Turn
from rollmill_workers.trial.episode import assistant_message


class Transcript(Chat):
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.system: list[Message] = (
            [{"role": "system", "content": "\n\n".join(prompt.system)}] if prompt.system else []
        )
        self.messages: list[Message] = []
        self.since = 0
        """Messages from here on came after the agent's last turn."""
        self.rewritten = False

    def add(self, message: Message) -> None:
        self.messages.append(message)

    def add_turn(self, turn: Turn) -> None:
        self.messages.append(assistant_message(turn))
        self.since = len(self.messages)

    def replace(self, index: int, message: Message) -> None:
        self.messages[index] = message
        self.rewritten |= index < self.since
