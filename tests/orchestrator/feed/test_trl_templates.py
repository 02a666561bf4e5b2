"""Every chat template in TRL's wheel, on a byte-level tokenizer that has the template's markers as special tokens."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from rollmill import Feed, InputError, TokenPolicy
from tests.support import families
from tests.support.counter import serving
from tests.support.function_model import FunctionModel

TRL = find_spec("trl")
if TRL is None:
    pytest.skip("needs trl", allow_module_level=True)
FOLDER = Path(TRL.origin).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
READ = ("qwen2_5", "qwen3", "glm", "gptoss", "llama3_1", "llama3_2", "gemma4", "nemotron", "laguna", "deepseekv3")
"""These must not be refused, but for the variants whose templates lose a call or its arguments' types."""
LOSSY = ("qwen2_5_vl", "qwen3_coder_v2", "llama3_1_v2", "deepseekv3_v3")


IN_HISTORY = {"<|return|>": "<|end|>", "</s>": "<|im_end|>"}
"""What gpt-oss and OLMo 3 write in place of the last turn's end token."""


def tokenizer_for(template):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(families.MARKER.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_perfect_policy_earns_1_in_one_sequence_or_is_refused_at_the_start(name, tmp_path, record_property):
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
    tools = [families.paint_schema()]

    def render(messages, prompting):
        def attempt(messages):
            return tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompting)

        try:
            return attempt(messages)
        except TypeError:  # it takes arguments as text
            arguments = json.dumps(families.ARGUMENTS)
            return attempt(json.loads(json.dumps(messages).replace(arguments, json.dumps(arguments))))

    policy = families.Perfect(tokenizer, render)
    with serving(FunctionModel(families.user)) as user:
        try:
            with Feed(families.sweep(user), out=tmp_path, policy=TokenPolicy(policy, tokenizer)) as feed:
                (trial,) = feed.rollout(["wall"], 1)[0].trials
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
