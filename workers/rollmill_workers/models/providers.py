"""Hosted providers: which one a model's name means, and which one a URL is."""

import re
from urllib.parse import urlsplit

from rollmill_workers.settings import Endpoint, Server

_PROVIDERS = {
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

_SERVER_BY_DOMAIN: dict[str, Server] = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure",
    "cognitiveservices.azure.com": "azure",
    "services.ai.azure.com": "azure",
    "openrouter.ai": "openrouter",
    "generativelanguage.googleapis.com": "gemini",
}

SELF_HOSTED = ("vllm", "sglang", "llama.cpp")


def provider_for(model_name: str) -> Endpoint | None:
    """The maker's own endpoint and usual key variable, for a name that only its maker serves."""
    return next((endpoint for pattern, endpoint in _PROVIDERS.items() if re.match(pattern, model_name)), None)


def server_of(endpoint: Endpoint) -> Server | None:
    """The kind of server: as the sweep says, else by its host."""
    host = f".{urlsplit(endpoint.replicas[0]).hostname}"
    known = (server for domain, server in _SERVER_BY_DOMAIN.items() if host.endswith(f".{domain}"))
    return endpoint.server or next(known, None)
