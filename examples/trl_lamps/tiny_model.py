"""A one-layer model and its tokenizer, made from nothing. It knows how to call a tool, but not which or why."""

import random
import re

import torch
from suite import COLOURS, ROOMS
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ("<pad>", "<end>", "<unknown>", "<user>", "<assistant>", "<tool>")
PIECES = (
    *('<tool_call>{"name": "', 'look", "arguments": {', 'press", "arguments": {"colour": "', '"', "}}</tool_call>"),
    *("match the lamp in the ", "ok", "locked", "done", *COLOURS, *ROOMS),
)
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WARM_UP_STEPS = 60


def make_tokenizer():
    vocabulary = {piece: number for number, piece in enumerate((*SPECIAL, *PIECES))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, PIECES))), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(SPECIAL))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", unk_token="<unknown>", chat_template=TEMPLATE
    )


def make_model(tokenizer, seed):
    """The warm-up stands in for pre-training. Its conversations are random, so it teaches only the format."""
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        initializer_range=0.1,
        tie_word_embeddings=True,
        num_attention_heads=4,
        max_position_embeddings=256,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    model, chance = LlamaForCausalLM(config), random.Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(WARM_UP_STEPS):
        conversations = [_random_conversation(chance) for _ in range(32)]
        batch = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt", return_dict=True)
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _random_conversation(chance):
    messages = [{"role": "user", "content": f"match the lamp in the {chance.choice(ROOMS)}"}]
    for name in chance.choices(["look", "press"], k=chance.randint(1, 3)):
        arguments = {"colour": chance.choice(COLOURS)} if name == "press" else {}
        messages.append({"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]})
        messages.append({"role": "tool", "content": chance.choice(("ok", "locked") if name == "press" else COLOURS)})
    return [*messages, {"role": "assistant", "content": "done"}]
