"""`says`: numbers by value, and letters as choices."""

from decimal import Decimal
from random import Random

import pytest

from rollmill_envs.grading.words import mentions

SENTENCES = ("{}", "The answer is {}.", "So: **{}**", "#### {}", "\\boxed{{{}}}", "x={}, then", "({})", "答案是{}。")


def right_spellings(n: Decimal) -> list[str]:
    sign, size = "-" * (n < 0), abs(n)
    grouped = f"{size:,f}"
    plain = [f"{size:f}", grouped, f"{size:.4f}", f"${grouped}", f"\\${grouped}", f"{size:f}%", f"{size:f} apples"]
    plain += [f"{size:f}kg", grouped.replace(",", "{,}"), grouped.replace(",", "\u202f"), f"{size:e}"]
    return [sign + text for text in plain] + ([f"−{size:f}", f"${n:f}", f"minus {size:f}"] if sign else [f"+{n:f}"])


def wrong_spellings(n: Decimal) -> list[str]:
    negated = [f"{-n:f}", f"{-n:,f}", f"${-n:f}"] + [
        f"{minus}{n:f}" for minus in ("−", "–", "-$", "negative ") if n > 0
    ]
    scaled = [f"{n * factor:,f}" for factor in (10, 1000, Decimal("0.1"), Decimal("0.001"))]
    scaled += [f"{n:f}{suffix}" for suffix in (" million", " thousand", "k", "e3", " × 10^3", "²")]
    fractional = [f"{n:f}/8", f"{n:,f} / 7", f"\\frac{{{n:f}}}{{8}}", f"{n + Decimal('0.25'):f}"]
    if n == int(n):
        whole = int(n)
        scaled += [f"{whole},000", f"{whole} 000"] if abs(whole) < 1000 else []
        fractional += [f".{abs(whole)}", f"{whole}.5", f"{whole} 1/2", f"{whole}½", f"{whole} and a half"]
        fractional += [f"1/{abs(whole)}"] if whole != 1 else []
    return negated + scaled + fractional


def generated(count: int, seed: int = 0) -> list[Decimal]:
    rng = Random(seed)
    return [
        Decimal(rng.choice((1, 1, -1)) * rng.randint(1, 10 ** rng.randint(1, 9))) / 10 ** rng.choice((0, 0, 1, 2))
        for _ in range(count)
    ]


def test_a_number_passes_in_its_usual_spellings_and_no_other_number_does():
    for at, n in enumerate(generated(1000)):
        sentence = SENTENCES[at % len(SENTENCES)]
        assert [text for text in right_spellings(n) if not mentions(sentence.format(text), f"{n:f}")] == []
        assert [text for text in wrong_spellings(n) if mentions(sentence.format(text), f"{n:f}")] == []


@pytest.mark.parametrize(
    ("phrase", "passing", "failing"),
    [
        ("5", ["- 5", "it is—5", "wait...5", "9 minus 5", "5:00", "5th"], ["5:30", "5m", "$5M", "05", "v5", "5a"]),
        ("-5", ["–5", "-**5**"], ["3-5", "3 - 5", "A-5", "5"]),
        ("0", ["0.00", "-0"], ["0.5", "10", "100"]),
        ("1", ["1."], ["2", "1/1", "1.0.1"]),
        ("0.5", [".5", "1/2", "½", "\\frac{1}{2}"], ["5", "1 1/2", "1/2/2030"]),
        ("4.5", ["rated 4.5/5"], ["4.5/2"]),
        ("29", ["$29/30 days"], ["29/30"]),
        ("5/8", ["5 / 8", "0.625"], ["15/8", "5/80"]),
        ("1.5 million", ["1,500,000", "$1.5M", "15,00,000"], ["1.5", "1.5 billion"]),
        ("$54.50", ["$54.5", "$ 54.50"], ["54.50", "-$54.50"]),
        ("2030-01-02", ["on 2030-01-02."], ["2030-01-20"]),
        ("12345", ["#12345", "/orders/7/12345", "INV-12345"], ["012345"]),
        ("o2", ["order O2."], ["o20", "o2.5"]),
        ("5 kg", ["5kg"], ["15kg"]),
        ("12.5", ["12,5 %", "(12,50 €)", "是12,5。"], ["12,500", "12, 5", "(12,5)", "11,12,5"]),
        ("12", ["12, 5", "(12,5)", "12,5,3", "3,5,12"], ["12,5 %", "12,5 km", "0,012", "1.012,50"]),
        ("2", ["x = 2,3.", "\\left(2,3\\right)", "Al,2,85", "2만큼", "2千帕", "2万博"], ["2,3 €"]),
        ("2.3", ["ist 2,3."], ["\\{2,3\\}", "Al,2,3"]),
        ("1.500", ["1.500,00 €"], ["1.600,00 €"]),
        ("1億2000万", ["約1億2,000万人"], ["1億2,100万"]),
        ("for _ in range(n)", ["[[0 for _ in range(n)] for _ in range(m)]"], []),
        ("Москва", ["Москва\u0301"], ["Москве"]),
        ("1500.5", ["1.500,50 €", "1\u00a0500,5"], ["1.500,05"]),
        ("0.125", ["0,125"], ["125"]),
        ("2,3", ["2,3", "(2,3)"], ["2,30"]),
        ("50000", ["5万", "5 萬", "5만 원"], ["5万3000", "5만 3천", "5亿"]),
        ("5", ["5千克", "5百分点", "5元"], ["5万", "5百万", "3万5千"]),
        ("万元", ["共计5万元"], ["5元"]),
        ("1990-1995", ["1990–1995"], ["1990–1996"]),
        ("राम", ["राम ने", "श्री राम।"], ["रामायण", "आराम", "विराम"]),
        ("कमी", ["कमी है"], ["कम", "कमीज़"]),
        ("ปู", ["คือปูครับ"], ["คือปู่ครับ"]),
        ("كتاب", ["هذا كِتَابٌ."], ["كِتَابَة"]),
        ("عَلَم", ["عَلَم"], ["عِلْم"]),
        ("İzmir", ["İZMİR", "izmir", "İzmir".lower()], ["İzmirli"]),
        ("Zürich", ["_Zürich_", "_in Zürich_."], ["Zürich_2", "_Zürich", "Zurich"]),
        ("f", ["F"], ["15"]),
        (
            "A",
            ["A", "a", "(A) Paris", "A. Paris", "Answer: **A**", "A is right", "I pick A over B", "A\nSince it is"],
            ["It is a tie", "A good guess is B", "B. A city", "**A good one**", "N/A", "9 a.m."],
        ),
        ("I", ["I", "Option I is right", "(I)"], ["I think B", "I'm sure", "so I pick B"]),
        ("D", ["D."], ["I'd say B"]),
    ],
)
def test_what_counts_as_saying_it(phrase, passing, failing):
    assert [text for text in [*passing, *failing] if mentions(text, phrase)] == passing


@pytest.mark.parametrize("text", ["9" * 6000, "1e999999999", "1/0", "1," * 3000, "1 000" * 2000, "٥/٠"])
def test_no_reply_breaks_the_grader(text):
    assert not mentions(text, "7")
