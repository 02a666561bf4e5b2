"""Servers that refuse what each provider's source says it refuses. They share no code with rollmill's own table."""

import json
import re

from tests.support.api_streams import body_of
from tests.support.scripted_http import response, stream

GEMINI_KEYWORDS = {
    "type", "format", "title", "description", "nullable", "enum", "maxItems", "minItems", "properties", "required",
    "minProperties", "maxProperties", "minLength", "maxLength", "pattern", "example", "anyOf", "default", "items",
    "minimum", "maximum",
}  # fmt: skip
MISTRAL_FIELDS = {
    "model", "messages", "temperature", "top_p", "max_tokens", "stream", "random_seed", "tools", "tool_choice",
    "parallel_tool_calls", "reasoning_effort",
}  # fmt: skip


def functions(body):
    """Each tool's name and schema, on any API."""
    tools = [tool.get("function", tool) for tool in body.get("tools", ())]
    return [(tool["name"], tool.get("parameters") or tool.get("input_schema")) for tool in tools]


def past_calls(body):
    """The id, name and arguments of each call in the history, on any API."""
    for item in body.get("messages") or body["input"]:
        for call in item.get("tool_calls", ()):
            yield call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])
        if item.get("type") == "function_call":
            yield item["call_id"], item["name"], json.loads(item["arguments"])
        for block in item["content"] if isinstance(item.get("content"), list) else ():
            if block["type"] == "tool_use":
                yield block["id"], block["name"], block["input"]


def nodes(schema):
    if isinstance(schema, dict):
        yield schema
        for key, inner in schema.items():
            if key in ("properties", "$defs", "definitions"):
                inner = list(inner.values())
            if key not in ("default", "enum", "const", "examples"):
                for one in inner if isinstance(inner, list) else [inner]:
                    yield from nodes(one)


def _names(body, tool, parameter=".*", call_id=".+"):
    names = [name for name, _ in functions(body)]
    assert len(set(names)) == len(names), "Tool names must be unique."
    names += [message["name"] for message in body.get("messages", ()) if "name" in message]
    for name in [*names, *(name for _, name, _ in past_calls(body))]:
        assert re.fullmatch(tool, name), f"tools.0.name: {name} should match pattern '^{tool}$'"
    for given, _, _ in past_calls(body):
        assert re.fullmatch(call_id, given), f"messages.1: id should match pattern '^{call_id}$'"
    for node in (node for _, schema in functions(body) for node in nodes(schema)):
        for key in node.get("properties", ()):
            assert re.fullmatch(parameter, key), f"tools.0: Property keys should match pattern '^{parameter}$'"


def _plain_roots(body):
    for name, schema in functions(body):
        if schema is not None:
            assert schema.get("type") == "object", f"Invalid schema for function '{name}': must have type 'object'"
            assert not schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}, "Invalid schema: at the top level"


def openai(body):
    """openai's function_definition.py, openai-agents PR 454, LiteLLM's gpt_transformation.py."""
    _names(body, "[a-zA-Z0-9_-]{1,64}", call_id=".{1,40}" if "messages" in body else ".+")
    _plain_roots(body)
    assert "max_tokens" not in body, "Unsupported parameter: 'max_tokens'."
    for node in (node for _, schema in functions(body) for node in nodes(schema)):
        assert node.get("type") != "object" or "properties" in node, "Invalid schema: object schema missing properties"
        assert node.get("type") != "array" or isinstance(node.get("items"), dict), "Invalid schema: missing items"
        assert "\\p{" not in node.get("pattern", ""), "Invalid schema: is not a 'regex'"


def anthropic(body):
    """LiteLLM's Anthropic transformation, ThinkingBox's Anthropic session, Anthropic's thinking guide."""
    _names(body, "[a-zA-Z0-9_-]{1,128}", "[a-zA-Z0-9_.-]{1,64}", "[a-zA-Z0-9_-]+")
    _plain_roots(body)
    for message in body["messages"]:
        last = message["content"][-1] if isinstance(message["content"], list) else {"type": "text"}
        assert "thinking" not in last["type"], (
            "messages.1: The final block in an assistant message cannot be `thinking`"
        )


