"""The apps that hold the business: CRM, help desk and invoicing."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Any, ClassVar, Literal

from rollmill_envs.state.snapshot import Snapshot
from rollmill_tasks.office.apps.records import ASSISTANT, ApiError, Count, Email, Money, Record, Staff, Text, rows
from rollmill_tasks.office.apps.workspace import require_staff

Region = Literal["Americas", "Europe", "Asia-Pacific"]
Tier = Literal["standard", "premium", "enterprise"]
Priority = Literal["low", "normal", "high", "urgent"]


class Owned(Record):
    owner: Staff | None = None

    def vet(self, db: Snapshot) -> None:
        require_staff(db, self.owner)


class Account(Owned):
    """Customer companies."""

    table, prefix, filters = "crm/accounts", "ACC", "owner tier region"

    name: Text
    domain: Text
    tier: Tier = "standard"
    region: Region


class Contact(Record):
    """People at customer companies. An inactive contact has left the company."""

    table, prefix, verbs, filters = "crm/contacts", "CON", "list get create update delete", "account_id email role"

    name: Text
    email: Email
    account_id: str
    role: Literal["billing", "technical", "executive", "user"] = "user"
    phone: str = ""
    active: bool = True
    subscribed: bool = True


class Lead(Owned):
    """Prospects who are not customers yet."""

    table, prefix, filters = "crm/leads", "LEAD", "source status owner"

    company: Text
    country: Text
    employees: Count
    source: Text
    status: Literal["new", "assigned", "disqualified"] = "new"


class Deal(Owned):
    """Sales opportunities in the pipeline. A deal is open until it is won or lost."""

    table, prefix, verbs, filters = "crm/deals", "DEAL", "list get create update delete", "account_id stage owner"

    name: Text
    account_id: str
    amount: Money
    stage: Literal["qualifying", "proposal", "negotiation", "won", "lost"] = "qualifying"


class Activity(Record):
    """Calls and visits logged against a deal."""

    table, prefix, verbs, filters, dated = "crm/activities", "ACT", "list get create", "deal_id", "date"

    deal_id: str
    date: date
    summary: Text


class Todo(Owned):
    """To-do items and follow-up tasks on an account."""

    table, prefix, verbs, filters = "crm/todos", "TODO", "list get create update delete", "account_id owner"

    title: Text
    account_id: str
    due_on: date
    done: bool = False


class Ticket(Record):
    """Support tickets. Update one to assign, prioritise, solve or close it."""

    table, prefix, filters = "helpdesk/tickets", "TKT", "account_id requester assignee status priority"
    dated, readonly = "opened_on", "opened_on"

    subject: Text
    description: Text
    account_id: str
    requester: Email
    assignee: Staff | None = None
    priority: Priority = "normal"
    status: Literal["open", "solved", "closed"] = "open"
    duplicate_of: str | None = None
    opened_on: date

    @classmethod
    def stamp(cls, now: str) -> Mapping[str, Any]:
        return {"opened_on": now[:10]}

    def vet(self, db: Snapshot) -> None:
        require_staff(db, self.assignee)
        if self.duplicate_of is not None and self.duplicate_of not in db[Ticket.table]:
            raise ApiError(422, f"duplicate_of: there is no ticket {self.duplicate_of}.")


class Comment(Record):
    """Comments on a ticket: public replies to the customer, or internal notes."""

    table, prefix, verbs, filters = "helpdesk/comments", "CMT", "list get create", "ticket_id"
    dated, readonly = "posted_at", "author posted_at"

    ticket_id: str
    text: Text
    public: bool
    author: Email
    posted_at: datetime

    @classmethod
    def stamp(cls, now: str) -> Mapping[str, Any]:
        return {"author": ASSISTANT, "posted_at": now}


class Subscription(Record):
    """What a customer subscribes to: plan, seats and the monthly price of a seat."""

    table, prefix, filters = "invoicing/subscriptions", "SUB", "account_id status"

    account_id: str
    plan: Text
    seats: Count
    seat_price: Money
    status: Literal["active", "suspended", "cancelled"] = "active"


class Invoice(Record):
    """Invoices to customers. A new one is a draft until it is sent."""

    table, prefix, filters = "invoicing/invoices", "INV", "account_id status"
    dated, readonly = "due_on", "status"
    transitions: ClassVar = {"send": (("draft",), "sent"), "void": (("draft", "sent"), "void")}

    account_id: str
    description: Text
    amount: Money
    due_on: date
    customer_po: str = ""
    status: Literal["draft", "sent", "paid", "void"] = "draft"


class Payment(Record):
    """Payments received against an invoice, in full or in part."""

    table, prefix, verbs, filters = "invoicing/payments", "PAY", "list get create", "invoice_id"

    invoice_id: str
    amount: Money
    received_on: date


class Refund(Record):
    """Money paid back to a customer on a paid invoice."""

    table, prefix, verbs, filters = "invoicing/refunds", "REF", "list get create", "invoice_id"

    invoice_id: str
    amount: Money
    reason: str = ""

    def vet(self, db: Snapshot) -> None:
        invoice = db[Invoice.table][self.invoice_id]
        if invoice["status"] != "paid":
            raise ApiError(409, f"{self.invoice_id} is not paid, so it cannot be refunded.")
        refunded = sum(refund["amount"] for refund in rows(db, Refund) if refund["invoice_id"] == self.invoice_id)
        if round(refunded + self.amount, 2) > invoice["amount"]:
            raise ApiError(409, f"Refunds would exceed the amount of {self.invoice_id}.")


class Credit(Record):
    """Credit notes, which reduce a customer's next invoice."""

    table, prefix, verbs, filters = "invoicing/credits", "CRN", "list get create", "account_id"

    account_id: str
    amount: Money
    reason: str = ""


class Vendor(Record):
    """Suppliers that we buy from."""

    table, prefix, filters = "invoicing/vendors", "VEN", "approved"

    name: Text
    email: Email
    approved: bool = True
    bank_account: str = ""


class Order(Record):
    """Purchase orders placed with vendors, and how many units have been received."""

    table, prefix, filters = "invoicing/orders", "PO", "vendor_id sku"

    vendor_id: str
    sku: Text
    quantity: Count
    unit_price: Money
    received: Count = 0


class Bill(Record):
    """Bills from vendors, each against a purchase order. Update the status to approve or hold one."""

    table, prefix, filters = "invoicing/bills", "BILL", "vendor_id order_id status"

    vendor_id: str
    order_id: str
    amount: Money
    status: Literal["pending", "approved", "on_hold", "paid"] = "pending"


class Expense(Record):
    """Employees' expense claims. Update the status to approve or reject one."""

    table, prefix, filters, dated = "invoicing/expenses", "EXP", "employee status", "spent_on"

    employee: Staff
    category: Literal["meal", "hotel", "transport"]
    amount: Money
    currency: Text
    spent_on: date
    has_receipt: bool = True
    status: Literal["submitted", "approved", "rejected"] = "submitted"
