import math

from hypothesis import given
from hypothesis import strategies as st

from rollmill import read_sequences
from rollmill_workers.models.turn import Tokens, Turn, Usage
from rollmill_workers.policy.tokens import TokenLog, join_records, read_records

ids = st.lists(st.integers(0, 3) | st.integers(0, 2**32 - 1), min_size=1, max_size=6)
FAULTS = ("no_tokens", "no_prompt", "no_output", "nan", "infinite", "null", "short_logprobs", "miscounted")


@st.composite
def episodes(draw, rewriting=True, faults=True):
    """Turns with their fault, if any. Each sampled token has a logprob of its own, by which it can be found again."""
    turns, history = [], []
    for number in range(draw(st.integers(1, 6))):
        if rewriting and draw(st.booleans()):
            start = draw(st.integers(0, len(history)))
            history = history[:start] + draw(ids | st.just([])) + history[draw(st.integers(start, len(history))) :]
        prompt, output = history + draw(ids), draw(ids)
        history = prompt + output
        tokens = Tokens(prompt, output, [-(number * 10 + at + 1) / 7 for at in range(len(output))])
        turn = Turn("", [], "stop", Usage(len(prompt), len(output)), tokens=tokens)
        fault = draw(st.none() | st.sampled_from(FAULTS)) if faults else None
        match fault:
            case "no_tokens":
                turn.tokens = None
            case "no_prompt":
                tokens.prompt_ids = []
            case "no_output":
                tokens.output_ids = []
            case "nan" | "infinite" | "null":
                tokens.logprobs[-1] = {"nan": math.nan, "infinite": -math.inf, "null": None}[fault]
            case "short_logprobs":
                tokens.logprobs.pop()
            case "miscounted":
                turn.usage.output += 1
        turns.append((turn, fault))
    return turns


def stored(turns):
    log = TokenLog()
    return join_records(filter(None, [log.add(turn) for turn, _ in turns]))


@given(episodes())
def test_each_sampled_token_is_trained_once_in_exactly_the_context_that_it_was_sampled_in(turns):
    sampled = [
        (turn.tokens.prompt_ids + turn.tokens.output_ids[: at + 1], logprob)
        for turn, fault in turns
        if not fault
        for at, logprob in enumerate(turn.tokens.logprobs)
    ]
    trained = []
    for sequence in read_sequences(stored(turns)):
        assert len(sequence.token_ids) == len(sequence.loss_mask) == len(sequence.logprobs)
        assert any(sequence.loss_mask)
        for at, (mask, logprob) in enumerate(zip(sequence.loss_mask, sequence.logprobs, strict=True)):
            if mask:
                trained.append((sequence.token_ids[: at + 1], logprob))
            else:
                assert logprob == 0
    assert trained == sampled
    assert [record.problem is not None for record in read_records(stored(turns))] == [bool(f) for _, f in turns]


@given(episodes(faults=False))
def test_a_new_sequence_starts_only_where_the_prefix_was_rewritten(turns):
    wholes = [turn.tokens.prompt_ids + turn.tokens.output_ids for turn, _ in turns]
    prompts = [turn.tokens.prompt_ids for turn, _ in turns]
    ends = [whole for whole, then in zip(wholes, [*prompts[1:], []], strict=True) if then[: len(whole)] != whole]
    assert [sequence.token_ids for sequence in read_sequences(stored(turns))] == ends


@given(episodes(rewriting=False, faults=False))
def test_a_shared_prefix_is_stored_once(turns):
    (sequence,) = read_sequences(stored(turns))
    kept = sum(len(record.new_ids) + len(record.output_ids) for record in read_records(stored(turns)))
    assert kept == len(sequence.token_ids)


def test_placeholder_ids_make_a_turn_untrainable():
    turn = Turn("", [], "stop", Usage(), tokens=Tokens([1], [-1], [-0.5]))
    assert read_records(stored([(turn, None)]))[0].problem
    assert read_sequences(stored([(turn, None)])) == []
