"""Every chat template in TRL's wheel, on a byte-level tokenizer that has the template's markers as special tokens."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from rollmill import Feed, InputError, TokenPolicy, Tool
from rollmill.feed.template import Template
from rollmill_workers.models.tokens.formats import Written, find_parser, read
from tests.support import families
from tests.support.counter import serving
from tests.support.function_model import FunctionModel

if find_spec("trl") is None:
    pytest.skip("needs trl", allow_module_level=True)
TEMPLATES = sorted(
    path.stem for path in families.trl_templates().glob("*.jinja") if not path.stem.endswith("_training")
)
READ = ("qwen2_5", "qwen3", "glm", "gptoss", "llama3_1", "llama3_2", "gemma4", "nemotron", "laguna", "deepseekv3")
"""These must not be refused, but for the variants whose templates lose a call or its arguments' types."""
LOSSY = ("qwen2_5_vl", "qwen3_coder_v2", "llama3_1_v2", "deepseekv3_v3")


IN_HISTORY = {"<|return|>": "<|end|>", "</s>": "<|im_end|>"}
"""What gpt-oss and OLMo 3 write in place of the last turn's end token."""


def play(tokenizer, policy, out):
    with (
        serving(FunctionModel(families.user)) as user,
        Feed(families.sweep(user), out=out, policy=TokenPolicy(policy, tokenizer)) as feed,
    ):
        return feed.rollout(["wall"], 1)[0].trials[0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_perfect_policy_earns_1_in_one_sequence_or_is_refused_at_the_start(name, tmp_path, record_property):
    tokenizer = families.trl_tokenizer(name)
    render = families.renderer(tokenizer)
    policy = families.Perfect(tokenizer)
    try:
        trial = play(tokenizer, policy, tmp_path)
    except InputError as error:
        assert "cannot train this policy" in str(error) and not policy.prompts
        assert not name.startswith(READ) or name in LOSSY, error
        record_property("refused", str(error))
        return
    assert trial.reward == 1
    replies = [message for message in trial.messages if message["role"] == "assistant"]
    assert [(reply["content"] or "").strip() for reply in replies] == [reply["content"] for reply, _ in families.TURNS]
    assert all(
        f"Thought {n}" in reply.get("reasoning", "") for n, reply in enumerate(replies) if "Thought" in policy.text(n)
    )
    (sequence,) = trial.sequences
    trained = [token for token, mask in zip(sequence.token_ids, sequence.loss_mask, strict=True) if mask]
    assert tokenizer.decode(trained) == "".join(map(policy.text, range(3)))
    for number in (1, 2):
        earlier = policy.prompts[number - 1] + policy.text(number - 1)
        added, whole = policy.prompts[number].removeprefix(earlier), render(families.conversation(number), True)
        assert whole.endswith(added) and families.TURNS[number - 1][1]["content"] in added
        end = tokenizer.decode(tokenizer.encode(earlier, add_special_tokens=False)[-1:])
        assert whole.removesuffix(added).endswith((end, IN_HISTORY.get(end, end)))


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.paint <|constrain|>json",
        " to=functions.paint<|channel|>commentary <|constrain|>json",
        "<|channel|>analysis to=functions.paint code",
    ],
)
def test_gpt_oss_may_name_a_tool_after_the_channel(header, tmp_path):
    tokenizer = families.trl_tokenizer("gptoss")
    policy = families.Perfect(tokenizer)
    text = policy.text
    policy.text = lambda number: text(number).replace(" to=functions.paint<|channel|>commentary json", header)
    assert header in policy.text(1)
    assert play(tokenizer, policy, tmp_path).reward == 1


def test_a_response_template_on_the_tokenizer_adds_a_family(tmp_path):
    tokenizer = families.trl_tokenizer("mistral_medium_3_5")
    page = (Path(__file__).parents[3] / "docs/tokens.md").read_text()
    exec(re.search(r"```python\n(tokenizer.response_template.*?)```", page, re.DOTALL)[1], {"tokenizer": tokenizer})
    trial = play(tokenizer, families.Perfect(tokenizer), tmp_path)
    assert (trial.reward, len(trial.sequences)) == (1, 1)


INDENTED, NAMED = ("", "paint", {"colour": "  blue\n"}), ("", "paint-it", {"coats": 2})
PARAMETER = "<parameter=colour>\n  blue\n\n</parameter>"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.paint"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_6", f"</think><tool_call>\n<function=paint>\n{PARAMETER}\n</function>\n</tool_call>", INDENTED),
        ("glm4moe", "<tool_call>paint<arg_key>colour</arg_key><arg_value>  blue\n</arg_value></tool_call>", INDENTED),
        ("gemma4", "<|tool_call>call:paint-it{coats:2}<tool_call|>", NAMED),
        ("gptoss", PREAMBLE + " json<|message|>{}<|call|>", ("Wait.", "paint", {})),
    ],
)
async def test_a_call_is_read_as_its_model_writes_it(name, text, expected):
    tokenizer, tools = families.trl_tokenizer(name), [Tool.from_function(families.paint).schema]
    template = Template(tokenizer, {})
    prompt = template.render(families.conversation(0), tools, True)
    turn = await read(await find_parser(template.probe, tokenizer), Written(text, "", prompt, tools), cut=False)
    assert [(turn.text, call.name, json.loads(call.arguments)) for call in turn.calls] == [expected]
