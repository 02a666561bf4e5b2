import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_checkout():
    if not os.environ.get("AUTOMATIONBENCH_CHECKOUT"):
        pytest.skip("needs AUTOMATIONBENCH_CHECKOUT, a checkout of AutomationBench 1.0.5")
    return Path(os.environ["AUTOMATIONBENCH_CHECKOUT"])
