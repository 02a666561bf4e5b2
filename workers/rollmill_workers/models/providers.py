"""All that differs between APIs, servers and model families. Each entry names its source.

Sources were read in openai 3.77, anthropic 2.25, google-genai 3.12, mistralai 3.14, pydantic-ai 2.85, LiteLLM 1.115,
vLLM 0.32 and SGLang 1.0.1. An entry only saves a refusal: a setting that none foresees is learned from the server.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from rollmill_workers.models.turn import Finish
from rollmill_workers.settings import Api, Endpoint, Server

SchemaRule = Literal["inline_refs", "plain_root", "properties_and_items", "python_patterns", "openapi_subset"]


@dataclass(frozen=True)
class NameRule:
    characters: str = "a-zA-Z0-9_-"
    longest: int = 64
    first: str | None = None
    """The characters that may come first, if not all may."""


@dataclass(frozen=True)
class Profile:
    """How to write requests for one model at one endpoint."""

    root: str = ""
    """The path that a bare host stands for."""
    key_header: str = "Authorization"
    limit_field: str = "max_tokens"
    seed_field: str | None = None
    stream_options: bool = False
    prompt_cache_key: bool = False
    cache_control: bool = False
    encrypted_reasoning: bool = False
    one_system_message: bool = False
    nested_effort: bool = False
    """`reasoning: {effort}` in place of `reasoning_effort`."""
    thinking_off: str = "disabled"
    token_fields: tuple[tuple[str, Any], ...] = ()
    """What asks a chat route for token ids."""
    refused: tuple[str, ...] = ()
    """Sampling settings that the model does not take."""
    reasons: Literal["by_default", "if_asked"] | None = None
    refused_while_reasoning: tuple[str, ...] = ()
    tool_name: NameRule | None = None
    parameter_name: NameRule | None = None
    schema_rules: tuple[SchemaRule, ...] = ()
    call_id: str | None = None
    """A pattern that the ids of calls in the history must match."""
    no_empty_reply: bool = False
    """An assistant message in the history must have text or calls."""
    text_results: bool = False
    """A tool's result cannot hold an image."""
    no_user_after_tool: bool = False
    """An assistant message must come between them."""
    image_cost: int = 1
    """How many times the usual count of tokens an image is billed as."""
    reasoning_on_calls: str | None = None
    """A field that a turn with calls must have, if only empty."""
    unsigned_call: str | None = None
    """The signature to give a call that came without one."""


class Entry:
    """Fields of `Profile` for the requests that match. `models` matches a name's start, or after a prefix."""

    def __init__(
        self,
        source: str,
        *,
        api: Api | None = None,
        servers: tuple[Server | None, ...] = (),
        models: str = "",
        **fields: Any,
    ) -> None:
        self.source, self.fields = source, fields
        self._api, self._servers = api, servers
        self._models = re.compile(rf"(^|[/.:])({models})", re.IGNORECASE)

    def matches(self, api: Api, server: Server | None, name: str) -> bool:
        return self._api in (None, api) and server in (self._servers or (server,)) and bool(self._models.search(name))


@dataclass(frozen=True)
class Host:
    pattern: str
    server: Server
    api: Api = "openai-chat"
    """For an endpoint there that names none."""


_HOSTS = (
    Host(r"api\.openai\.com", "openai", "openai-responses"),
    Host(r"api\.anthropic\.com", "anthropic", "anthropic"),
    Host(r"(openai|cognitiveservices|services\.ai)\.azure\.com", "azure"),
    Host(r"bedrock-mantle\.[\w-]+\.api\.aws|bedrock-runtime\.[\w-]+\.amazonaws\.com", "bedrock"),
    Host(r"([\w-]+-)?aiplatform\.(\w+\.rep\.)?googleapis\.com", "vertex"),
    Host(r"generativelanguage\.googleapis\.com", "gemini"),
    Host(r"openrouter\.ai", "openrouter"),
    Host(r"api\.deepseek\.com", "deepseek"),
    Host(r"mistral\.ai", "mistral"),
    Host(r".*:11434", "ollama"),
)

