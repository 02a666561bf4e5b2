import pytest

from rollmill_workers.settings import Faults


def test_fault_chances_may_add_up_to_one_and_no_more():
    assert 0.33 + 0.56 + 0.11 > 1
    Faults(transient=0.33, timeout=0.56, rate_limit=0.11)
    with pytest.raises(ValueError, match="more than 1"):
        Faults(transient=0.33, timeout=0.56, rate_limit=0.111)
