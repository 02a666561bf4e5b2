"""An episode stays one sequence in each family's format, and an aborted turn goes on from where it stopped."""

from contextlib import contextmanager

import pytest

from rollmill import Feed, FeedError, InputError, Sample, TokenPolicy
from tests.support import families, loop_agent
from tests.support.chat_formats import Opening, Swapping, Tagged, TokenInServer
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, outage


@pytest.fixture
def user():
    with serving(FunctionModel(families.user)) as served:
        yield served


def perfect(tokenizer):
    policy = families.Perfect(tokenizer)
    if isinstance(tokenizer, Opening):
        text = policy.text
        policy.text = lambda number: text(number) + ("<result>" if number == 1 else "<user>")
    return policy


def play(sweep, out, **options):
    with Feed(sweep, out=out, **options) as feed:
        return feed.rollout(["wall"], 1)[0].trials[0]


def trained(trial):
    """Each sampled token with its context, and its logprob."""
    return [
        (sequence.token_ids[: at + 1], sequence.logprobs[at])
        for sequence in trial.sequences
        for at, mask in enumerate(sequence.loss_mask)
        if mask
    ]


CALL = '<tool_call>{"name": "paint", "arguments": {"colour": "light blue", "coats": 2}}</tool_call>'
CONVERSATIONS = {
    Swapping: (
        "<start>system\nBe brief.<end><start>user\nPaint it.<end>"
        "<start>assistant\n<think>Thought 0.</think>\n\nWhich colour?<return><start>user\nBlue, two coats.<end>"
        f"<start>assistant\n<think>Thought 1.</think>\n\n{CALL}<call><start>tool\nIt is painted.<end>"
        "<start>assistant\n<think>Thought 2.</think>\n\nThe wall is done.<return>"
    ),
    Opening: (
        "<user>Be brief.<user>Paint it.<reply>Which colour?<user>Blue, two coats."
        '<reply>@paint {"colour": "light blue", "coats": 2}<result>It is painted.<reply>The wall is done.<user>'
    ),
}


@pytest.mark.parametrize("family", CONVERSATIONS)
def test_only_the_new_messages_follow_a_sample(user, tmp_path, family):
    tokenizer = family()
    policy = TokenPolicy(perfect(tokenizer), tokenizer, parse=getattr(tokenizer, "parse", None))
    trial = play(families.sweep(user), tmp_path, policy=policy)
    assert trial.reward == 1
    assert [tokenizer.decode(sequence.token_ids) for sequence in trial.sequences] == [CONVERSATIONS[family]]


def test_a_turn_that_ends_with_the_wrong_token_does_not_fork(user, tmp_path):
    tokenizer = Opening()
    policy = families.Perfect(tokenizer)
    text = policy.text
    policy.text = lambda number: text(number) + "<end>"
    trial = play(families.sweep(user), tmp_path, policy=TokenPolicy(policy, tokenizer, parse=tokenizer.parse))
    (sequence,) = trial.sequences
    assert tokenizer.decode(sequence.token_ids).replace("<end>", "") == CONVERSATIONS[Opening].removesuffix("<user>")


class Deaf(Tagged):
    def message(self, message, recent, last):
        return "" if message["role"] == "tool" else super().message(message, recent, last)


@pytest.mark.parametrize(
    ("tokenizer", "parse", "cause"),
    [
        (Opening(), None, "response templates|no parser reads back"),
        (Tagged(), Opening().parse, "`parse` does not read back"),
        (Deaf(), None, "leaves out tool calls or their results"),
    ],
)
def test_a_format_that_is_not_read_back_is_refused_before_any_sample(user, tmp_path, tokenizer, parse, cause):
    policy = TokenPolicy(lambda request: pytest.fail("it was sampled"), tokenizer, parse=parse)
    with pytest.raises(InputError, match=cause), Feed(families.sweep(user), out=tmp_path / "run", policy=policy):
        pass
    assert not (tmp_path / "run").exists()