_MAKERS = {
    r"claude-": Endpoint(api="anthropic", base_url="https://api.anthropic.com", api_key_env="ANTHROPIC_API_KEY"),
    r"(ft:)?(gpt-(?!oss|j|neo)|chatgpt-|o\d(-|$))": Endpoint(
        api="openai-responses", base_url="https://api.openai.com/v1", server="openai", api_key_env="OPENAI_API_KEY"
    ),
    r"gemini-": Endpoint(
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        server="gemini",
        api_key_env="GEMINI_API_KEY",
    ),
}

SELF_HOSTED: tuple[Server, ...] = ("vllm", "sglang", "llama.cpp", "ollama")
_HOSTED = (None, *(host.server for host in _HOSTS if host.server not in SELF_HOSTED))
"""With gateways and unknown hosts. On one's own server a closed model's name is only an alias."""

_OPENAI_SCHEMAS = ("plain_root", "properties_and_items", "python_patterns")
_GEMINI_TOOLS: dict[str, Any] = {
    "tool_name": NameRule(first="a-zA-Z_"),
    "parameter_name": NameRule("a-zA-Z0-9_", first="a-zA-Z_"),
    "schema_rules": ("plain_root", "openapi_subset"),
}
_CLAUDE_TOOLS: dict[str, Any] = {"parameter_name": NameRule("a-zA-Z0-9_.-"), "call_id": "[a-zA-Z0-9_-]+"}
_SAMPLING = ("temperature", "top_p")
_WHOLE_DISTRIBUTION = (("top_k", -1), ("min_p", 0), ("repetition_penalty", 1))
"""A model's own defaults may truncate it, after which the logprobs would not be the sampler's."""

