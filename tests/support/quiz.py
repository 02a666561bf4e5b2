"""A suite of one-turn tasks, and models whose names are their pass rates in percent."""

import random

import yaml

from tests.support.function_model import FunctionModel, outage, write

SUITE = """
from rollmill import Suite, Task

def suite(size: int = 24, family: int = 1, first: str = "t0", word: str = "yes", system: str = "Answer."):
    prompts = [first, *(f"t{n}" for n in range(1, size))]
    tasks = [
        Task(id=f"t{n}", prompt=prompt, says=[word], group=f"g{n // family}" if family > 1 else None)
        for n, prompt in enumerate(prompts)
    ]
    return Suite("quiz", system=system, tasks=tasks)
"""


class Quizzed(FunctionModel):
    """The same request gets the same answer. `is_down(model, task)` makes it an outage."""

    def __init__(self):
        super().__init__(self._answer)
        self.is_down = lambda model, task: False

    def _answer(self, body):
        model, task = body["model"], body["messages"][-1]["content"]
        if self.is_down(model, task):
            return outage()
        passes = random.Random(f"{model} {task} {body['seed']}").random() * 100 < int(model.rstrip("abc"))
        return "yes sure" if passes else "no sure"


def quiz_sweep(folder, model, arms, **keys):
    """`arms` has each arm's model by the arm's name."""
    content = {
        "suites": [write(folder, quiz=SUITE)],
        "endpoints": {"e": {"base_url": model.url, "max_attempts": 1}},
        "models": {name: {"price": {"input": 10, "output": 0}} for name in arms.values()},
        "arms": {arm: {"agent.model": name} for arm, name in arms.items()},
        "run": {"workers": 0},
    }
    (folder / "quiz.yaml").write_text(yaml.safe_dump(content | keys, sort_keys=False))
    return folder / "quiz.yaml"
