"""The adapters' logic runs everywhere. Checks against a trainer's own code need that trainer installed."""

import asyncio
import json
import os
import subprocess
import sys
import typing
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import typing_extensions

from rollmill import FeedError, InputError
from rollmill.feed.trainers import skyrl, trl, verl
from rollmill.feed.trainers.common import feed_for_process
from tests.support import families
from tests.support.counter import serving
from tests.support.function_model import FunctionModel
from tests.support.token_policy import Forgetful, Tokenizer, sample, sweep
from tests.support.token_server import sweep_for, task_of, turn_of

EXAMPLE = Path(__file__).parents[3] / "examples/trl_lamps/train.py"
TRAINER = SimpleNamespace(state=SimpleNamespace(global_step=3))


class VerlServer:
    def __init__(self, output=SimpleNamespace):
        self.calls, self._output = [], output

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        self.calls.append((request_id, sampling_params))
        ids, logprobs, *_ = sample(prompt_ids, sampling_params["seed"], sampling_params["max_tokens"])
        stop = "aborted" if len(self.calls) == 1 else "completed"
        extra = {"global_steps": len(self.calls)}
        experts = [[[token]] for token in [*prompt_ids, *ids[:-1]]]
        return self._output(
            token_ids=ids, log_probs=logprobs, stop_reason=stop, extra_fields=extra, routed_experts=experts
        )


class SkyEngine:
    weight_version = 5

    def __init__(self):
        self.batches, self.finished = [], []

    async def generate(self, batch, model):
        self.batches.append(batch)
        settings, (prompt,) = batch["sampling_params"], batch["prompt_token_ids"]
        ids, logprobs, finish, _ = sample(prompt, settings["seed"], settings["max_tokens"])
        output = {"response_ids": [ids], "response_logprobs": [logprobs], "stop_reasons": [finish]}
        return output | {"rollout_expert_indices": [[[[token]] for token in prompt + ids[:-1]]]}

    async def finish_session(self, session):
        self.finished.append(session)


def sky_input(task_ids, trajectory=lambda *parts: parts):
    return {
        "prompts": [[] for _ in task_ids],
        "env_extras": [{"extra_info": {"task_id": task_id}} for task_id in task_ids],
        "sampling_params": {"temperature": 1.0},
        "trajectory_ids": [trajectory(task_id, number) for number, task_id in enumerate(task_ids)],
        "batch_metadata": SimpleNamespace(global_step=2),
    }


def test_trl_gets_one_row_for_each_prompt_in_order(server, tmp_path):
    prompts = ["t4", "t4", "t1", "t1", "t1", "t1"]
    with trl.Rollouts(sweep_for(server), out=tmp_path) as rollouts:
        output = rollouts(prompts, TRAINER)
        assert rollouts.prompts() == [f"t{n}" for n in range(6)]
        assert rollouts.feed.stats.policy_version == 3
    assert [bytes(ids[:-1]).decode() for ids in output["prompt_ids"]] == prompts
    assert [len(output[key][0]) for key in ("completion_ids", "logprobs", "env_mask")] == [18] * 3
    assert output["env_mask"][0] == [1] * 9 + [0] * 3 + [1] * 6
    assert rollouts.reward(prompts=prompts, **output) == [int(chr(ids[6])) for ids in output["completion_ids"]]


@pytest.mark.parametrize(("rule", "sampled"), [(None, None), ("first", 9), ("last", 6), ("most_tokens", 9)])
def test_a_fork_raises_unless_a_rule_is_named(server, tmp_path, rule, sampled):
    server.alter = lambda body, chunk: chunk["prompt_token_ids"].insert(0, 5) if turn_of(body) else None
    with trl.Rollouts(sweep_for(server), out=tmp_path, on_fork=rule) as rollouts:
        if rule:
            assert rollouts(["t0"], TRAINER)["env_mask"] == [[1] * sampled]
        else:
            with pytest.raises(FeedError, match=r"2 sequences.*on_fork"):
                rollouts(["t0"], TRAINER)


