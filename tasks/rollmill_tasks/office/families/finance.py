"""Finance: chasing debts, matching bills, reviewing expenses and billing hours."""

from datetime import timedelta
from typing import Any

from rollmill_tasks.office.apps.business import (
    Account,
    Bill,
    Contact,
    Expense,
    Invoice,
    Order,
    Payment,
    Ticket,
    Vendor,
)
from rollmill_tasks.office.apps.workspace import User
from rollmill_tasks.office.story.story import Story


def chase_overdue(s: Story) -> None:
    """Total what a customer owes, net of part payments and of an invoice that is still disputed."""
    account, twin = s.lookalikes()
    payer, twins_payer = s.contact(account, role="billing"), s.contact(twin, role="billing")

    old, new = s.two_of(10, 20, 30)

    def invoice(days_late: int, status: Any = "sent") -> Invoice:
        what, amount = s.one_of("Seats", "Calibration", "Spare probes", "Training"), s.number(900, 9000)
        return s.add(
            Invoice(account_id=account.id, description=what, amount=amount, due_on=s.day(-days_late), status=status)
        )

    unpaid = [invoice(s.number(35, 90)) for _ in s.some(2)] + [invoice((old + new) // 2)]
    disputed, not_due, settled = invoice(s.number(35, 90)), invoice(-s.number(3, 20)), invoice(100, "paid")
    part = s.add(Payment(invoice_id=unpaid[0].id, amount=s.number(150, 800), received_on=s.day(-4)))
    dispute = s.vary(f"We [dispute|object to|contest] {disputed.id}: [we never ordered this|the amount is wrong].")
    if s.ticket(payer, "Wrong charge", dispute, 6, status=s.one_of("open", "closed")).status == "closed":
        unpaid.append(disputed)
    grace = s.policy(
        "[Collections|Credit control] [policy|procedure]",
        """{rule} [Leave out|Skip] any invoice that the customer disputes in an open help desk ticket. Send the billing
        contact one email with the ids of the invoices being chased and the [total|sum] still [owed|due] on them, after
        any part payments.""",
        "[Chase|A reminder covers] sent invoices that are [more than|over] {} days past their due date.",
        old,
        new,
    )
    s.request(
        "[send them a reminder|chase what is overdue|remind them of what they owe|get a reminder out]",
        f"""[{account.name} [is behind with its payments|has not been paying on time|owes us money]|We have overdue
        invoices with {account.name}].""",
    )

    def chased(grace: int) -> list[Invoice]:
        return [each for each in unpaid if (s.today - each.due_on).days > grace]

    def owed(grace: int) -> float:
        return sum(each.amount for each in chased(grace)) - part.amount

    s.look(Account, q=account.name)
    s.look(Contact, role="billing")
    for kind in (Invoice, Ticket):
        s.look(kind, account_id=account.id)
    for each in unpaid:
        s.look(Payment, invoice_id=each.id)
    to, rivals = s.rather_than(payer, twins_payer).email, [not_due, settled, *unpaid]
    s.mail(to, "Overdue invoices", "You still owe ${} on {}.", owed(grace), *chased(grace), never=[owed(old), *rivals])


def match_bills(s: Story) -> None:
    """Approve or hold a vendor's bills by matching them with orders and deliveries."""
    vendor = s.vendor()
    twin = s.vendor(like=vendor)
    old, new = s.two_of(1, 3, 5)

    def bill(over_percent: float = 0, missing: int = 0, vendor: Vendor = vendor) -> Bill:
        units, price = s.number(40, 100, 10), s.number(12, 90)
        order = s.add(
            Order(vendor_id=vendor.id, sku=s.code("SKU"), quantity=units, unit_price=price, received=units - missing)
        )
        return s.add(Bill(vendor_id=vendor.id, order_id=order.id, amount=units * price * (100 + over_percent) / 100))

    exact = [bill() for _ in s.some(1)]
    excess = (old + new) / 2
    padded, short, repeated, twins_bill = bill(excess), bill(missing=s.number(10, 20)), bill(), bill(vendor=twin)
    s.add(Bill(vendor_id=vendor.id, order_id=repeated.order_id, amount=repeated.amount, status="paid"))
    tolerance = s.policy(
        "[Payables|Bill approval] [policy|rules]",
        """[Compare|Match] each pending bill with its purchase order, valued at the units received times the unit price.
        {rule} [Put it on hold|Hold it] if it is higher than that, or if a bill for the same order has already been
        paid. Post the ids of the bills put on hold, and no others, in #finance.""",
        "[Approve a bill that|A bill is approved if it] is [no more than|at most] {}% above the order's value.",
        old,
        new,
    )
    s.request(
        f"[clear|review|go through|decide on] the pending bills from {vendor.name}",
        "[|The payment run is tomorrow.|We are closing the books.|A supplier is asking for its money.]",
    )

    s.look(Vendor, q=vendor.name)
    for each in (vendor, twin):
        s.look(Bill, vendor_id=each.id)
        s.look(Order, vendor_id=each.id)
    pending = [*exact, padded, short, repeated]
    held = [short, repeated] + [padded] * (excess > tolerance)
    for one in s.rather_than(pending, [*pending, twins_bill]):
        s.update(one, status="on_hold" if one in held else "approved")
    s.post("finance", "On hold: {}.", *held, never=pending)


def review_expenses(s: Story) -> None:
    """Judge a trip's claims after converting them at the right month's rate."""
    traveller = s.employee("Sales")
    namesake = s.employee(like=traveller)
    (first, month), (_, this_month) = s.month(-1), s.month(0)
    currency, other_currency = s.two_of("EUR", "GBP", "CHF")
    rate, later_rate = (cents / 100 for cents in s.rng.sample(range(108, 140), 2))
    rates = [(currency, month, rate), (currency, this_month, later_rate), (other_currency, month, 1.45)]
    s.sheet("Exchange rates", "currency month usd_per_unit", rates)
    old, new = s.two_of(50, 70, 90)

    def claim(category: Any, amount: int, who: User = traveller, has_receipt: bool = True) -> Expense:
        day = first + timedelta(s.number(9, 13))
        return s.add(
            Expense(
                employee=who.email,
                category=category,
                amount=amount,
                currency=currency,
                spent_on=day,
                has_receipt=has_receipt,
            )
        )

    claims = [claim("meal", round((old + new) / 2 / rate))]
    amounts = {"hotel": (240, 700), "transport": (30, 120), "meal": (12, 34)}
    categories = s.shuffled([*amounts, *(s.one_of(*amounts) for _ in s.some(0))])
    claims += [claim(each, s.number(*amounts[each]), has_receipt=index > 0) for index, each in enumerate(categories)]
    not_theirs = claim("hotel", s.number(240, 700), namesake)
    cap = s.policy(
        "[Travel expenses|Expense claims] [policy|rules]",
        """[Convert each submitted claim to|Value each submitted claim in] US dollars at the rate in Exchange rates for
        the month of the spending. [Reject any claim without a receipt: there are no exceptions|A claim with no receipt
        is always rejected]. {rule} [Approve the rest|All others are approved]. Email the employee the total approved,
        in US dollars.""",
        "[Reject, in full, any meal that cost more than ${}|A meal above ${} is rejected in full].",
        old,
        new,
    )
    s.request(
        "[review the claims|go through the expense claims|decide on each claim|process those expenses]",
        f"""[{traveller.name} [is waiting to be paid for a trip|has submitted travel expenses]|Travel claims have come
        in from {traveller.name}].""",
    )

    def allowed(cap: int) -> list[Expense]:
        receipted = [each for each in claims if each.has_receipt]
        return [each for each in receipted if each.category != "meal" or each.amount * rate <= cap]

    def total(cap: int, rate: float = rate) -> float:
        return round(sum(each.amount for each in allowed(cap)) * rate, 2)

    s.look(User, q=traveller.name)
    s.look(Expense, status="submitted")
    for each in claims:
        s.update(each, status="approved" if each in allowed(cap) else "rejected")
    if s.rather_than(None, not_theirs):
        s.update(not_theirs, status="approved")
    s.mail(traveller.email, "Your expenses", "We approved ${}.", total(cap), never=[total(old), total(new, later_rate)])


def bill_hours(s: Story) -> None:
    """Invoice a month's consulting from timesheets and a contract, under a PO number that the requester has."""
    account, twin = s.lookalikes()
    (first, month), (first_before, _) = s.month(-1), s.month(-2)
    rate, twins_rate = s.rng.sample(range(120, 260, 5), 2)
    terms = s.one_of(14, 30, 45)
    for client, price, days in ((account, rate, terms), (twin, twins_rate, 60)):
        contract = (
            f"{client.name} pays ${price} an hour for consulting. Invoices are due {days} days after they are raised."
        )
        s.document(f"Consulting agreement: {client.name}", contract, s.head, "Contracts", 150)
    worked, travelled = [s.number(3, 9) for _ in s.some(2)], s.number(2, 7)
    entries = [(first, account, "consulting", hours) for hours in worked] + [(first, account, "travel", travelled)]
    entries += [
        (first, account, "internal", 3),
        (first, twin, "consulting", 6),
        (first_before, account, "consulting", 5),
    ]
    rows = [(start + timedelta(s.number(0, 27)), client.name, kind, hours) for start, client, kind, hours in entries]
    s.sheet("Timesheets", "date client kind hours", rows)
    purchase_order, (old, new) = s.code("CPO"), s.two_of(25, 50, 75)
    share = s.policy(
        "[Services|Consulting] billing [guide|policy]",
        """Bill a month's consulting hours in Timesheets at the rate in the client's agreement. {rule} [Internal hours
        are never billed|Leave out internal hours]. [Raise|Create] one invoice today, with the customer's PO number and
        the due date that the agreement sets, and send it from the invoicing app, which emails the client by itself.
        Post the amount in #finance.""",
        "[Travel hours are billed|Charge for travel time] at {}% of the consulting rate.",
        old,
        new,
    )
    s.request(
        f"[invoice|bill|send an invoice to] {account.name} for [our consulting|the consulting work] in {month}",
        "[|The timesheets are complete.|We are late with this one.]",
    )
    s.withholds(
        "[Their PO number is on a note on my desk|Only I have their PO number]: [ask when you need it|ask me for it].",
        f"Their PO number is {purchase_order}.",
    )

    def fee(rate: int, percent: int) -> float:
        return rate * (sum(worked) * 100 + travelled * percent) / 100

    s.look(Account, q=account.name)
    amount = fee(s.rather_than(rate, twins_rate), share)
    invoice = Invoice(
        account_id=account.id, description="Consulting", amount=amount, due_on=s.day(terms), customer_po=purchase_order
    )
    s.create(invoice, free="description", then="send")
    s.post("finance", "Consulting invoiced: ${}.", amount, never=[fee(rate, old), fee(twins_rate, new)])


FAMILIES = (chase_overdue, match_bills, review_expenses, bill_hours)
