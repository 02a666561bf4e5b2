"""The apps that everyone uses: chat, mail, calendar, spreadsheets and documents."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rollmill_envs.state.snapshot import Snapshot
from rollmill_tasks.office.apps.records import ASSISTANT, ApiError, Email, Record, Staff, Text, Time, rows

Department = Literal["Sales", "Marketing", "Operations", "Support", "Finance", "People"]


def require_staff(db: Snapshot, *addresses: str | None) -> None:
    known = {user["email"] for user in rows(db, User)}
    for address in addresses:
        if address is not None and address not in known:
            raise ApiError(422, f"{address} is not in the staff directory (chat users).")


class User(Record):
    """The staff directory: each employee's email address, title, department and manager."""

    table, prefix, filters = "chat/users", "USR", "email department manager status"

    name: Text
    email: Email
    title: Text
    department: Department
    manager: Staff | None = None
    start_date: date
    status: Literal["active", "on_leave", "deactivated"] = "active"

    def vet(self, db: Snapshot) -> None:
        require_staff(db, self.manager)
        if any(user["email"] == self.email and user["id"] != self.id for user in rows(db, User)):
            raise ApiError(409, f"{self.email} already belongs to another user.")


class Channel(Record):
    """Chat channels."""

    table, prefix, verbs = "chat/channels", "CHN", "list get create"

    name: Text
    topic: str = ""


class Post(Record):
    """Messages in chat channels, such as announcements."""

    table, prefix, verbs, filters = "chat/posts", "PST", "list get create", "channel author"
    dated, readonly = "posted_at", "author posted_at"

    channel: Annotated[Text, Field(description="The channel's name, such as sales.")]
    text: Text
    author: Email
    posted_at: datetime

    @field_validator("channel")
    @classmethod
    def _bare_name(cls, channel: str) -> str:
        return channel.removeprefix("#").lower()

    @classmethod
    def stamp(cls, now: str) -> Mapping[str, Any]:
        return {"author": ASSISTANT, "posted_at": now}

    def vet(self, db: Snapshot) -> None:
        if all(channel["name"] != self.channel for channel in rows(db, Channel)):
            raise ApiError(404, f"There is no channel named {self.channel}.")


class Mail(Record):
    """Email in the company's shared inbox, received and sent. Create a message to send an email."""

    table, prefix, verbs, filters = "mail/messages", "MSG", "list get create", "sender to"
    dated, readonly, unlisted = "sent_at", "sender sent_at", "body"

    to: Annotated[list[Email], Field(min_length=1, max_length=100)]
    cc: list[Email] = Field(default=[], max_length=100)
    subject: Text
    body: Text
    sender: Email
    sent_at: datetime

    @field_validator("to", "cc", mode="before")
    @classmethod
    def _listed(cls, addresses: Any) -> Any:
        return [part for part in addresses.split(",") if part] if isinstance(addresses, str) else addresses

    @classmethod
    def stamp(cls, now: str) -> Mapping[str, Any]:
        return {"sender": ASSISTANT, "sent_at": now}


class Event(Record):
    """Calendar events: meetings, holidays, time off and service windows. Filter by attendee to see who is busy."""

    table, prefix, verbs = "calendar/events", "EVT", "list get create update delete"
    filters, dated = "calendar attendees location", "start"

    calendar: Literal["meetings", "holidays", "time_off", "service"] = "meetings"
    title: Text
    start: Time
    end: Time
    attendees: list[Email] = Field(default=[], max_length=100)
    location: str = ""
    description: str = ""

    def vet(self, db: Snapshot) -> None:
        if self.end <= self.start:
            raise ApiError(422, "An event must end after it starts.")


class Sheet(Record):
    """Spreadsheets, with their columns. List a sheet's rows to read its data."""

    table, prefix, verbs = "sheets/sheets", "SHT", "list get create"

    title: Text
    columns: Annotated[list[Text], Field(min_length=1, max_length=100)]
    note: str = ""


class SheetRow(Record):
    """Rows of a spreadsheet, to read, add, edit or remove. Cells are keyed by column; update only what changes."""

    table, prefix, verbs, filters = "sheets/rows", "ROW", "list get create update delete", "sheet_id"

    sheet_id: str
    cells: dict[str, str | int | float]

    def vet(self, db: Snapshot) -> None:
        columns = db[Sheet.table][self.sheet_id]["columns"]
        if unknown := [column for column in self.cells if column not in columns]:
            raise ApiError(422, f"The sheet has no column {unknown[0]!r}. Its columns are: {', '.join(columns)}.")


class Document(Record):
    """Documents: policies, contracts, letters and notes."""

    table, prefix, filters = "docs/documents", "DOC", "folder owner"
    dated, readonly, unlisted = "updated_on", "owner updated_on", "body"

    title: Text
    folder: Text = "General"
    body: Text
    owner: Email
    updated_on: date

    @classmethod
    def stamp(cls, now: str) -> Mapping[str, Any]:
        return {"owner": ASSISTANT, "updated_on": now[:10]}


class Share(Record):
    """Who has access to a document. Create one to share the document, delete one to revoke access."""

    table, prefix, verbs, filters = "docs/shares", "SHR", "list create update delete", "document_id email"

    document_id: str
    email: Email
    role: Literal["viewer", "commenter", "editor"]