def test_a_trial_with_nothing_to_train_on_keeps_its_row_masked(server, tmp_path):
    server.alter = lambda body, chunk: chunk["choices"][0].pop("logprobs") if task_of(body) == "t0" else None
    with trl.Rollouts(sweep_for(server), out=tmp_path) as rollouts:
        assert [sum(mask) for mask in rollouts(["t0", "t1"], TRAINER)["env_mask"]] == [0, 15]


def test_a_trainers_processes_draw_different_samples(server, tmp_path):
    for number in (0, 1):
        with feed_for_process(sweep_for(server), tmp_path, number, {}) as feed:
            feed.rollout(["t0"], 2)
    assert len({body["seed"] for body in server.requests}) == 8


async def test_verl_gets_a_trajectory_with_its_versions(tmp_path):
    server = VerlServer()
    source = verl.Trajectories(sweep(), server, Tokenizer(), out=tmp_path, prompt_length=60, response_length=200)
    try:
        output = await source.run({"temperature": 0.7}, {"extra_info": {"task_id": "t1"}})
        with pytest.raises(InputError, match="task_id"):
            await source.run({}, {"raw_prompt": []})
        source._prompt_length = 5
        with pytest.raises(FeedError, match="max_prompt_length"):
            await source.run({}, {"task_id": "t1"})
    finally:
        source.feed.__exit__()
    assert len(output["response_ids"]) == len(output["response_mask"]) == len(output["response_logprobs"])
    assert output["response_mask"][-1] == 1 and 0 in output["response_mask"]
    assert (output["extra_fields"]["min_global_steps"], output["extra_fields"]["max_global_steps"]) == (2, 3)
    assert len({session for session, _ in server.calls[:3]}) == 1
    assert server.calls[0][1]["temperature"] == 0.7
    assert output["routed_experts"] == [[[token]] for token in output["prompt_ids"] + output["response_ids"][:-1]]
    assert output["num_turns"] == 4


async def verl_outputs(tmp_path, chosen, **config):
    lengths = {"prompt_length": 60, "response_length": 200}
    source = verl.Trajectories(chosen, VerlServer(), Tokenizer(), out=tmp_path, rollout_config=config, **lengths)
    try:
        return await source.outputs({"logprobs": False}, {"task_id": "t1"}, several=True)
    finally:
        source.feed.__exit__()


async def test_verls_v1_trainer_gets_every_sequence_with_its_own_experts(tmp_path):
    outputs = await verl_outputs(tmp_path, {"suites": [{"use": Forgetful()}]})
    assert len(outputs) == 2 and outputs[0]["reward_score"] == outputs[1]["reward_score"]
    for output in outputs:
        assert output["routed_experts"] == [[[token]] for token in output["prompt_ids"] + output["response_ids"][:-1]]
        assert output["response_logprobs"] is None


@pytest.mark.parametrize("config", [{"multi_turn": {"max_assistant_turns": 1}}, {"max_model_len": 100}])
async def test_verls_limits_end_an_episode(tmp_path, config):
    (output,) = await verl_outputs(tmp_path, sweep(), **config)
    assert 0 not in output["response_mask"]


async def test_settings_that_cannot_be_honoured_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"rollout\.multi_turn\.max_tool_response_length=9 "):
        await verl_outputs(tmp_path, sweep(), multi_turn={"max_tool_response_length": 9})
    for config in ({"batched": True}, {"chat_template": {"name_or_path": "x"}}, {"sampling_params": {"stop": ["."]}}):
        with pytest.raises(InputError, match=rf"generator\.{next(iter(config))}"):
            await sky_output(tmp_path, False, {}, **config)
    with pytest.raises(InputError, match=r"pass generator_cfg=cfg\.generator"):
        skyrl.Generator(sweep(), SkyEngine(), Tokenizer(), out=tmp_path)