ENTRIES = (
    # APIs. Later entries override earlier ones, but add to their schema rules.
    Entry("openai: completion_create_params.py", api="openai-chat", seed_field="seed", stream_options=True),
    Entry(
        "openai: response_create_params.py",
        api="openai-responses",
        limit_field="max_output_tokens",
        encrypted_reasoning=True,
    ),
    Entry(
        "anthropic: _client.py, message_create_params.py", api="anthropic", key_header="x-api-key", cache_control=True
    ),
    Entry(
        "openai: function_definition.py; openai-agents PR 454; LiteLLM: openai/chat/gpt_transformation.py",
        servers=_HOSTED,
        tool_name=NameRule(),
        schema_rules=_OPENAI_SCHEMAS,
    ),
    Entry(
        "LiteLLM: anthropic/chat/transformation.py; ThinkingBox's Anthropic session",
        api="anthropic",
        servers=_HOSTED,
        **_CLAUDE_TOOLS,
    ),
    # Servers
    Entry("openai: _client.py", servers=("openai",), root="/v1", prompt_cache_key=True),
    Entry(
        "openai: completion_create_params.py",
        api="openai-chat",
        servers=("openai", "azure"),
        limit_field="max_completion_tokens",
        call_id=".{1,40}",
    ),
    Entry("openai: lib/azure.py", api="openai-chat", servers=("azure",), key_header="api-key"),
    Entry("openai: lib/azure.py", api="openai-responses", servers=("azure",), key_header="api-key"),
    Entry(
        "pydantic-ai: providers/azure.py",
        api="openai-chat",
        servers=("azure",),
        models="mistral|ministral|codestral",
        limit_field="max_tokens",
    ),
    Entry(
        "anthropic: bedrock/_mantle.py, vertex/_client.py", servers=("bedrock", "vertex"), key_header="Authorization"
    ),
    Entry("OpenRouter's reasoning guide", servers=("openrouter",), root="/api/v1", nested_effort=True),
    Entry("OpenRouter's caching guide", servers=("openrouter",), models="claude", cache_control=True),
    Entry(
        "Gemini's OpenAI compatibility guide; pydantic-ai: models/google.py",
        servers=("gemini",),
        root="/v1beta/openai",
        seed_field=None,
        one_system_message=True,
        no_empty_reply=True,
        **_GEMINI_TOOLS,
    ),
    Entry(
        "pydantic-ai: models/google.py",
        servers=("gemini", "vertex"),
        models="gemini-",
        one_system_message=True,
        no_empty_reply=True,
        unsigned_call="skip_thought_signature_validator",
    ),
    Entry("pydantic-ai: providers/deepseek.py", servers=("deepseek",), reasoning_on_calls="reasoning_content"),
    Entry(
        "mistralai: chatcompletionstreamrequest.py; pydantic-ai: models/mistral.py",
        servers=("mistral",),
        root="/v1",
        seed_field="random_seed",
        stream_options=False,
        no_empty_reply=True,
        call_id="[a-zA-Z0-9]{9}",
        no_user_after_tool=True,
    ),
    Entry("openai: chat_completion_tool_message_param.py", api="openai-chat", text_results=True),
    Entry(
        "llama.cpp's Messages route drops such images, and its Responses route refuses them",
        servers=SELF_HOSTED,
        text_results=True,
    ),
    Entry("pydantic-ai: providers/vllm.py", servers=SELF_HOSTED, root="/v1", one_system_message=True),
    Entry(
        "vLLM: chat_completion/protocol.py",
        servers=("vllm",),
        token_fields=(("return_token_ids", True), *_WHOLE_DISTRIBUTION),
    ),
    Entry(
        "a server of no stated kind is asked as vLLM is", servers=(None,), token_fields=(("return_token_ids", True),)
    ),
    Entry(
        "SGLang PR 34488",
        servers=("sglang",),
        token_fields=(
            ("return_input_ids_in_sglext", True),
            ("return_output_ids_in_sglext", True),
            *_WHOLE_DISTRIBUTION,
        ),
    ),
    Entry("Ollama 0.24, as seen", servers=("ollama",), stream_options=False, schema_rules=("inline_refs",)),
    # Model families
    Entry("pydantic-ai issue 2865", servers=_HOSTED, models=r"(chat)?gpt-(3|4|5-chat)", encrypted_reasoning=False),
    Entry(
        "pydantic-ai: profiles/openai.py",
        servers=_HOSTED,
        models=r"gpt-5\.[1-4](?!\d)",
        reasons="if_asked",
        refused_while_reasoning=_SAMPLING,
    ),
    Entry(
        "pydantic-ai: profiles/openai.py",
        servers=_HOSTED,
        models=r"o[134](-|$)|gpt-5($|-(?!chat)|\.[56]|\.\d-(pro|chat))|gpt-6",
        reasons="by_default",
        refused_while_reasoning=_SAMPLING,
    ),
    Entry(
        "ThinkingBox's Anthropic session; Anthropic's thinking guide",
        servers=_HOSTED,
        models="claude-",
        reasons="if_asked",
        refused_while_reasoning=_SAMPLING,
        **_CLAUDE_TOOLS,
    ),
    Entry("pydantic-ai: profiles/anthropic.py", servers=_HOSTED, models=r"claude-opus-4[-.][78]", refused=_SAMPLING),
    Entry(
        "pydantic-ai: profiles/anthropic.py",
        servers=_HOSTED,
        models=r"claude-[a-z]+-5",
        refused=_SAMPLING,
        reasons="by_default",
    ),
    Entry("pydantic-ai: profiles/anthropic.py", models=r"claude-sonnet-5[-.]5", thinking_off="between_tools"),
    Entry("google-genai: types.py, FunctionDeclaration and Schema", servers=_HOSTED, models="gemini-", **_GEMINI_TOOLS),
    Entry("OpenAI's guide to images and vision", servers=_HOSTED, models="gpt-4o-mini", image_cost=33),
    Entry("Gemini's thinking guide", servers=_HOSTED, models=r"gemini-(2\.5|3)(?!.*lite)", reasons="by_default"),
    Entry(
        "pydantic-ai: providers/deepseek.py", servers=("deepseek",), models="deepseek-(flash|v4)", reasons="by_default"
    ),
    Entry(
        "pydantic-ai: profiles/mistral.py, models/mistral.py",
        servers=_HOSTED,
        models="(mi[sx]|mini|magi|code|dev|vox)s?tral",
        call_id="[a-zA-Z0-9]{9}",
        no_user_after_tool=True,
    ),
    Entry(
        "pydantic-ai: profiles/openai.py, qwen.py, meta.py, zai.py and amazon.py; providers/azure.py",
        models="gpt-oss|qwen|(meta-)?llama|(zai-)?glm|nova|grok",
        schema_rules=("inline_refs",),
    ),
)

