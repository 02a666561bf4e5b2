"""The simple tier: a main job of one or two steps that no rule governs, one family for each app."""

from datetime import timedelta

from rollmill_tasks.office.apps.business import Account, Contact, Invoice, Payment
from rollmill_tasks.office.apps.workspace import Event, Share, User
from rollmill_tasks.office.story.story import Story


def change_phone(s: Story) -> None:
    account = s.aside(s.account())
    person, phone = s.contact(account), s.phone()
    namesake = s.contact(account, s.person_name(like=person))
    s.request(
        "[update the CRM|change it in the CRM|put it on their contact record|correct their contact]",
        f"""[{person.name} at {account.name} has a new [phone |]number, {phone}|The [phone |]number for {person.name} of
        {account.name} is now {phone}].""",
    )

    s.look(Contact, q=person.name)
    s.update(s.rather_than(person, namesake), phone=phone)


def email_invoice_amount(s: Story) -> None:
    account, colleague = s.aside(s.account()), s.colleague("Sales")
    invoice, other = (
        s.add(Invoice(account_id=account.id, description="Seats", amount=cents / 100, due_on=s.day(20), status="sent"))
        for cents in s.rng.sample(range(100_000, 900_000), 2)
    )
    s.aside(other)
    s.request(
        f"""[email {colleague.email} the amount of invoice {invoice.id}|tell {colleague.email} by email how much
        {invoice.id} is for|look up the amount of {invoice.id} and mail it to {colleague.email}]""",
    )

    s.read(invoice)
    s.mail(
        colleague.email, "Invoice amount", "It is for ${}.", s.rather_than(invoice, other).amount, never=[other.amount]
    )


def cancel_meeting(s: Story) -> None:
    title, day = f"Catch-up with {s.company_name()}", s.monday(2) + timedelta(s.number(0, 4))
    meeting, other = (
        s.event(title, s.at(day + timedelta(weeks=weeks), 14), 1, s.requester) for weeks in (0, s.one_of(-1, 1))
    )
    s.request(
        f'[[delete|remove] my "{title}" on {day} from|take my "{title}" of {day} off] the calendar',
        "[|Something has come up.|I have a clash.|One of my catch-ups is off.]",
    )

    s.look(Event, q=title)
    s.delete(s.rather_than(meeting, other))


def post_door_code(s: Story) -> None:
    doors = s.two_of("workshop", "loading bay", "archive room", "roof terrace")
    code, other_code = s.rng.sample(range(3000, 9999), 2)
    lines = s.shuffled([f"The {doors[0]}: {code}", f"The {doors[1]}: {other_code}"])
    s.document("Door codes", "\n".join(lines), s.head, "Facilities")
    s.request(
        f"[post|put|share] the [code|door code] for the {doors[0]} in #operations",
        """[The Door codes document has all the codes|Someone is locked out, and the codes are in the Door codes
        document|The team needs a code from the Door codes document].""",
    )

    s.post("operations", "The door code is {}.", s.rather_than(code, other_code), never=[other_code])


def log_mileage(s: Story) -> None:
    example = [(s.day(-30), s.head.email, s.number(10, 300))]
    van, car = (s.sheet(f"Mileage: {vehicle}", "date driver miles", example) for vehicle in s.two_of("van", "pool car"))
    day, miles = s.day(-s.number(1, 6)), s.number(12, 480)
    s.request(
        f"""[add that to|log it in|enter the trip in] the "{van.sheet.title}" sheet[, under my email address|, with my
        email address as the driver]""",
        f"[I [drove|did|covered] {miles} miles on {day}|My trip on {day} came to {miles} miles].",
    )

    s.append(s.rather_than(van, car), date=day, driver=s.requester.email, miles=miles)


def assign_ticket(s: Story) -> None:
    customer, engineer = s.aside(s.contact(s.aside(s.account()))), s.employee("Support")
    namesake = s.employee(like=engineer)
    ticket = s.ticket(customer, "Probe reads too high", "It is two degrees out.")
    s.request(
        f"""[[assign|give|hand] [ticket |]{ticket.id} to {engineer.name}|make {engineer.name} the assignee of
        {ticket.id}]""",
    )

    s.look(User, q=engineer.name)
    s.read(ticket)
    s.update(ticket, assignee=s.rather_than(engineer, namesake).email)


def share_document(s: Story) -> None:
    title, colleague = f"Site survey: {s.company_name()}", s.colleague("Support")
    final = s.document(title, "Findings and floor plans.", s.requester, "Projects", 3)
    draft = s.document(f"{title} (old draft)", "Rough notes.", s.requester, "Projects", 30)
    role = s.one_of("viewer", "commenter", "editor")
    s.request(
        f"""[share "{title}" with {colleague.name}, with the {role} role|give {colleague.name} {role} access to
        "{title}"]""",
    )

    s.look(User, q=colleague.name)
    s.create(
        Share.model_validate({"document_id": s.rather_than(final, draft).id, "email": colleague.email, "role": role})
    )


def record_payment(s: Story) -> None:
    account, twin = s.lookalikes()
    invoice, twins_invoice = (
        s.add(
            Invoice(
                account_id=each.id, description="Seats", amount=s.number(3000, 9000), due_on=s.day(9), status="sent"
            )
        )
        for each in (account, twin)
    )
    amount, day = s.number(500, 2500), s.day(-s.number(1, 4))
    s.request(
        "[record|log|enter|book] the payment",
        f"""[{account.name} [paid|sent] ${amount:,} towards its open invoice on {day}|On {day} we received ${amount:,}
        from {account.name} for its open invoice].""",
    )

    s.look(Account, q=account.name)
    s.look(Invoice, status="sent")
    s.create(Payment(invoice_id=s.rather_than(invoice, twins_invoice).id, amount=amount, received_on=day))


FAMILIES = (
    *(change_phone, email_invoice_amount, cancel_meeting, post_door_code),
    *(log_mileage, assign_ticket, share_document, record_payment),
)
