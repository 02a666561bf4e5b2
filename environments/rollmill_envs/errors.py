"""The failures that every layer tells apart from a bug."""


class InputError(Exception):
    """The user's input is wrong. The message names the place and the likely fix; commands exit with 2."""


class InfrastructureError(Exception):
    """Something happened to the trial that is not the model's doing. It is recorded as an error, never scored."""


class FailedSolution(InfrastructureError):
    """A tool refused a call of the task's own solution, or the solution ends differently each time."""


class ImageError(InfrastructureError):
    """An image cannot be read, is too large, or cannot be shown where it stands."""


class BadPicture(ImageError):
    """A file or some bytes are no picture that a model can be shown."""

    path: str | None = None


class BlockTimeout(InfrastructureError):
    """A synchronous call was given up on. It may still be running."""


class ToolError(Exception):
    """Raise this in a tool to show the model an error text exactly as written."""


class UnusableReply(InfrastructureError):
    """Raise this for a judge's or simulated user's reply that cannot be read. The trial's next attempt asks again."""

    def __init__(self, message: str, reply: str) -> None:
        super().__init__(message)
        self.reply = reply