def gemini(body):
    """google-genai's FunctionDeclaration and Schema, pydantic-ai's google.py, and the 400s of public bug reports."""
    _names(body, "[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", "[a-zA-Z_][a-zA-Z0-9_]{0,63}")
    _plain_roots(body)
    for _, schema in functions(body):
        assert schema is None or schema.get("properties"), "tools[0]: properties should be non-empty for OBJECT type"
        for node in nodes(schema):
            assert node.keys() <= GEMINI_KEYWORDS, f"Unknown name {node.keys() - GEMINI_KEYWORDS} at 'tools[0]'"
            assert isinstance(node.get("type", ""), str), "tools[0]: Proto field is not repeating"
            assert all(isinstance(value, str) for value in node.get("enum", ())), "tools[0]: Invalid value, TYPE_STRING"
            assert node.get("type") != "array" or "items" in node, "tools[0]: items: missing field"
            assert "anyOf" not in node or len(node) == 1, "tools[0]: any_of must be the only field set"
            assert set(node.get("required", ())) <= set(node.get("properties", ())), "tools[0]: property is not defined"
    for message in body["messages"]:
        if calls := message.get("tool_calls"):
            assert calls[0].get("extra_content"), "Function call is missing a thought_signature"


def mistral(body):
    """mistralai's request type, and pydantic-ai's Mistral model and profile."""
    _names(body, "[a-zA-Z0-9_-]{1,64}", call_id="[a-zA-Z0-9]{9}")
    assert body.keys() <= MISTRAL_FIELDS, "Extra inputs are not permitted"
    assert all(message["content"] or message.get("tool_calls") for message in body["messages"]), "messages.1 is empty"


def deepseek(body):
    """pydantic-ai's DeepSeek provider."""
    _names(body, "[a-zA-Z0-9_-]{1,64}")
    for message in body["messages"]:
        assert "tool_calls" not in message or "reasoning_content" in message, "`reasoning_content` must be passed back"


def without_references(body):
    """pydantic-ai's Qwen profile. The model would not refuse one, but guess."""
    for _, schema in functions(body):
        assert all("type" in node for node in nodes(schema) if "$ref" in node), "tools.0 has a bare $ref"


PROVIDERS = {
    "openai": (openai, {"api": "openai-responses", "server": "openai", "name": "gpt-5.4"}),
    "azure": (openai, {"api": "openai-chat", "server": "azure", "name": "my-deployment"}),
    "anthropic": (anthropic, {"api": "anthropic", "server": "anthropic", "name": "claude-sonnet-5-6"}),
    "bedrock": (anthropic, {"api": "anthropic", "server": "bedrock", "name": "anthropic.claude-sonnet-5-5"}),
    "openrouter": (anthropic, {"api": "openai-chat", "server": "openrouter", "name": "anthropic/claude-sonnet-5.5"}),
    "gemini": (gemini, {"api": "openai-chat", "server": "gemini", "name": "gemini-3.8-flash"}),
    "vertex": (gemini, {"api": "openai-chat", "server": "vertex", "name": "google/gemini-3.8-flash"}),
    "mistral": (mistral, {"api": "openai-chat", "server": "mistral", "name": "mistral-medium-latest"}),
    "deepseek": (deepseek, {"api": "openai-chat", "server": "deepseek", "name": "deepseek-flash"}),
    "vllm": (without_references, {"api": "openai-chat", "server": "vllm", "name": "Qwen/Qwen3-32B"}),
}


def strict(provider, said=lambda body: {}):
    """A script that answers with `said(body)`, or refuses. Use it with the provider's settings."""
    check, settings = PROVIDERS[provider]

    def script(request):
        try:
            check(request.body)
        except AssertionError as error:
            return response(400, {"error": {"message": str(error)}})
        return stream(body_of(settings["api"], **said(request.body)))

    return script
