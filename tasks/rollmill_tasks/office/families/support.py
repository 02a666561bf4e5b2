"""Support: a refund, duplicate tickets, an escalation and a service credit."""

from datetime import date, timedelta
from math import ceil

from rollmill_tasks.office.apps.business import (
    Account,
    Comment,
    Contact,
    Credit,
    Invoice,
    Priority,
    Refund,
    Subscription,
    Ticket,
)
from rollmill_tasks.office.apps.workspace import Event, User
from rollmill_tasks.office.story.company import REGIONS
from rollmill_tasks.office.story.story import Story


def refund_return(s: Story) -> None:
    """Refund the units that the warehouse counted, at the price that was paid, less a fee."""
    account, _ = s.lookalikes()
    customer = s.contact(account)
    model, other_model = s.two_of("TX4", "TX4 Pro", "TX5")
    bought, claimed = s.number(15, 40), s.number(7, 12)
    arrived, prices = claimed - s.number(1, 3), s.rng.sample(range(85, 260), 2)
    invoice, other_invoice = (
        s.add(
            Invoice(
                account_id=account.id,
                description=f"{bought} data loggers, model {each}",
                amount=bought * price,
                due_on=s.day(-s.number(10, 50)),
                status="paid",
            )
        )
        for each, price in zip((model, other_model), prices, strict=True)
    )
    story = f"We ordered too many of model {model} and are sending {claimed} back. When will we get our money?"
    ticket = s.ticket(customer, "Returning data loggers", story, 8)
    count, packer = f"Warehouse: the parcel is here, with {arrived} units in it.", s.colleague("Operations")
    s.add(Comment(ticket_id=ticket.id, text=count, public=False, author=packer.email, posted_at=s.at(-1, 11)))
    old, new = s.two_of(5, 10, 15, 20)
    fee = s.policy(
        "[Returns|Refunds] [policy|procedure|guide]",
        """[Refund|Pay back] only the units that the warehouse has received, at the unit price on the invoice that they
        were bought on, and against that invoice. {rule} [Tell the customer|State] the amount in a public reply on the
        ticket, and [mark the ticket|set its status to] solved.""",
        "[Keep back a restocking fee of {}%|A restocking fee of {}% comes off the refund].",
        old,
        new,
    )
    s.request(
        "[settle the ticket|sort out the refund|process the return|pay back what is due]",
        f"""[{customer.name} at {account.name} [is chasing a refund|has sent some units back]|{account.name} [wants its
        money for a return|has a return waiting]].""",
    )

    def refund(units: int, percent: int) -> float:
        return units * prices[0] * (100 - percent) / 100

    s.look(Account, q=account.name)
    s.look(Contact, account_id=account.id)
    s.look(Ticket, account_id=account.id)
    s.look(Comment, ticket_id=ticket.id)
    s.look(Invoice, account_id=account.id)
    amount = refund(arrived, fee)
    s.create(Refund(invoice_id=s.rather_than(invoice, other_invoice).id, amount=amount), free="reason")
    s.comment(ticket, "We have refunded ${}.", amount, public=True, never=[refund(arrived, old)])
    s.update(ticket, status="solved")


def merge_duplicates(s: Story) -> None:
    """Fold one customer's tickets about one error into a single ticket."""
    account, twin = s.lookalikes()
    people = [s.contact(account) for _ in range(2)]
    number = s.number(410, 880)
    error, similar_error = f"E{number}", f"E{number + 1}"
    subjects = s.shuffled(["Export fails", "Cannot download report", "Still broken", "CSV problem", "Any news?"])
    ages = sorted(s.rng.sample(range(1, 20), len(s.some(3))), reverse=True)
    highest: Priority = s.one_of("high", "urgent")
    duplicates = [
        s.ticket(
            s.one_of(*people),
            subject,
            f"The screen shows error {error}.",
            age,
            priority=highest if index == 1 else "low",
        )
        for index, (subject, age) in enumerate(zip(subjects, ages, strict=False))
    ]
    unrelated = s.ticket(people[0], subjects[0], f"The screen shows error {similar_error}.", s.number(1, 20))
    not_theirs = s.aside(s.ticket(s.aside(s.contact(twin)), subjects[1], f"We get error {error}.", s.number(1, 20)))
    engineer = s.colleague()
    diagnosis = f"{account.name}: all their {error} reports are one bug. {similar_error} has a different cause."
    s.chat("support", engineer, diagnosis)
    old, new = s.two_of("oldest", "newest")
    keep = s.policy(
        "Duplicate ticket [procedure|rules|guide]",
        """[Only tickets from the same account can be merged|Never merge tickets from different accounts]. {rule} Give
        it the highest priority of the group. Set each of the others to closed, with duplicate_of naming the ticket that
        stays. [Leave|Add|Write] one internal note on that ticket, listing the ids of the closed ones.""",
        "[The {} ticket of the group stays open|Of the duplicates, keep the {} open].",
        old,
        new,
    )
    s.request(
        "[tidy up their tickets|merge the duplicates|fold those tickets into one|deal with the duplicates]",
        f"""[{account.name} [keeps reporting|has several tickets about] the bug that {engineer.name} diagnosed in
        #support|{engineer.name} says in #support that {account.name} has reported one bug several times].""",
    )

    s.look(Account, q=account.name)
    s.look(Contact, account_id=account.id)
    s.look(Ticket, account_id=account.id)
    survivor = duplicates[0 if keep == "oldest" else -1]
    closed = [ticket for ticket in s.rather_than(duplicates, [*duplicates, unrelated]) if ticket is not survivor]
    s.update(survivor, priority=highest)
    for ticket in closed:
        s.update(ticket, status="closed", duplicate_of=survivor.id)
    s.comment(survivor, "Merged into this ticket: {}.", *closed, public=False, never=[unrelated, not_theirs])


