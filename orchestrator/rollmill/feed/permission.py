"""Which suites may be trained on."""

from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Training


def require_trainable(suite: str, training: Training, allow_test_split: bool, flag: str) -> None:
    """`flag` is how the caller sets `allow_test_split`."""
    if training == "evaluation_only":
        raise InputError(
            f"{suite} is for evaluation only: its authors' terms rule out training on it, and a model that had "
            "would make its scores meaningless. Train on another suite, such as office or tau-bench:retail:train."
        )
    if training == "test_split" and not allow_test_split:
        raise InputError(
            f"{suite} is a test split here, and training on it spoils its scores. "
            f"Choose a training split or, if you mean it, pass {flag}."
        )
