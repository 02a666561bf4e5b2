"""Setting the scene: the people, customers and records that a story adds to the company."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from random import Random
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.business import Account, Contact, Subscription, Ticket, Vendor
from rollmill_tasks.office.apps.records import ASSISTANT, SESSION, Record, Row
from rollmill_tasks.office.apps.rest import MAX_PAGE_SIZE, Endpoint
from rollmill_tasks.office.apps.workspace import Department, Document, Event, Mail, Post, Sheet, SheetRow, User
from rollmill_tasks.office.story.company import (
    COMPANY_ENDINGS,
    FIRST_NAMES,
    REGIONS,
    SURNAME_ENDINGS,
    TRADES,
    R,
    address_of,
    company,
    domain_of,
    job_title,
)
from rollmill_tasks.office.story.phrasing import vary
from rollmill_tasks.office.story.wording import MONTHS

Difficulty = Literal["easy", "medium", "hard"]
T = TypeVar("T")

_SURNAME_STARTS = (
    *("Ambl", "Brack", "Crim", "Dovv", "Esk", "Farl", "Grell", "Hask"),
    *("Ivel", "Joss", "Kemb", "Lorr", "Marl", "Norr", "Vess", "Wend"),
)
_COMPANY_STARTS = (
    *("Alder", "Bramble", "Cinder", "Dapple", "Ember", "Fallow", "Gossamer"),
    *("Heron", "Inkle", "Juniper", "Kettle", "Linden", "Mallow", "Nettle"),
)
_SISTER_COMPANIES = ("Holdings", "International", "Services", "Group", "Partners")
_SMALL_TALK = (
    "Cake in the kitchen, first come first served.",
    "Reminder: the all-hands starts five minutes late from now on, so that we can all be on time.",
    "The badge reader at the side door is playing up again.",
    "Thanks to everyone who helped with the open day!",
)


class Step(NamedTuple):
    """One request of a solution, whichever toolset makes it."""

    endpoint: Endpoint
    arguments: dict[str, Any]


class Table(NamedTuple):
    sheet: Sheet
    rows: list[SheetRow]


class Scene:
    """All chance comes from `rng`, and no set is ever iterated over, so one seed always gives one scene."""

    def __init__(self, seed: str, department: Department, difficulty: Difficulty) -> None:
        self.rng = Random(seed)
        self.difficulty = difficulty
        # The years vary so that no date is past or future in itself.
        monday = date.fromisocalendar(self.number(2031, 2040), self.number(11, 40), 1)
        self.today = monday + timedelta(self.rng.randrange(5))
        self.tables: dict[str, dict[str, Row]] = {SESSION: {"current": {"now": self.at(0, 9).isoformat()}}}
        self.lookups: list[Step] = []
        self.clutter: set[str] = set()
        """Ids of records that a solver has no need to see."""
        self._taken: set[object] = set()
        self.department = department
        self.head = company().teams[department][0]
        self.requester = self.colleague()

    # Chance

    def _fresh(self, options: Sequence[T]) -> T:
        while (option := self.rng.choice(options)) in self._taken:
            pass
        self._taken.add(option)
        return option

    def number(self, low: int, high: int, step: int = 1) -> int:
        return self.rng.randrange(low, high + 1, step)

    def one_of(self, *options: T) -> T:
        return self.rng.choice(options)

    def two_of(self, *options: T) -> list[T]:
        return self.rng.sample(options, 2)

    def shuffled(self, options: Iterable[T]) -> list[T]:
        items = list(options)
        self.rng.shuffle(items)
        return items

    def vary(self, template: str) -> str:
        return vary(self.rng, template)

    def some(self, least: int) -> range:
        """One more for each step up in difficulty."""
        return range(least + get_args(Difficulty).index(self.difficulty))

    def code(self, prefix: str) -> str:
        return f"{prefix}-{self._fresh(range(20_000, 90_000))}"

    # Time

    @property
    def date_line(self) -> str:
        return f"{('Monday', 'Tuesday', 'Wednesday', 'Thursday', 'Friday')[self.today.weekday()]} {self.today}"

    def day(self, offset: int) -> date:
        return self.today + timedelta(days=offset)

    def monday(self, weeks: int) -> date:
        return self.day(7 * weeks - self.today.weekday())

    def at(self, day: date | int, hour: float) -> datetime:
        return datetime.combine(day if isinstance(day, date) else self.day(day), time()) + timedelta(hours=hour)

    def month(self, offset: int) -> tuple[date, str]:
        """The first day and the name of a month of this year, counted from the present one."""
        first = date(self.today.year, self.today.month + offset, 1)
        return first, f"{MONTHS[first.month - 1]} {first.year}"

    # Cast

    def add(self, record: R) -> R:
        record.id = self.code(record.prefix)
        self.tables.setdefault(record.table, {})[record.id] = record.row()
        return record

    def aside(self, record: R) -> R:
        """Mark a record as one that only gets in the way."""
        self.clutter.add(record.id)
        return record

    def person_name(self, like: User | Contact | None = None) -> str:
        if like:
            return f"{like.name}e"
        surname = f"{self._fresh(_SURNAME_STARTS)}{self.one_of('a', 'e', 'i')}{self.one_of(*SURNAME_ENDINGS)}"
        return f"{self._fresh(FIRST_NAMES)} {surname}"

    def company_name(self) -> str:
        return f"{self._fresh(_COMPANY_STARTS)}{self.one_of(*COMPANY_ENDINGS)} {self.one_of(*TRADES)}"

    def colleague(self, department: Department | None = None) -> User:
        """Someone already on the staff, other than a head, who has no other part in the story."""
        team = {user.email: user for user in company().teams[department or self.department][1:]}
        return team[self._fresh(list(team))]

    def employee(self, department: Department | None = None, like: User | None = None, **fields: Any) -> User:
        """Someone new in the directory. With `like`, a near namesake in the same department."""
        department = like.department if like else department or self.department
        name = self.person_name(like)
        defaults: Row = {
            "title": job_title(department),
            "manager": company().teams[department][0].email,
            "start_date": self.day(-self.number(500, 1500)),
        }
        return self.add(User(name=name, email=address_of(name), department=department, **defaults | fields))

    def account(self, like: Account | None = None, **fields: Any) -> Account:
        """A new customer. With `like`, another company of nearly the same name."""
        name = f"{like.name} {self._fresh(_SISTER_COMPANIES)}" if like else self.company_name()
        defaults: Row = {"region": self.one_of(*REGIONS), "owner": self.one_of(*company().teams["Sales"][1:]).email}
        return self.add(Account(name=name, domain=domain_of(name), **defaults | fields))

    def lookalikes(self, **fields: Any) -> tuple[Account, Account]:
        """A customer and the company that it is easily taken for. Hard stories have two more of those."""
        account = self.account(**fields)
        for _ in range(2 if self.difficulty == "hard" else 0):
            self.aside(self.account(like=account))
        return account, self.account(like=account)

    def old_customers(self, count: int) -> list[Account]:
        return self.rng.sample(company().customers, count)

    def contact(self, account: Account, name: str | None = None, **fields: Any) -> Contact:
        name = name or self.person_name()
        defaults: Row = {"email": address_of(name, account.domain), "phone": self.phone()}
        return self.add(Contact(name=name, account_id=account.id, **defaults | fields))

    def phone(self) -> str:
        return f"+1 {self._fresh(range(201, 990))} 555 01{self.number(10, 99)}"

    def vendor(self, like: Vendor | None = None, **fields: Any) -> Vendor:
        stem = self.company_name().split()[0]
        name = f"{like.name} {self._fresh(_SISTER_COMPANIES)}" if like else f"{stem} Supplies"
        return self.add(Vendor(name=name, email=f"orders@{domain_of(name)}", bank_account=self.code("BANK"), **fields))

    # Props

    def subscription(self, account: Account, **fields: Any) -> Subscription:
        defaults: Row = {"plan": "Monitor", "seats": self.number(20, 160), "seat_price": self.number(17, 59)}
        return self.add(Subscription(account_id=account.id, **defaults | fields))

    def ticket(self, contact: Contact, subject: str, description: str, days_ago: int = 2, **fields: Any) -> Ticket:
        origin: Row = {"account_id": contact.account_id, "requester": contact.email, "opened_on": self.day(-days_ago)}
        return self.add(Ticket(subject=subject, description=description, **origin | fields))

    def event(self, title: str, start: datetime, hours: float, *people: User, **fields: Any) -> Event:
        attendees = [person.email for person in people]
        return self.add(
            Event(title=title, start=start, end=start + timedelta(hours=hours), attendees=attendees, **fields)
        )

    # Props that the solution reads without being told to

    def sheet(self, title: str, columns: str, rows: Iterable[Sequence[Any]], note: str = "") -> Table:
        sheet = self.add(Sheet(title=title, columns=columns.split(), note=note))
        cells = (dict(zip(sheet.columns, map(plain, row), strict=True)) for row in rows)
        table = Table(sheet, [self.add(SheetRow(sheet_id=sheet.id, cells=each)) for each in cells])
        self.look(Sheet)
        self.look(SheetRow, sheet_id=sheet.id)
        return table

    def document(self, title: str, body: str, owner: User, folder: str, days_ago: int = 20) -> Document:
        day = self.day(-days_ago)
        document = self.add(Document(title=title, folder=folder, body=body, owner=owner.email, updated_on=day))
        self.look(Document)
        self.read(document)
        return document

    def inbox(self, sender: User | Contact | Vendor, subject: str, body: str, days_ago: int = 1) -> Mail:
        moment = self.at(-days_ago, self.number(8, 17))
        mail = self.add(Mail(to=[ASSISTANT], subject=subject, body=body, sender=sender.email, sent_at=moment))
        self.look(Mail)
        self.read(mail)
        return mail

    def chat(self, channel: str, author: User, text: str, days_ago: int = 1) -> Post:
        if self.difficulty == "hard" and channel == "announcements" and channel not in self._taken:
            self._taken.add(channel)
            for line in _SMALL_TALK:
                self.aside(self.chat(channel, self.head, line, self.number(1, 9)))
        self.look(Post, channel=channel)
        moment = self.at(-days_ago, self.number(8, 17))
        return self.add(Post(channel=channel, text=text, author=author.email, posted_at=moment))

    # The solution's look-ups

    def look(self, kind: type[Record], **filters: Any) -> None:
        query = {name: plain(value) for name, value in filters.items()}
        self._note(Step(ENDPOINTS[kind, "list"], query | {"limit": MAX_PAGE_SIZE}))

    def read(self, record: Record) -> None:
        self._note(Step(ENDPOINTS[type(record), "get"], {"id": record.id}))

    def _note(self, step: Step) -> None:
        if step not in self.lookups:
            self.lookups.append(step)


def plain(value: Any) -> Any:
    """A value as it travels in JSON."""
    return value.isoformat() if isinstance(value, date) else value