def escalate_ticket(s: Story) -> None:
    """Hand a ticket to whoever is really on call this week."""
    tier, other_tier = s.two_of("premium", "enterprise")
    account, twin = s.lookalikes(tier=tier)
    problem = s.one_of("Alarms are not firing", "Dashboard is blank", "Gateway keeps rebooting")
    ticket, twins_ticket = (
        s.ticket(s.aside(s.contact(each)), problem, "Since last night.", 1) for each in (account, twin)
    )
    before, listed, after, stand_in = (s.colleague() for _ in range(4))
    rota = [(s.monday(week), person.email) for week, person in enumerate((before, listed, after), -1)]
    s.sheet("On-call rota", "week_starting engineer", rota)
    swapped = s.one_of(True, False)
    swaps = [(listed, stand_in, 0) if swapped else (before, stand_in, -1), (after, before, 1)]
    for (giver, taker, week), age in zip(swaps, s.two_of(*range(12, 20)), strict=True):
        swap = f"[Swap: |]{taker.name} [takes|is covering] my on-call for the week [starting|of] {s.monday(week)}."
        s.chat("support", giver, s.vary(swap), age)
    old, new = s.two_of("high", "urgent")
    priority = s.policy(
        "Escalation [runbook|procedure|policy]",
        f"""[Assign|Give] an escalated ticket to the engineer on call today. That is the one in the On-call rota, unless
        they have announced a swap in #support. {{rule}} For {other_tier} accounts it is {s.one_of(old, new)}, and for
        standard accounts it stays as it is. [Post|Announce] the ticket's id and the engineer's full name in
        #incidents.""",
        f"For {tier} accounts the priority [becomes|is set to|goes up to] {{}}.",
        old,
        new,
    )
    s.request(
        "[escalate it|get it escalated|pass it to whoever is on call|hand it to on-call]",
        f"""[{account.name} [just rang|is upset|has complained] about their open ticket|The open ticket from
        {account.name} [cannot wait|is getting serious]].""",
    )

    s.look(Account, q=account.name)
    s.look(Ticket, status="open")
    s.look(User, department="Support")
    engineer = s.rather_than(stand_in, listed) if swapped else s.rather_than(listed, stand_in)
    s.update(ticket, assignee=engineer.email, priority=priority)
    s.post("incidents", "{} is escalated to {}.", ticket, engineer, never=[before, after, twins_ticket])


def credit_outage(s: Story) -> None:
    """Add up a month's unplanned downtime in one region, and turn it into a credit note."""
    region, other_region = s.two_of(*REGIONS)
    account, _ = s.lookalikes(region=region)
    payer = s.contact(account, role="billing")
    s.contact(account, role="technical")
    subscription = s.subscription(account)
    (first, month), (first_before, _) = s.month(-1), s.month(-2)
    days = iter(s.shuffled(range(27)))

    def downtime(title: str, minutes: int, where: str = region, month: date = first) -> int:
        day = month + timedelta(next(days))
        s.event(title, s.at(day, s.number(1, 18)), minutes / 60, calendar="service", location=where)
        return minutes

    unplanned = sum(downtime("Outage", s.number(30, 150, 15)) for _ in s.some(2))
    planned = downtime("Planned maintenance", s.number(120, 240, 30))
    downtime("Outage", s.number(60, 150, 15), where=other_region)
    downtime("Outage", s.number(60, 150, 15), month=first_before)
    old, new = s.two_of(3, 4, 5, 7)
    rate = s.policy(
        "Service credit [terms|policy|rules]",
        """[Add up|Sum] the month's outages in the customer's region, from the service calendar, and round the total up
        to whole hours. [Planned maintenance does not count|Leave out planned maintenance]. {rule} The monthly fee is
        seats times seat price. Issue a credit note, and email its amount to the billing contact.""",
        "[Each hour earns|For every hour of outage, credit] {}% of the monthly fee.",
        old,
        new,
    )
    s.request(
        "[issue what they are owed|work out and issue their credit|settle the claim|credit them]",
        f"""[{account.name} [has claimed|wants compensation] for the downtime in {month}|We have a claim from
        {account.name} for the outages of {month}].""",
    )

    def credit(minutes: int, percent: int) -> float:
        return ceil(minutes / 60) * percent * subscription.seats * subscription.seat_price / 100

    s.look(Account, q=account.name)
    s.look(Event, calendar="service")
    s.look(Subscription, account_id=account.id)
    s.look(Contact, account_id=account.id)
    amount = credit(s.rather_than(unplanned, unplanned + planned), rate)
    s.create(Credit(account_id=account.id, amount=amount), free="reason")
    rivals = [credit(unplanned, old), credit(unplanned + planned, new)]
    s.mail(payer.email, "Your service credit", "We have credited you ${}.", amount, never=rivals)


FAMILIES = (refund_return, merge_duplicates, escalate_ticket, credit_outage)