async def sky_output(tmp_path, step_wise, batch, engine=None, **config):
    chosen = {"suites": [{"use": Forgetful()}]} if step_wise else sweep()
    config = SimpleNamespace(step_wise_trajectories=step_wise, **config)
    generator = skyrl.Generator(
        chosen, engine or SkyEngine(), Tokenizer(), out=tmp_path, generator_cfg=config, model="a"
    )
    try:
        return await generator.generate(batch)
    finally:
        generator.close()


@pytest.mark.parametrize("step_wise", [False, True])
async def test_skyrl_gets_rows_in_order(tmp_path, step_wise):
    task_ids = ["t3"] * 4 + ["t0"] * 4
    output = await sky_output(tmp_path, step_wise, sky_input(task_ids))
    rows = 1 + step_wise
    assert output["trajectory_ids"] == [(task, number) for number, task in enumerate(task_ids) for _ in range(rows)]
    assert all(
        task in Tokenizer().decode(ids) for task, ids in zip(task_ids, output["prompt_token_ids"][::rows], strict=True)
    )
    assert output["is_last_step"] == ([False, True] * 8 if step_wise else None)
    chose_one = ['"n":1' in Tokenizer().decode(ids) for ids in output["response_ids"][::rows]]
    assert output["rewards"][rows - 1 :: rows] == chose_one


@pytest.mark.parametrize("rule", [None, "zero_reward_on_non_stop", "apply_overlong_filtering"])
async def test_skyrls_rules_for_an_episode_that_passes_max_input_length(tmp_path, rule):
    engine, routed = SkyEngine(), {"inference_engine": {"enable_return_routed_experts": True}}
    config = {"max_input_length": 100, **routed, **({rule: True} if rule else {})}
    output = await sky_output(tmp_path, False, sky_input(["t0"] * 8), engine, **config)
    assert output["stop_reasons"] == ["length"] * 8 and len(engine.batches) == 8
    assert any(output["rewards"]) == (rule != "zero_reward_on_non_stop")
    assert any(map(any, output["loss_masks"])) == (rule != "apply_overlong_filtering")
    assert {batch["cache_salt"] for batch in engine.batches} == {"a@5"}
    assert sorted(engine.finished) == sorted(batch["session_ids"][0] for batch in engine.batches)
    rows = zip(output["prompt_token_ids"], output["response_ids"], strict=True)
    assert output["rollout_expert_indices"] == [[[[token]] for token in prompt + rest[:-1]] for prompt, rest in rows]


@pytest.mark.parametrize("step_wise", [False, True])
async def test_skyrls_own_type_and_validator_accept_the_output(tmp_path, step_wise, monkeypatch):
    monkeypatch.setattr(typing, "TypedDict", typing_extensions.TypedDict)  # or skyrl does not import on Python 3.11
    utils = pytest.importorskip("skyrl.train.utils.trainer_utils", reason="needs skyrl")
    from pydantic import ConfigDict, TypeAdapter
    from skyrl.train.config import GeneratorConfig
    from skyrl.train.generators.base import GeneratorOutput, TrajectoryID
    from skyrl.train.generators.utils import concatenate_generator_outputs

    output = await sky_output(tmp_path, step_wise, sky_input(["t3", "t3", "t0", "t0"], TrajectoryID))
    utils.validate_generator_output(4, output, step_wise=step_wise)
    joined = concatenate_generator_outputs([output, output], step_wise=False)["rollout_metrics"]
    assert joined == pytest.approx(output["rollout_metrics"])
    defaults = skyrl.Generator(sweep(), SkyEngine(), Tokenizer(), out=tmp_path / "own", generator_cfg=GeneratorConfig())
    try:
        utils.validate_generator_output(1, await defaults.generate(sky_input(["t0"]) | {"sampling_params": None}))
    finally:
        defaults.close()
    fields = typing.get_type_hints(GeneratorOutput)
    assert output.keys() == fields.keys()
    for name, kind in fields.items():
        TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(output[name], strict=True)