def test_a_users_agent_is_refused_only_once_it_offers_tools(user, tmp_path):
    async def talks(trial):
        return (await trial.model.chat(trial.messages))["content"]

    policy = TokenPolicy(perfect(Deaf()), Deaf())
    assert play(families.sweep(user, agent={"strategy": talks}), tmp_path / "talks", policy=policy).sequences
    with pytest.raises((FeedError, InputError), match="leaves out tool calls"):
        play(families.sweep(user, agent={"strategy": loop_agent.agent}), tmp_path / "calls", policy=policy)


def test_a_turn_longer_than_the_time_between_updates_ends_with_each_spans_version(user, tmp_path):
    tokenizer, seeds = Tagged(), []
    whole = perfect(tokenizer)

    def five_at_a_time(request):
        seeds.append(request.seed)
        ids = whole(request).token_ids[request.sampled :]
        return Sample(ids[:5], [-len(seeds)] * len(ids[:5]), "abort" if ids[5:] else "stop", len(seeds))

    trial = play(families.sweep(user), tmp_path / "aborted", policy=TokenPolicy(five_at_a_time, tokenizer))
    calm = play(families.sweep(user), tmp_path / "calm", policy=TokenPolicy(whole, tokenizer))
    assert (trial.reward, trial.messages) == (1, calm.messages)
    assert [ids for ids, _ in trained(trial)] == [ids for ids, _ in trained(calm)]
    versions = [version for turn in trial.turns for version, count in turn.versions for _ in range(count)]
    assert versions == [-logprob for _, logprob in trained(trial)]
    assert [turn.policy_version for turn in trial.turns] == [turn.versions[0][0] for turn in trial.turns]
    assert len(set(seeds)) == len(seeds) > 30


def test_a_retried_trial_goes_on_from_the_ids_that_it_replays(user, tmp_path):
    failures = [outage()]
    user.answer = lambda body: failures.pop() if failures else families.user(body)
    policy = perfect(Tagged())
    trial = play(families.sweep(user), tmp_path, policy=TokenPolicy(policy, Tagged()))
    assert (trial.reward, len(trial.sequences), len(policy.prompts), failures) == (1, 1, 3, [])


@contextmanager
def served(user, kind="vllm", paths=TokenInServer.PATHS, **agent):
    with serving(TokenInServer(), *paths) as server:
        sweep = families.sweep(user, agent={"model": "policy", **agent})
        sweep["endpoints"]["own"] = {"base_url": server.url, "server": kind, "max_attempts": 2}
        yield server, sweep | {"models": {"m": {"endpoint": "e"}, "policy": {"endpoint": "own"}}}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("aborts_after", [None, 20])
def test_a_server_samples_one_sequence_through_aborts(user, tmp_path, kind, aborts_after):
    with served(user, kind) as (server, sweep), Feed(sweep, out=tmp_path) as feed:
        server.aborts_after, server.on_abort = aborts_after, feed.set_policy
        (trial,) = feed.rollout(["wall"], 1)[0].trials
        assert not feed.stats.retried_trials
    assert (trial.reward, len(trial.sequences)) == (1, 1) and trained(trial) == server.ledger
    assert [message.get("reasoning") for message in trial.messages[2::2]] == ["Ask.", "Go.", None]
    assert [message["content"] for message in trial.messages[2::2]] == ["Which colour?", None, "It is done."]
    assert len({body["seed"] for body in server.requests}) == len(server.requests)
    if aborts_after:
        assert trial.turns[0].versions == [(0, 20), (1, 15)] and trial.turns[1].policy_version == 1


def test_the_output_limit_holds_for_a_turn_that_went_on(user, tmp_path):
    with served(user, max_tokens=25) as (server, sweep):
        server.aborts_after = 10
        trial = play(sweep, tmp_path)
    assert (trial.stop_reason, trial.turns[0].versions) == ("output_limit", [(0, 10), (0, 10), (0, 5)])


@pytest.mark.parametrize("lacks", ["routes", "ids"])
def test_an_older_server_still_gives_exact_tokens(user, tmp_path, lacks):
    with served(user, paths=() if lacks == "routes" else TokenInServer.PATHS) as (server, sweep):
        server.takes_ids, server.aborts_after = False, 10
        server.on_abort = lambda: setattr(server, "aborts_after", None)
        trial = play(sweep, tmp_path)
    assert trial.reward == 1 and len(trial.sequences) > 1
    assert trained(trial) == server.ledger[-len(trained(trial)) :]
