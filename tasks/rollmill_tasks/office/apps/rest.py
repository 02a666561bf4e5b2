"""REST behaviour, written once: routing, validation, filters, pagination and errors."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from itertools import count
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from rollmill_envs.digest import digest
from rollmill_envs.state.snapshot import Snapshot
from rollmill_tasks.office.apps.records import SESSION, UNDONE, ApiError, Record, Row, rows

PAGE_SIZE, MAX_PAGE_SIZE = 10, 50

_UNSAID = frozenset({"minLength", "maxLength", "maxItems", "minimum", "maximum", "pattern"})

Fields = dict[str, Any]
"""Parameters, as pydantic's `create_model` takes them."""


class _Schema(GenerateJsonSchema):
    """JSON schemas without the titles, null branches and sanity limits that cost tokens and say nothing."""

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        return {key: value for key, value in super().generate_inner(schema).items() if key not in _UNSAID}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}


@dataclass(frozen=True, eq=False)
class Endpoint:
    kind: type[Record]
    verb: str
    method: str
    path: str
    summary: str
    fields: Fields
    handler: Callable[[Snapshot, dict[str, Any]], Any]

    @cached_property
    def name(self) -> str:
        app, collection = self.kind.table.split("/")
        return f"{app}_{self.verb}_{collection if self.verb == 'list' else singular(self.kind)}"

    @cached_property
    def description(self) -> str:
        return f"{self.summary} {self.kind.__doc__}"

    @cached_property
    def parameters(self) -> dict[str, Any]:
        schema = create_model(self.name, **self.fields).model_json_schema(schema_generator=_Schema)
        return {key: value for key, value in schema.items() if key != "title"}

    def __call__(self, db: Snapshot, arguments: Mapping[str, Any]) -> Any:
        if unknown := [name for name in arguments if name not in self.fields]:
            raise ApiError(400, f"Unknown parameter {unknown[0]!r}. This endpoint takes: {', '.join(self.fields)}.")
        if "id" in self.fields:
            key = arguments.get("id")
            if not isinstance(key, str):
                raise ApiError(422, f"id: a string is required, such as {self.kind.prefix}-12345.")
            if key not in db[self.kind.table]:
                raise ApiError(404, f"There is no {singular(self.kind)} with the id {key!r}.")
        try:
            return self.handler(db, dict(arguments))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
            raise ApiError(422, "; ".join(problems)) from None


def singular(kind: type[Record]) -> str:
    collection = kind.table.split("/")[1]
    return collection[:-3] + "y" if collection.endswith("ies") else collection[:-1]


def new_record(kind: type[Record], arguments: Mapping[str, Any], now: str) -> Record:
    given = {name: value for name, value in arguments.items() if value is not None}
    return kind.model_validate({**given, **kind.stamp(now)})


def new_id(record: Record, taken: Container[str] = ()) -> str:
    """An id that comes from the record's content, so it does not depend on what was created before it."""
    ids = (f"{record.prefix}-{900_000 + int(digest([record.row(), copy]), 16) % 100_000}" for copy in count())
    return next(key for key in ids if key not in taken)


class _Query(BaseModel):
    q: str = Field("", description="Words that must all occur, in any field.", coerce_numbers_to_str=True)
    limit: int = Field(PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE, description=f"At most {MAX_PAGE_SIZE}.")
    cursor: int = Field(0, ge=0, description="The last page's next_cursor.")
    since: date | None = None
    until: date | None = None


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        return " ".join(map(_text, value.values() if isinstance(value, dict) else value))
    return str(value).casefold()


def _matches(value: Any, wanted: Any) -> bool:
    options = value if isinstance(value, list) else [value]
    return _text(wanted).strip().removeprefix("#") in map(_text, options)


def _choices(kind: type[Record], name: str) -> Any:
    """The field's type, if it has only a few values."""
    annotation = kind.model_fields[name].annotation
    return annotation if annotation is bool or get_origin(annotation) is Literal else None


def _note_if_undone(db: Snapshot, key: str) -> None:
    if all(changed != key for _, changed, _, _ in db.changed_rows()):
        db[SESSION][UNDONE] = {**db[SESSION].get(UNDONE, {}), key: True}


