"""The simple tier: one or two steps and no policy, one family for each app."""

from datetime import timedelta

from rollmill_tasks.office.apps.business import Account, Contact, Invoice, Payment
from rollmill_tasks.office.apps.workspace import Event, Share, User
from rollmill_tasks.office.story.story import Story


def change_phone(s: Story) -> None:
    account = s.aside(s.account())
    person, phone = s.contact(account), s.phone()
    namesake = s.contact(account, s.person_name(like=person))
    s.request(f"{person.name} at {account.name} has a new phone number, {phone}. Please update the CRM.")

    s.look(Contact, q=person.name)
    s.update(s.rather_than(person, namesake), phone=phone)


def email_invoice_amount(s: Story) -> None:
    account, colleague = s.aside(s.account()), s.colleague("Sales")
    invoice, other = (
        s.add(Invoice(account_id=account.id, description="Seats", amount=cents / 100, due_on=s.day(20), status="sent"))
        for cents in s.rng.sample(range(100_000, 900_000), 2)
    )
    s.aside(other)
    s.request(f"Could you email {colleague.email} the amount of invoice {invoice.id}?")

    s.read(invoice)
    s.mail(
        colleague.email, "Invoice amount", "It is for ${}.", s.rather_than(invoice, other).amount, never=[other.amount]
    )


def cancel_meeting(s: Story) -> None:
    title, day = f"Catch-up with {s.company_name()}", s.monday(1) + timedelta(s.number(0, 4))
    meeting, next_one = (s.event(title, s.at(day + timedelta(weeks=weeks), 14), 1, s.requester) for weeks in (0, 1))
    s.request(f'Please delete my "{title}" on {day} from the calendar. The later one is still on.')

    s.look(Event, q=title)
    s.delete(s.rather_than(meeting, next_one))


def post_door_code(s: Story) -> None:
    doors = s.two_of("workshop", "loading bay", "archive room", "roof terrace")
    code, other_code = s.rng.sample(range(3000, 9999), 2)
    s.document("Door codes", f"The {doors[0]}: {code}\nThe {doors[1]}: {other_code}", s.head, "Facilities")
    s.request(f"Please post the code for the {doors[0]} in #operations. It is in the Door codes document.")

    s.post("operations", "The door code is {}.", s.rather_than(code, other_code), never=[other_code])


def log_mileage(s: Story) -> None:
    example = [(s.day(-30), s.head.email, s.number(10, 300))]
    van, car = (s.sheet(f"Mileage: {vehicle}", "date driver miles", example) for vehicle in s.two_of("van", "pool car"))
    day, miles = s.day(-s.number(1, 6)), s.number(12, 480)
    s.request(
        f'I drove {miles} miles on {day}. Please add that to the "{van.sheet.title}" sheet, under my email address.'
    )

    s.append(s.rather_than(van, car), date=day, driver=s.requester.email, miles=miles)


def assign_ticket(s: Story) -> None:
    customer, engineer = s.aside(s.contact(s.aside(s.account()))), s.employee("Support")
    namesake = s.employee(like=engineer)
    ticket = s.ticket(customer, "Probe reads too high", "It is two degrees out.")
    s.request(f"Please assign ticket {ticket.id} to {engineer.name}.")

    s.look(User, q=engineer.name)
    s.read(ticket)
    s.update(ticket, assignee=s.rather_than(engineer, namesake).email)


def share_document(s: Story) -> None:
    title, colleague = f"Site survey: {s.company_name()}", s.colleague("Support")
    final = s.document(title, "Findings and floor plans.", s.requester, "Projects", 3)
    draft = s.document(f"{title} (old draft)", "Rough notes.", s.requester, "Projects", 30)
    role = s.one_of("viewer", "commenter", "editor")
    s.request(f'Please share "{title}" with {colleague.name}, with the {role} role.')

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
    s.request(f"{account.name} paid ${amount:,} towards its open invoice on {day}. Please record the payment.")

    s.look(Account, q=account.name)
    s.look(Invoice, status="sent")
    s.create(Payment(invoice_id=s.rather_than(invoice, twins_invoice).id, amount=amount, received_on=day))


FAMILIES = (
    *(change_phone, email_invoice_amount, cancel_meeting, post_door_code),
    *(log_mileage, assign_ticket, share_document, record_payment),
)
