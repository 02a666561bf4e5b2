"""Eight simulated apps. Each record class declares one REST resource."""

from rollmill_tasks.office.apps.business import (
    Account,
    Activity,
    Bill,
    Comment,
    Contact,
    Credit,
    Deal,
    Expense,
    Invoice,
    Lead,
    Order,
    Payment,
    Refund,
    Subscription,
    Ticket,
    Todo,
    Vendor,
)
from rollmill_tasks.office.apps.records import Record
from rollmill_tasks.office.apps.rest import Resource, singular
from rollmill_tasks.office.apps.workspace import Channel, Document, Event, Mail, Post, Share, Sheet, SheetRow, User

KINDS: tuple[type[Record], ...] = (
    *(User, Channel, Post, Mail, Event, Sheet, SheetRow, Document, Share),
    *(Account, Contact, Lead, Deal, Activity, Todo, Ticket, Comment),
    *(Subscription, Invoice, Payment, Refund, Credit, Vendor, Order, Bill, Expense),
)

_BY_NOUN = {singular(kind): kind for kind in KINDS}

ENDPOINTS = {(kind, endpoint.verb): endpoint for kind in KINDS for endpoint in Resource(kind, _BY_NOUN).endpoints()}
