"""Fernwick Instruments, the invented company where every story happens. All trials share these records."""

from datetime import date, datetime, timedelta
from functools import cache
from itertools import count, product
from random import Random
from typing import TypeVar, get_args

from rollmill_tasks.office.apps import KINDS
from rollmill_tasks.office.apps.business import Account, Contact, Deal, Invoice, Region, Subscription, Ticket, Vendor
from rollmill_tasks.office.apps.records import SESSION, Record, Row
from rollmill_tasks.office.apps.workspace import Channel, Department, Document, Mail, Post, User

DOMAIN = "fernwick.example"
DEPARTMENTS: tuple[Department, ...] = get_args(Department)
REGIONS: tuple[Region, ...] = get_args(Region)

FIRST_NAMES = (
    *("Ada", "Amara", "Anil", "Bao", "Carmen", "Dara", "Dmitri", "Elif", "Emeka", "Farah", "Goran", "Hana", "Idris"),
    *("Ines", "Jonas", "Kaito", "Keira", "Lars", "Leila", "Mateo", "Mei", "Nadia", "Niko", "Odile", "Omar", "Priya"),
    *("Rafa", "Rosa", "Sanjay", "Sora", "Tariq", "Thea", "Uma", "Viktor", "Wanjiru", "Ximena", "Yusuf", "Zofia"),
)
SURNAME_ENDINGS = ("wick", "fold", "hurst", "bury", "wold", "thorn", "stead", "croft")
COMPANY_ENDINGS = ("moor", "vale", "haven", "ridge", "brook", "spire", "fen", "reach")
TRADES = ("Freight", "Foods", "Clinics", "Textiles", "Energy", "Hotels", "Robotics", "Farms", "Marine", "Printing")

_TITLES: dict[Department, str] = {
    "Sales": "Account executive",
    "Marketing": "Marketing specialist",
    "Operations": "Operations coordinator",
    "Support": "Support engineer",
    "Finance": "Accountant",
    "People": "People partner",
}
_CHANNELS = {
    "announcements": "Company news, and amendments to policies",
    "incidents": "Escalations and outages",
    **{department.lower(): f"The {department} team" for department in DEPARTMENTS},
}
_OTHER_POLICIES = {
    "Visitor policy": "Visitors sign in at reception and wear a badge. Their host stays with them in the workshop.",
    "Home working policy": "Everyone may work from home two days a week. Agree the days with your manager.",
    "Brand guide": "Write the company's name as Fernwick Instruments on first mention. Never stretch the logo.",
}
_OLD_NEWS = (
    "The lifts in the east wing are back in service.",
    "Home working policy, amended from today: three days a week are fine in December.",
    "Lost property goes to charity on Friday. Somebody is missing a very good umbrella.",
)

R = TypeVar("R", bound=Record)


def address_of(name: str, domain: str = DOMAIN) -> str:
    return f"{name.lower().replace(' ', '.')}@{domain}"


def domain_of(company: str) -> str:
    return f"{company.lower().replace(' ', '-')}.example"


def job_title(department: Department) -> str:
    return _TITLES[department]


class Company:
    """Staff, channels and some settled history. Its names and ids are of a kind that stories never draw."""

    def __init__(self) -> None:
        self.tables: dict[str, dict[str, Row]] = {SESSION: {}} | {kind.table: {} for kind in KINDS}
        self._rng, self._ids = Random(0), count(10_001)
        surnames = [a + b for a, b in product(("Ock", "Pell", "Quen", "Rudd", "Sall", "Tarn", "Ull"), SURNAME_ENDINGS)]
        self._rng.shuffle(surnames)
        self._people = (f"{self._rng.choice(FIRST_NAMES)} {surname}" for surname in surnames)
        self.teams = {department: self._team(department) for department in DEPARTMENTS}
        """Each department's staff, its head first."""
        self.customers = [self._customer(a + b) for a, b in product(("Umber", "Wren", "Yarrow"), COMPANY_ENDINGS[:4])]
        self._add(Vendor(name="Wrenspire Stationery", email="orders@wrenspire-stationery.example"))
        self._workspace()

    def _add(self, record: R) -> R:
        record.id = f"{record.prefix}-{next(self._ids)}"
        self.tables[record.table][record.id] = record.row()
        return record

    def _team(self, department: Department) -> list[User]:
        team: list[User] = []
        for _ in range(7):
            name = next(self._people)
            user = User(
                name=name,
                email=address_of(name),
                title=job_title(department) if team else f"Head of {department}",
                department=department,
                manager=team[0].email if team else None,
                start_date=date(2024, 1, 1) + timedelta(weeks=self._rng.randrange(300)),
            )
            team.append(self._add(user))
        return team

    def _customer(self, stem: str) -> Account:
        rng, name, person = self._rng, f"{stem} {self._rng.choice(TRADES)}", next(self._people)
        owner, seats = self.teams["Sales"][0].email, rng.randrange(10, 90)
        account = self._add(Account(name=name, domain=domain_of(name), region=rng.choice(REGIONS), owner=owner))
        key, email = account.id, address_of(person, account.domain)
        self._add(Contact(name=person, email=email, account_id=key, role="executive"))
        self._add(Deal(name=f"{name}: first order", account_id=key, amount=seats * 300, stage="won", owner=owner))
        self._add(Subscription(account_id=key, plan="Monitor", seats=seats, seat_price=25))
        day = date(2030, rng.randint(1, 11), rng.randint(1, 28))
        self._add(Invoice(account_id=key, description="First year", amount=seats * 300, due_on=day, status="paid"))
        subject, question = "Adding a user", "Where do I invite a new colleague?"
        self._add(
            Ticket(
                subject=subject, description=question, account_id=key, requester=email, status="solved", opened_on=day
            )
        )
        return account

    def _workspace(self) -> None:
        author, moment = self.teams["Operations"][0].email, datetime(2030, 11, 4, 10)
        for name, topic in _CHANNELS.items():
            self._add(Channel(name=name, topic=topic))
        for title, body in _OTHER_POLICIES.items():
            self._add(Document(title=title, folder="Policies", body=body, owner=author, updated_on=date(2030, 1, 7)))
        for text in _OLD_NEWS:
            self._add(Post(channel="announcements", text=text, author=author, posted_at=moment))
        body = "The alarms will sound at eleven. Please gather in the car park."
        self._add(Mail(to=[f"everyone@{DOMAIN}"], subject="Fire drill", body=body, sender=author, sent_at=moment))


@cache
def company() -> Company:
    return Company()