class Resource:
    """The endpoints of one kind of record."""

    def __init__(self, kind: type[Record], kinds: Mapping[str, type[Record]]) -> None:
        self.kind = kind
        self.references = {name: kinds[name[:-3]] for name in kind.model_fields if name.endswith("_id")}

    def list(self, db: Snapshot, arguments: dict[str, Any]) -> Any:
        kind, dated = self.kind, self.kind.dated
        given = {name: value for name, value in arguments.items() if value not in (None, "")}
        query = _Query.model_validate(given)
        found = rows(db, kind)
        for name in filter(given.__contains__, kind.filters.split()):
            options = [*get_args(_choices(kind, name))]
            if options and not _matches(options, given[name]):
                raise ApiError(422, f"{name}: must be one of {', '.join(options)}.")
            found = [row for row in found if _matches(row[name], given[name])]
        if words := query.q.casefold().replace('"', " ").split():
            found = [row for row in found if all(map(_text(row).__contains__, words))]
        if dated:
            since, until = str(query.since or date.min), str(query.until or date.max)
            found = [row for row in found if since <= row[dated][:10] <= until]
        found.sort(key=lambda row: (row[dated or "id"], row["id"]), reverse=True)
        end = query.cursor + query.limit
        hidden = kind.unlisted.split()
        page = [{name: value for name, value in row.items() if name not in hidden} for row in found[query.cursor : end]]
        return {"data": page, "total": len(found), "next_cursor": end if end < len(found) else None}

    def get(self, db: Snapshot, arguments: dict[str, Any]) -> Any:
        return db[self.kind.table][arguments["id"]]

    def create(self, db: Snapshot, arguments: dict[str, Any]) -> Row:
        record = new_record(self.kind, arguments, db[SESSION]["current"]["now"])
        record.id = new_id(record, db[self.kind.table])
        return self._store(db, record)

    def update(self, db: Snapshot, arguments: dict[str, Any]) -> Row:
        row = self.get(db, arguments)
        for name, value in arguments.items():
            if isinstance(value, dict) and isinstance(row[name], dict):
                arguments[name] = {**row[name], **value}
        stored = self._store(db, self.kind.model_validate({**row, **arguments}))
        _note_if_undone(db, stored["id"])
        return stored

    def delete(self, db: Snapshot, arguments: dict[str, Any]) -> Any:
        del db[self.kind.table][arguments["id"]]
        _note_if_undone(db, arguments["id"])
        return {"id": arguments["id"], "deleted": True}

    def transition(self, before: tuple[str, ...], after: str, db: Snapshot, arguments: dict[str, Any]) -> Any:
        row = self.get(db, arguments)
        if row["status"] not in before:
            raise ApiError(409, f"{row['id']} is {row['status']}, but must be {' or '.join(before)}.")
        row["status"] = after
        return row

    def _store(self, db: Snapshot, record: Record) -> Row:
        row = record.row()
        for name, target in self.references.items():
            if row[name] not in db[target.table]:
                raise ApiError(422, f"{name}: there is no {singular(target)} with the id {row[name]!r}.")
        record.vet(db)
        db[self.kind.table][record.id] = row
        return row

    def _list_fields(self) -> Fields:
        kind = self.kind
        fields: Fields = {}
        for name in kind.filters.split():
            fields[name] = (_choices(kind, name) or str, None)
        if kind.dated:
            fields["since"] = (date, Field(None, description=f"The first day of {kind.dated} to include."))
            fields["until"] = (date, Field(None, description="The last day to include."))
        return fields | {
            name: (info.annotation, info) for name, info in _Query.model_fields.items() if info.default is not None
        }

    def endpoints(self) -> Iterator[Endpoint]:
        kind, noun = self.kind, singular(self.kind)
        collection, item, key = f"/{kind.table}", f"/{kind.table}/{{id}}", {"id": (str, ...)}
        writable = {
            name: info for name, info in kind.model_fields.items() if name not in ["id", *kind.readonly.split()]
        }
        required = {name: (info.annotation, info) for name, info in writable.items()}
        optional = {
            name: (info.rebuild_annotation(), Field(None, description=info.description))
            for name, info in writable.items()
        }
        listing = f"List or search {kind.table.split('/')[1]}" + (f", latest {kind.dated} first" if kind.dated else "")
        listing += f", without the {kind.unlisted}: get one to read it." if kind.unlisted else "."
        standard = {
            "list": ("GET", collection, listing, self._list_fields(), self.list),
            "get": ("GET", item, f"Get one {noun} in full.", key, self.get),
            "create": ("POST", collection, f"Create a new {noun}.", required, self.create),
            "update": (
                "PATCH",
                item,
                f"Update one {noun}: give only the fields to change.",
                key | optional,
                self.update,
            ),
            "delete": ("DELETE", item, f"Delete one {noun}.", key, self.delete),
        }
        for verb in kind.verbs.split():
            yield Endpoint(kind, verb, *standard[verb])
        for verb, (before, after) in kind.transitions.items():
            summary = f"{verb.capitalize()} one {noun}, whose status becomes {after}."
            yield Endpoint(kind, verb, "POST", f"{item}/{verb}", summary, key, partial(self.transition, before, after))