# Error codes. Sources: OpenAI's and Anthropic's error guides; openai: response_error.py and session_turn_error.py;
# Azure's content filter guide; google.rpc.Code; llama.cpp's server.
NO_MONEY = frozenset({
    "insufficient_quota", "credit_balance_exhausted", "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded", "organization_usage_limit_exceeded", "billing_hard_limit_reached",
    "billing_not_active", "billing_error", "enforced_spend_limit_reached",
})  # fmt: skip
FILTERED = frozenset({
    "content_filter", "content_policy_violation", "responsibleaipolicyviolation", "image_content_policy_violation",
    "misalignment_policy_violation", "bio_policy", "cyber_policy",
})  # fmt: skip
OVERFLOWED = frozenset({"context_length_exceeded", "exceed_context_size_error", "model_context_window_exceeded"})
STATUS_OF_CODE = {
    "invalid_api_key": 401,
    "api_key_invalid": 401,
    "authentication_error": 401,
    "unauthenticated": 401,
    "permission_error": 403,
    "data_residency_mismatch": 403,
    "model_not_found": 404,
    "deploymentnotfound": 404,
    "not_found_error": 404,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "too_many_requests": 429,
    "resource_exhausted": 429,
    "slow_down": 429,
    "overloaded_error": 529,
    "server_is_overloaded": 503,
    "request_too_large": 413,
    "invalid_request_error": 400,
    "badrequesterror": 400,
}
"""What an error inside a 200 would have been as a status. The first match counts."""

# Finish reasons. Sources: openai: chat_completion_chunk.py; anthropic: stop_reason.py; google-genai: FinishReason;
# mistralai: chatcompletionchoice.py; vLLM: v1/engine/__init__.py; DeepSeek's API reference.
FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("length", "max_tokens", "model_length", "continuation", "repetition"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "schema_enforcement_failed", "safety", "recitation"), "refusal"),
    **dict.fromkeys(("blocklist", "prohibited_content", "spii", "language", "model_armor", "escalation"), "refusal"),
    "model_context_window_exceeded": "overflow",
}
ABORTED = re.compile(
    "abort|error|cancel|timeout|timed_out|overloaded|insufficient_system_resource|missing_thought_signature"
)
UNPARSED_CALL = re.compile("malformed_function_call|unexpected_tool_call|malformed_response")
"""The model wrote a call that the server could not read, and withholds."""


def provider_for(model_name: str) -> Endpoint | None:
    """The maker's own endpoint and usual key variable, for a name that only its maker serves."""
    return next((endpoint for pattern, endpoint in _MAKERS.items() if re.match(pattern, model_name)), None)


def _host_of(endpoint: Endpoint) -> Host | None:
    name = urlsplit(endpoint.replicas[0]).netloc.lower()
    return next((host for host in _HOSTS if re.search(rf"(^|\.)({host.pattern})(:\d+)?$", name)), None)


def server_of(endpoint: Endpoint) -> Server | None:
    """The kind of server: as the sweep says, else by its host."""
    host = _host_of(endpoint)
    return endpoint.server or (host.server if host else None)


def with_usual_api(endpoint: Endpoint) -> Endpoint:
    """An endpoint that names no API speaks its provider's own, unless its URL ends in the chat route."""
    host = _host_of(endpoint)
    if not host or "api" in endpoint.model_fields_set or "/chat/completions" in endpoint.replicas[0]:
        return endpoint
    return endpoint.model_copy(update={"api": host.api})


def profile_of(endpoint: Endpoint, name: str) -> Profile:
    profile, server = Profile(), server_of(endpoint)
    for entry in ENTRIES:
        if entry.matches(endpoint.api, server, name):
            rules = (*profile.schema_rules, *entry.fields.get("schema_rules", ()))
            profile = replace(replace(profile, **entry.fields), schema_rules=rules)
    return profile
