"""A program's settings as keywords of `chat`, in the words of the API that the arm's endpoint speaks."""

from pydantic import ValidationError

from rollmill_workers.gateway.fronts.front import Asked, Json, Refusal, unsupported
from rollmill_workers.settings import Api, Sampling


def keywords_for(asked: Asked, api: Api | None) -> Json:
    """`api` is None for a policy in this process."""
    keywords = {name: value for name, value in asked.sampling.items() if value is not None}
    try:
        Sampling(**keywords)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Refusal(400, "invalid_value", f"`{problem['loc'][0]}`: {problem['msg']}.") from None
    if not asked.tools:
        asked.tool_choice = None
    wanted = {"tool_choice": asked.tool_choice, "stop": asked.stop, "verbosity": asked.verbosity, **asked.native}
    wanted["json_object" if asked.schema and len(asked.schema) == 1 else "json_schema"] = asked.schema
    write, able = _WRITERS.get(api or "", (lambda _: {}, ()))
    for name, value in wanted.items():
        if (value or name in asked.native) and not (name in able or (name in asked.native and api == asked.api)):
            raise unsupported(f"`{name}` to {f'an endpoint of the API {api}' if api else 'a policy in this process'}")
    extra = {name: value for name, value in write(asked).items() if value} | asked.native
    return keywords | ({"extra_body": extra} if extra else {})


def _chat(asked: Asked) -> Json:
    choice, form = asked.tool_choice, asked.schema
    if form and len(form) > 1:
        form = {"type": "json_schema", "json_schema": {name: form[name] for name in form if name != "type"}}
    named = {"type": "function", "function": choice} if isinstance(choice, dict) else choice
    return {"tool_choice": named, "response_format": form, "stop": asked.stop, "verbosity": asked.verbosity}


def _responses(asked: Asked) -> Json:
    choice = asked.tool_choice
    text = {name: value for name, value in (("format", asked.schema), ("verbosity", asked.verbosity)) if value}
    return {"tool_choice": {"type": "function", **choice} if isinstance(choice, dict) else choice, "text": text}


def _messages(asked: Asked) -> Json:
    choice = asked.tool_choice
    if choice:
        choice = {"type": "tool", **choice} if isinstance(choice, dict) else {"type": choice.replace("required", "any")}
    output = asked.schema and {"format": {"type": "json_schema", "schema": asked.schema["schema"]}}
    return {"tool_choice": choice, "stop_sequences": asked.stop, "output_config": output}


_WRITERS = {
    "openai-chat": (_chat, ("tool_choice", "json_object", "json_schema", "stop", "verbosity")),
    "openai-responses": (_responses, ("tool_choice", "json_object", "json_schema", "verbosity")),
    "anthropic": (_messages, ("tool_choice", "json_schema", "stop")),
}