async def test_verl_builds_the_loop_and_its_own_type_accepts_the_output(tmp_path, monkeypatch):
    base = pytest.importorskip("verl.experimental.agent_loop.agent_loop", reason="needs verl")
    import hydra
    from omegaconf import OmegaConf
    from verl.workers.rollout.replica import TokenOutput

    from rollmill.feed.trainers import verl_loop

    monkeypatch.setattr(base, "create_continuous_token_builder", lambda *_, **__: None)  # needs a real tokenizer
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep()))
    rollout = {"name": "vllm", "prompt_length": 100, "response_length": 200}
    entry = {"name": "rollmill", "_target_": "rollmill.feed.trainers.verl_loop.AgentLoop", "options": {"retries": 1}}
    for _ in range(2):
        loop = hydra.utils.instantiate(
            config=OmegaConf.create(entry | {"sweep": str(tmp_path / "sweep.yaml"), "out": str(tmp_path / "run")}),
            trainer_config=base.DictConfigWrap(OmegaConf.create({"actor_rollout_ref": {"rollout": rollout}})),
            server_manager=VerlServer(output=TokenOutput),
            tokenizer=Tokenizer(),
            processor=None,
            hf_model_type=None,
            dataset_cls=None,
            data_config=base.DictConfigWrap(OmegaConf.create({})),
            tools=base.ToolListWrap([]),
        )
        output = await loop.run({"temperature": 1.0}, task_id="t1")
        assert isinstance(output, base.AgentLoopOutput)
        tensors = output.as_dict()
        assert tensors["responses"].shape == tensors["response_mask"].shape == tensors["rm_scores"].shape
    (await verl_loop._opened.popitem()[1]).feed.__exit__()
    assert len(list((tmp_path / "run").iterdir())) == 1


async def test_verls_own_parser_reads_a_perfect_policy(tmp_path):
    pytest.importorskip("verl.experimental.agent_loop.agent_loop", reason="needs verl")
    pytest.importorskip("trl", reason="needs trl")
    from rollmill.feed.trainers import verl_loop

    tokenizer = families.trl_tokenizer("qwen3_6")
    policy = families.Perfect(tokenizer)

    async def generate(request_id, *, prompt_ids, sampling_params):
        ids, logprobs, *_ = policy(SimpleNamespace(prompt_ids=prompt_ids))
        return SimpleNamespace(token_ids=ids, log_probs=logprobs, stop_reason="completed", extra_fields={})

    loop = object.__new__(verl_loop.AgentLoop)
    loop.server_manager, loop.tokenizer, loop.apply_chat_template_kwargs = (
        SimpleNamespace(generate=generate),
        tokenizer,
        {},
    )
    loop.rollout_config = SimpleNamespace(
        name="vllm", prompt_length=9000, response_length=9000, multi_turn={"format": "qwen3_coder"}
    )
    with ExitStack() as stack:
        user = await asyncio.to_thread(stack.enter_context, serving(FunctionModel(families.user)))
        loop._sweep, loop._out, loop._options = families.sweep(user), tmp_path, {}
        source = await asyncio.to_thread(loop._open)
        try:
            assert (await source.run({}, {"task_id": "wall"}))["reward_score"] == 1
        finally:
            source.feed.__exit__()


def test_trl_trains_and_recomputes_the_sampled_logprobs(tmp_path):
    pytest.importorskip("trl", reason="needs trl")
    command = [sys.executable, EXAMPLE, "--steps", "3", "--out", tmp_path / "run"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    result = json.loads(done.stdout.splitlines()[-1])
    assert len(result["held_out"]) == 1
    assert result["tokens_checked"] > 1000 and result["largest_logprob_gap"] < 1e-4
