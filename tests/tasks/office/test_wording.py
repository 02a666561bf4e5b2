from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill_tasks.office.story.wording import Id, Wording, is_only, mentions

DAY = date(2031, 3, 4)


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        *((text, 1200) for text in ("1200", "$1,200.00.", "USD1200", "**1,200**", "(1200.0)", "for June 1,200")),
        ("Your $1,664.20 may take 5 days", 1664.2),
        ("amounts: 5,1200", 1200),
        *((text, DAY) for text in ("2031-03-04", "2031-03-04T09:00", "March 4, 2031", "Tue 4th of March", "Mar. 4")),
        *((text, DAY) for text in ("3/4/2031", "04/03/2031", "4.3.2031", "2031\u201103\u201104", "MARCH THE 4TH")),
        *((text, Id("TKT-48213")) for text in ("TKT-48213,", "ticket #48213", "tkt\u201148213")),
        *((text, "Ada Eskiwold") for text in ("ADA  ESKIWOLD's desk", "ada.eskiwold@fernwick.example")),
    ],
)
def test_a_fact_is_found_however_it_is_written(text, fact):
    assert mentions(text, fact)


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        *((text, 500) for text in ("1500", "1,500", "500.50", "5000", "0.500", "INV-500")),
        *((text, 12) for text in ("March 12", "2031-03-12", "at 12:30")),
        *((text, DAY) for text in ("2031-03-14", "March 14", "March 4, 2030", "14 March", "March 2031")),
        ("TKT-148213", Id("TKT-48213")),
        ("Ada Eskiwolde", "Ada Eskiwold"),
    ],
)
def test_a_near_miss_is_not_the_fact(text, fact):
    assert not mentions(text, fact)


def test_a_field_holds_one_value():
    assert is_only("$1,200.00", 1200) and is_only("4 March 2031", DAY) and is_only(" Paused", "paused")
    assert not is_only("1200 or 1300", 1200)
    assert not is_only("-1200", 1200)
    assert not is_only("2031-03-04 or 2031-03-05", DAY)
    assert not is_only("not paused", "paused")
    assert not is_only("ada_eskiwold@fernwick.example", "ada.eskiwold@fernwick.example")


def test_a_problem_names_what_is_missing_or_hedged():
    wording = Wording(says=(1200.0,), never=(1300,))
    assert wording.problem("It is 1200.") is None
    assert wording.problem("It is 1300.") == "it does not say 1,200.00"
    assert wording.problem("It is 1200 or 1,300.") == "it also says 1300"


@given(st.integers(1, 10**9), st.sampled_from(["{:,.2f}", "{:.2f}", "${:,}", "{} USD"]))
def test_an_amount_matches_to_the_cent(cents, form):
    text = f"On 4 May we paid {form.format(cents / 100)} May interest on INV-12345."
    assert mentions(text, cents / 100)
    assert not mentions(text, (cents + 1) / 100)


@given(st.text())
def test_any_text_can_be_read(text):
    for fact in (1200.5, DAY, Id("TKT-48213"), "Ada Eskiwold"):
        assert mentions(f"{text} ; ; {fact}", fact)
        assert not is_only(f"{text} 1 2 2031-01-01", fact)
