"""HR: booking leave, onboarding, offboarding and a pay rise."""

from datetime import date, timedelta

from rollmill_tasks.office.apps.business import Account, Todo
from rollmill_tasks.office.apps.workspace import Department, Event, Share, User
from rollmill_tasks.office.story.company import DOMAIN, address_of, company, job_title
from rollmill_tasks.office.story.story import Story


def book_leave(s: Story) -> None:
    """Count working days around a weekend and a holiday, and work out the balance that is left."""
    person = s.employee("Support")
    namesake = s.employee(like=person)
    monday = s.monday(s.number(3, 6))
    start, end = s.number(0, 3), s.number(8, 11)
    first, last = monday + timedelta(start), monday + timedelta(end)
    closed = s.two_of(-3, 4, 7, 15, 16)
    for title, offset in zip(("Founders' Day", "Lantern Day"), closed, strict=True):
        s.event(f"{title} (office closed)", s.at(monday + timedelta(offset), 0), 23.5, calendar="holidays")
    hours = 8 * sum(offset % 7 < 5 and offset not in closed for offset in range(start, end + 1))
    planned = last + timedelta(s.one_of(-2, -1, 3))
    s.inbox(person, "Time off", f"I would like to be away from {first} to {planned}, inclusive.", 4)
    s.inbox(person, "Re: Time off", f"My flight has changed, so my last day away is now {last}. Same first day.", 2)
    earned, booked, gap = s.number(181, 237, 8), s.number(24, 56, 8), s.one_of(-16, 16)
    balances = [(each.email, earned - less, s.number(50, 70), booked) for each, less in ((person, 0), (namesake, gap))]
    rows = s.sheet("Leave balances", "employee earned_hours carried_over_hours booked_hours", balances).rows
    old, new = s.two_of(10, 20, 30)
    carried = s.policy(
        "[Leave|Time off] [policy|rules|procedure]",
        """[Each|Every] weekday away [costs|uses] 8 hours, unless the holidays calendar shows the office closed. Add the
        cost to booked_hours in Leave balances. [Put|Create] one event in the time_off calendar, from 09:00 on the first
        day to 17:00 on the last, with the employee as its only attendee. Email them the hours that they have left:
        earned plus carried over, less booked. {rule} Leave the other columns as they are, since only payroll may change
        them.""",
        "[At most {} carried-over hours count|Carried-over hours count only up to {}].",
        old,
        new,
    )
    s.request(
        "[book it|put it through|record the leave|enter it for them]",
        f"""[{person.name} has [emailed about|asked by email for] time off, and their manager [is happy|agrees]|The time
        off that {person.name} emailed about is approved].""",
    )

    s.look(User, q=person.name)
    s.look(Event, calendar="holidays")
    s.update(s.rather_than(*rows), booked_hours=booked + hours)
    away = Event(
        calendar="time_off", title="Time off", start=s.at(first, 9), end=s.at(last, 17), attendees=[person.email]
    )
    s.create(away, free="title description location")
    left = earned - booked - hours
    s.mail(person.email, "Time off booked", "You have {} hours left.", left + carried, never=[left + old])


def onboard_hire(s: Story) -> None:
    """Set up a new colleague from the signed offer, and find them a buddy."""
    teams: list[Department] = s.two_of("Sales", "Operations", "Support", "Finance")
    department, drafted_department = teams
    name, (start, drafted_start) = s.person_name(), map(s.monday, s.two_of(2, 3, 4, 5, 6))
    for status, team, day, age in (
        ("Draft, not sent", drafted_department, drafted_start, s.number(4, 15)),
        ("Signed", department, start, s.number(4, 15)),
    ):
        boss = company().teams[team][0]
        letter = f"{status}. {name} joins {team} on {day}, reporting to {boss.name}. Title: {job_title(team)}."
        s.document(f"Offer letter: {name}", letter, s.head, "Hiring", age)
    handbooks = {
        team: s.document(f"{team} handbook", "How we work.", company().teams[team][0], "Handbooks", 200)
        for team in teams
    }

    buddies = {
        "longest-serving": s.employee(department, start_date=date(2021, s.number(1, 12), 3)),
        "most recently hired": s.employee(department, start_date=s.day(-s.number(60, 120))),
    }
    absent = ("deactivated", "on_leave")
    for joined in s.rng.sample([date(2019, 5, 6), date(2020, 2, 3), s.day(-20), s.day(-45)], 2):
        s.employee(department, start_date=joined, status=s.one_of(*absent))
    old, new = s.two_of(*buddies)
    rule = s.policy(
        "[Onboarding|New hire] [checklist|procedure|guide]",
        f"""[From|Going by] the signed offer letter, add the hire to the staff directory as first.last@{DOMAIN}, with
        their title, department, manager and start date. [Share their department's handbook with them as a viewer|Give
        them viewer access to their department's handbook]. {{rule}} Email the buddy the hire's full name and start
        date.""",
        "[A hire's buddy is|As the buddy, pick] the {} active colleague already in their department.",
        old,
        new,
    )
    s.request(
        "[get them set up|onboard them|prepare for their first day|do their onboarding]",
        f"[[Good news: |]{name} [has accepted|is joining us|has signed]|We have hired {name}].",
    )
    email = address_of(name)

    s.look(User, department=department)
    day, manager = s.rather_than(start, drafted_start), company().teams[department][0].email
    s.create(
        User(
            name=name, email=email, title=job_title(department), department=department, manager=manager, start_date=day
        )
    )
    s.create(Share(document_id=handbooks[department].id, email=email, role="viewer"))
    s.mail(buddies[rule].email, "You are a buddy", "{} starts on {}.", name, day, never=[drafted_start])


