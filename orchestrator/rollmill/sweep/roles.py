"""Resolves an arm's agent, user and judge: their settings over the suite's defaults, and where their models are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, TypeVar
from urllib.parse import urlsplit

from rollmill.sweep.arms import Choice, Combination
from rollmill.sweep.keys import same_host
from rollmill.sweep.shorthand import with_value
from rollmill.sweep.spec import AgentEntry, ModelEntry, RoleEntry, Sweep
from rollmill_tasks.origin import KeyPath, Origin, suggest
from rollmill_workers.job import ModelSpec
from rollmill_workers.models.prices import price_of
from rollmill_workers.models.providers import provider_for, with_usual_api
from rollmill_workers.settings import Endpoint, Limits, Sampling

Entry = TypeVar("Entry", bound=RoleEntry)


def role_settings(
    sweep: Sweep, role: str, kind: type[Entry], choices: Sequence[Choice], defaults: Mapping[str, Any]
) -> Entry:
    """The arm's choices, over the sweep's section, over the suite's defaults. A null unsets."""
    written = getattr(sweep, role).model_dump(exclude_unset=True)
    for choice in choices:
        written = {
            key: value for key, value in with_value(written, choice.path, choice.value).items() if value is not None
        }
        with sweep.origin.blame(choice.place):
            Origin().validate(kind, written)
    written = {key: value for key, value in written.items() if value is not None}
    omitted = {"model", *written.get("omit", ())}
    inherited = {key: value for key, value in defaults.items() if key not in omitted and value is not None}
    own = {key: value for key, value in written.items() if key not in written.get("omit", ())}
    if "extra_body" in inherited:
        own["extra_body"] = {**inherited["extra_body"], **own.get("extra_body", {})}
    return Origin("the suite's defaults").validate(kind, inherited | own, at=(role,))


def written_settings(sweep: Sweep, role: str, combination: Combination) -> RoleEntry:
    """Without the suite's defaults."""
    return role_settings(sweep, role, AgentEntry if role == "agent" else RoleEntry, combination.within(role), {})


class ModelFinder:
    """Gives each model name in a sweep its endpoint."""

    def __init__(self, sweep: Sweep, simulated_url: str | None) -> None:
        self._sweep = sweep
        self._simulated_url = simulated_url
        self.notices: dict[str, None] = {}
        for alias, entry in sweep.models.items():
            if entry.endpoint is not None and entry.endpoint not in sweep.endpoints:
                hint = suggest(entry.endpoint, sweep.endpoints)
                raise sweep.origin.error(("models", alias, "endpoint"), f"is not among `endpoints`.{hint}")

    def spec(self, alias: str, settings: RoleEntry, written: RoleEntry, place: KeyPath) -> ModelSpec:
        """`written` is `settings` without the suite's defaults."""
        entry = self._sweep.models.get(alias) or self._unlisted(alias, place)
        chosen = frozenset({*written.model_fields_set, *written.omit})
        inherited = {f"extra_body.{key}" for key in settings.extra_body.keys() - written.extra_body.keys()}
        defaults = frozenset(inherited | (settings.model_fields_set & Sampling.model_fields.keys() - chosen))
        spec = self._find(alias, entry, settings, place)
        return replace(spec, revision=entry.revision, chosen=chosen, defaults=defaults)

    def _find(self, alias: str, entry: ModelEntry, settings: RoleEntry, place: KeyPath) -> ModelSpec:
        name = entry.name or alias
        sampling = Sampling(**{field: getattr(settings, field) for field in Sampling.model_fields})
        found = self._endpoint(entry, name)
        real = ModelSpec(alias, name, *found, sampling, entry.limits, entry.price) if found else None
        if self._simulated_url:
            # A rehearsal has no quota to respect and must be given no key, but it keeps to the budget at real prices.
            price = price_of(real) if real and self._sweep.run.budget_usd else entry.price
            endpoint = Endpoint(base_url=self._simulated_url, server="vllm")
            return ModelSpec(alias, name, "simulated", endpoint, sampling, Limits(), price)
        if real is None:
            fix = f"Give it an entry in `models` with one of these endpoints: {', '.join(self._sweep.endpoints)}."
            if not self._sweep.endpoints:
                fix = "Give its server with --base-url or under `endpoints`, or try it out with --simulate."
            raise self._sweep.origin.error(place, f"no endpoint is known for the model {alias!r}. {fix}")
        return real

    def _unlisted(self, name: str, place: KeyPath) -> ModelEntry:
        similar = [alias for alias in self._sweep.models if abs(len(alias) - len(name)) <= 1]
        if (meant := get_close_matches(name, similar, n=1, cutoff=0.65)) and provider_for(name) is None:
            message = f"{name!r} is not among `models`. Did you mean {meant[0]!r}? If not, give it an entry there."
            raise self._sweep.origin.error(place, message)
        return ModelEntry()

    def _endpoint(self, entry: ModelEntry, name: str) -> tuple[str, Endpoint] | None:
        declared = self._sweep.endpoints
        provider = provider_for(name)
        own = [label for label, one in declared.items() if provider and same_host([*one.replicas, *provider.replicas])]
        candidates = [entry.endpoint] if entry.endpoint is not None else [*declared] if len(declared) == 1 else own
        if len(candidates) == 1:
            label, endpoint = candidates[0], with_usual_api(declared[candidates[0]])
            # The usual key goes by the host at each planning, so it cannot follow a changed URL elsewhere.
            if provider and label in own and not (endpoint.api_key_env or endpoint.api_key_command):
                endpoint = endpoint.model_copy(update={"api_key_env": provider.api_key_env})
            return label, endpoint
        if candidates or provider is None:
            return None
        host = urlsplit(provider.replicas[0]).netloc
        if host in declared:  # The provider's key must not be filed under the name of another host's endpoint.
            return None
        if not self._simulated_url:
            self.notices[f"{name} is called at {host}, with the key in {provider.api_key_env}."] = None
        return host, provider
