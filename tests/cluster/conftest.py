import os
import shutil

import pytest

from tests.cluster.lab import open_lab
from tests.support.counter import Model, serving


@pytest.fixture
def lab():
    if not os.environ.get("ROLLMILL_TEST_NODES"):
        pytest.skip("takes minutes: run `make test-nodes`")
    if os.geteuid() or not all(map(shutil.which, ("ip", "nft", "unshare"))):
        pytest.skip("needs root, iproute2 and nftables")
    with open_lab() as opened:
        yield opened


@pytest.fixture
def model():
    """List it after `lab`, so that it listens in the lab's network."""
    with serving(Model()) as served:
        yield served