def offboard_leaver(s: Story) -> None:
    """Pass a leaver's work to a successor whom only the requester knows, and list the kit to collect."""
    leaver = s.employee("Sales")
    namesake, successor = s.employee(like=leaver), s.colleague("Sales")
    accounts = [s.account(owner=leaver.email) for _ in s.some(1)]
    not_theirs = s.account(owner=namesake.email)
    unfinished, _ = (
        s.add(Todo(title=title, account_id=accounts[0].id, owner=leaver.email, due_on=s.day(due), done=due < 0))
        for title, due in (("Send the new brochure", 6), ("Book the site visit", -20))
    )
    laptop, phone, returned, other_laptop = (s.code("KIT") for _ in range(4))
    kit = [(laptop, "laptop", leaver.email, ""), (phone, "phone", leaver.email, "")]
    kit += [(returned, "laptop", leaver.email, str(s.day(-200))), (other_laptop, "laptop", namesake.email, "")]
    s.sheet("Equipment", "tag item holder returned_on", kit)
    old, new = s.two_of("the successor", "the leaver's manager")
    heir = s.policy(
        "[Offboarding|Departure] [checklist|procedure|guide]",
        """Set the leaver's status in the directory to deactivated. [Make their successor the owner of their CRM
        accounts|Their successor becomes the owner of their CRM accounts]. {rule} Finished to-dos stay as they are, and
        none is ever deleted or ticked off for them. Email the leaver's manager the tags of the equipment that [has not
        been returned|they still hold].""",
        "[A leaver's unfinished to-dos go|Reassign the leaver's open to-dos] to {}.",
        old,
        new,
    )
    s.request(
        "[offboard them|handle the departure|wrap things up for them|do the offboarding]",
        f"[Today is {leaver.name}'s last day|{leaver.name} [leaves us today|is leaving the company today]].",
    )
    s.withholds(
        "[The successor has not been announced|Only I know the successor], so [ask me who it is|ask me for the name].",
        f"[The successor is {successor.name}|{successor.name} is the successor].",
    )

    s.look(User, department="Sales")
    for owner in (leaver, namesake):
        s.look(Account, owner=owner.email)
    s.look(Todo, owner=leaver.email)
    s.update(leaver, status="deactivated")
    for account in s.rather_than(accounts, [*accounts, not_theirs]):
        s.update(account, owner=successor.email)
    s.update(unfinished, owner=successor.email if heir == "the successor" else leaver.manager)

    s.mail(
        str(leaver.manager), "Equipment to collect", "Please collect {}.", laptop, phone, never=[returned, other_laptop]
    )


def raise_salary(s: Story) -> None:
    """Apply a merit rise from the manager's rating, up to the top of the band."""
    person = s.employee("Operations")
    namesake = s.employee(like=person)
    rating, own_rating = s.two_of("strong", "outstanding")
    manager = company().teams["Operations"][0]
    s.document(f"Review: {person.name}", f"Manager's review, final. Rating: {rating}.", manager, "Reviews", 9)
    s.document(f"Self-review: {person.name}", f"I would rate my year as {own_rating}.", person, "Reviews", 5)
    s.document(f"Review: {namesake.name}", "Manager's review, final. Rating: solid.", manager, "Reviews", 8)
    old, new = s.two_of(4, 5, 6, 7)
    other_percent = 9 if own_rating == "outstanding" else 3
    salary, (band, other_band) = s.number(52_000, 96_000, 100), s.two_of("B2", "B3", "B4")
    top = salary + s.one_of(salary * (old + new) // 20_000 * 100, 15_000)
    pay = [(person.email, band, salary), (namesake.email, other_band, s.number(52_000, 96_000, 100))]
    row, namesakes_row = s.sheet("Salaries", "employee band salary", pay).rows
    s.sheet("Pay bands", "band maximum", [(band, top), (other_band, 118_000)])
    percent = s.policy(
        "[Merit pay|Salary review] [policy|rules]",
        f"""The rise [depends on|follows from] the rating in the manager's final review. Solid earns 2% and {own_rating}
        earns {other_percent}%. {{rule}} No salary may [pass|exceed] the maximum in Pay bands, so stop there. Update
        Salaries, and email payroll@{DOMAIN} the employee's full name and new salary.""",
        f"[A rating of {rating} earns|The rise for a rating of {rating} is] {{}}%.",
        old,
        new,
    )
    s.request(
        "[put the rise through|apply the merit rise|update their pay|process their rise]",
        f"[{person.name}'s review is [signed off|final|complete]|{person.name} is due a merit rise].",
    )

    def raised(percent: int) -> int:
        return min(top, salary * (100 + percent) // 100)

    s.look(User, q=person.name)
    s.update(s.rather_than(row, namesakes_row), salary=raised(percent))
    rivals = [each for each in (raised(old), raised(other_percent)) if each != top]
    s.mail(
        f"payroll@{DOMAIN}", "Salary change", "{} now earns ${}.", person, raised(percent), never=[*rivals, namesake]
    )


FAMILIES = (book_leave, onboard_hire, offboard_leaver, raise_salary)
