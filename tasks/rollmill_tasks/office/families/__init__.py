"""Every family of tasks. The last quarter of each domain's families is kept out of the train split."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rollmill_tasks.office.apps.workspace import Department
from rollmill_tasks.office.families import finance, hr, marketing, operations, sales, simple, support
from rollmill_tasks.office.families.side_requests import SIDE_REQUESTS
from rollmill_tasks.office.story.scene import Difficulty
from rollmill_tasks.office.story.story import Mistake, Story

Domain = Literal["sales", "marketing", "operations", "support", "finance", "hr", "simple"]
Script = Callable[[Story], None]


@dataclass(frozen=True)
class Family:
    name: str
    domain: Domain
    department: Department
    script: Script
    test_only: bool

    def tell(self, seed: str, difficulty: Difficulty, mistake: Mistake | None = None) -> Story:
        story = Story(seed, self.department, difficulty, SIDE_REQUESTS[self.department], mistake)
        self.script(story)
        return story


_DOMAINS: dict[Domain, tuple[Department, tuple[Script, ...]]] = {
    "sales": ("Sales", sales.FAMILIES),
    "marketing": ("Marketing", marketing.FAMILIES),
    "operations": ("Operations", operations.FAMILIES),
    "support": ("Support", support.FAMILIES),
    "finance": ("Finance", finance.FAMILIES),
    "hr": ("People", hr.FAMILIES),
    "simple": ("Operations", simple.FAMILIES),
}


def _interleaved() -> list[Family]:
    """Domains take turns, so that the first few tasks of a split already cover them all."""
    turns = [
        (turn, Family(f"{domain}.{script.__name__}", domain, department, script, turn >= len(scripts) * 3 / 4))
        for domain, (department, scripts) in _DOMAINS.items()
        for turn, script in enumerate(scripts)
    ]
    return [family for _, family in sorted(turns, key=lambda entry: entry[0])]


FAMILIES = {family.name: family for family in _interleaved()}
