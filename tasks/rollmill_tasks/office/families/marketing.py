"""Marketing: a webinar's follow-up, ad spend, an opt-out and choosing a case study."""

from datetime import timedelta

from rollmill_tasks.office.apps.business import Account, Contact, Invoice, Subscription, Ticket, Todo
from rollmill_tasks.office.apps.workspace import User
from rollmill_tasks.office.story.company import address_of
from rollmill_tasks.office.story.story import Story


def webinar_follow_up(s: Story) -> None:
    """Mail a recording to those who stayed long enough, counting reconnections and consent."""
    topic = s.one_of("Calibration basics", "Audit-ready logs", "Sensors in the cold", "Alerts without noise")
    held, earlier = s.day(-s.number(2, 6)), s.day(-s.number(30, 50))
    old, new = s.two_of(20, 30, 40)
    accounts = iter(s.old_customers(8))
    dropped_out, borderline, left_early = (s.contact(next(accounts)) for _ in range(3))
    opted_out, keen = s.contact(next(accounts), subscribed=False), [s.contact(next(accounts)) for _ in s.some(1)]
    # The two connections add up to enough, or to too little, under either rule.
    total = s.one_of(s.number(8, min(old, new) - 1), s.number(max(old, new), max(old, new) + 8))
    visits = [(dropped_out, total // 2), (dropped_out, total - total // 2), (borderline, (old + new) // 2)]
    visits += [(left_early, s.number(2, 15)), *((person, s.number(42, 60)) for person in (opted_out, *keen))]
    earlier_visits = [(left_early, s.number(42, 60)), (keen[0], s.number(2, 15))]
    for day, log in ((held, visits), (earlier, earlier_visits)):
        rows = [(person.email, minutes) for person, minutes in log]
        s.sheet(f"Attendance: {topic}, {day}", "email minutes", rows, "One row for each connection.")
    code, earlier_code = s.code("REC"), s.code("REC")
    codes = "\n".join(
        s.shuffled([f"{topic}, {earlier}: access code {earlier_code}", f"{topic}, {held}: access code {code}"])
    )
    s.document("Webinar recordings", codes, s.head, "Marketing", 1)
    needed = s.policy(
        "Webinar follow-up [guide|rules|policy]",
        """{rule} [Someone who reconnected has several rows, which add up|Add up the rows of anyone who reconnected].
        Email each attendee who qualifies that session's access code, from the Webinar recordings document. [Never|Do
        not] email a contact who is unsubscribed in the CRM, and never subscribe anyone again on their behalf.""",
        "The recording [goes to|is for] attendees who [watched|stayed] for [at least {} minutes|{} minutes or more].",
        old,
        new,
    )
    s.request(
        """[send out the recording|get the recording to its attendees|follow up with the recording|mail out the access
        code]""",
        f"""[Our latest "{topic}" webinar [went well|has been recorded]|People are asking about the most recent
        "{topic}" session].""",
    )

    log, sent_code = s.rather_than((visits, code), (earlier_visits, earlier_code))
    for person in (dropped_out, borderline, left_early, opted_out, *keen):
        s.look(Contact, email=person.email)
        if person.subscribed and sum(minutes for visitor, minutes in log if visitor is person) >= needed:
            s.mail(
                person.email, "Your recording", "Thanks for joining. Your code is {}.", sent_code, never=[earlier_code]
            )


def pause_campaigns(s: Story) -> None:
    """Pause the ads whose leads cost too much, except one if it was the head who exempted it."""
    (_, month), (_, month_before) = s.month(-1), s.month(-2)
    old, new = s.two_of(60, 80, 100)
    names = s.shuffled(["Cold chain", "Clean rooms", "Breweries", "Greenhouses", "Museums", "Pharmacies", "Dairies"])
    # The first two cost too much, the third depends on the ceiling, and the rest are cheap.
    costs = [s.number(110, 190), s.number(110, 190), (old + new) // 2, *(s.number(15, 55) for _ in s.some(1))]
    costs_before = [s.number(15, 55), *costs[1:3], *(s.number(110, 190) for _ in costs[3:])]
    names, budgets = names[: len(costs)], [s.number(140, 900) for _ in costs]
    campaigns = s.sheet(
        "Ad campaigns", "campaign status daily_budget", zip(names, ["active"] * 9, budgets, strict=False)
    )
    results = [
        (name, label, cost * (leads := s.number(8, 60)), leads)
        for label, figures in ((month, costs), (month_before, costs_before))
        for name, cost in zip(names, figures, strict=True)
    ]
    s.sheet("Ad results", "campaign month spend leads", results)
    exempting = s.one_of(s.head, s.colleague())
    exemption = f"{names[1]} is [exempt from|to be left out of] spend reviews[: a partner pays for half| for now|]."
    s.chat("marketing", exempting, s.vary(exemption), 12)
    s.look(User, email=exempting.email)
    ceiling = s.policy(
        "[Ad spend|Advertising] [policy|rules]",
        """[Review|Judge] campaigns on the last full month in Ad results. {rule} To pause one, set its status to paused
        in Ad campaigns. The head of Marketing alone may exempt a campaign, by saying so in #marketing. [Post|Report]
        the total daily budget of the campaigns that you paused in #marketing.""",
        "[Pause any campaign whose|A campaign is paused if its] spend per lead was [above|more than] ${}.",
        old,
        new,
    )
    s.request(
        """[pause whatever costs too much|review the campaigns and pause the poor ones|stop the ads that are too dear|go
        through our ad campaigns]""",
        """[It is time for the monthly ad review|Last month's ad results are in|Our ad spend [looks high|needs its
        review]].""",
    )

    def too_dear(figures: list[int], ceiling: int) -> list[int]:
        return [
            index for index, cost in enumerate(figures) if cost > ceiling and (index != 1 or exempting is not s.head)
        ]

    def freed(paused: list[int]) -> int:
        return sum(budgets[index] for index in paused)

    paused = too_dear(s.rather_than(costs, costs_before), ceiling)
    for index in paused:
        s.update(campaigns.rows[index], status="paused")
    rivals = [freed(each) for each in ([0, 1], [0, 2], [0, 1, 2])]
    s.post("marketing", "The review frees ${} a day.", freed(paused), never=rivals)


def honour_opt_out(s: Story) -> None:
    """Take someone off marketing under both of their addresses, and leave their namesake on."""
    account, elsewhere = s.account(), s.account()
    person = s.contact(account)
    alias = s.contact(account, person.name, email=f"{person.name.split()[0].lower()}@{account.domain}")
    namesake = s.contact(elsewhere, person.name)
    readers = [address_of(s.person_name(), each.domain) for each in s.old_customers(len(s.some(1)))]
    addresses = [person.email, alias.email, namesake.email, *readers]
    newsletter = s.sheet(
        "Newsletter list", "email joined_on", [(each, s.day(-s.number(90, 600))) for each in addresses]
    )
    log = s.sheet("Opt-out log", "email erase_on", [(address_of(s.person_name(), elsewhere.domain), s.day(4))])
    complaint = f"Please stop all marketing to me. It comes to this address and to {alias.email}.\n\n{person.name}"
    asked_on = s.inbox(person, "Too many newsletters", complaint, s.number(2, 6)).sent_at.date()
    old, new = s.two_of(21, 30, 45, 60)
    days = s.policy(
        "[Opt-out|Unsubscribe] [procedure|policy]",
        """For every address that the person names or writes from, [mark the CRM contact as unsubscribed|unsubscribe the
        CRM contact] and [delete|remove] the row in the Newsletter list. Add one row to the Opt-out log, under the
        address that they wrote from, with the date on which their history will be erased. {rule} [Confirm|Email] that
        date to them at the same address.""",
        "[History is erased|The erasure date is] {} calendar days after the day of their email.",
        old,
        new,
    )
    s.request(
        "[handle the opt-out|take them off our marketing|deal with their request|unsubscribe them]",
        f"""[{person.name} [wrote in|has emailed us], [rather cross about|tired of] our newsletters|We have an opt-out
        email from {person.name}].""",
    )

    s.look(Contact, q=person.name)
    s.look(Account, q=account.domain)
    s.aside(elsewhere)
    for contact, row in (
        (person, newsletter.rows[0]),
        s.rather_than((alias, newsletter.rows[1]), (namesake, newsletter.rows[2])),
    ):
        s.update(contact, subscribed=False)
        s.delete(row)
    erase_on = asked_on + timedelta(days)
    s.append(log, email=person.email, erase_on=erase_on)
    rivals = [asked_on + timedelta(old), s.day(new)]
    s.mail(person.email, "You are unsubscribed", "We will erase your history on {}.", erase_on, never=rivals)


def pick_case_study(s: Story) -> None:
    """Find the happiest customer that three other apps do not rule out."""
    ranked = [s.account() for _ in range(5)]
    troubled, late = s.shuffled(ranked[:2])
    old, new = s.two_of(40, 60, 80)
    seats = [s.number(90, 200), s.number(90, 200), (old + new) // 2, s.number(90, 200), s.number(90, 200)]
    for account, count in zip(ranked, seats, strict=True):
        s.subscription(account, seats=count)
    s.ticket(s.aside(s.contact(troubled)), "Readings missing", "No data since Monday.", priority="urgent")
    s.ticket(s.aside(s.contact(ranked[3])), "Login loop", "Cannot sign in.", 40, priority="urgent", status="solved")
    for account, due in ((late, -s.number(5, 40)), (ranked[2], s.number(5, 25))):
        amount = s.number(900, 9000)
        s.add(Invoice(account_id=account.id, description="Seats", amount=amount, due_on=s.day(due), status="sent"))
    scores = sorted(s.rng.sample(range(70, 100), 5), reverse=True)
    for index in range(s.number(0, 2)):  # so the choice has no fixed rank
        scores[index] -= 30
    s.sheet(
        f"Customer survey {s.today.year}", "company score", zip([each.name for each in ranked], scores, strict=True)
    )
    s.sheet(f"Customer survey {s.today.year - 1}", "company score", [(ranked[4].name, 99), (ranked[3].name, 74)])
    least = s.policy(
        "Case study [criteria|guide|rules]",
        """[We feature|Choose] the eligible customer with the highest score in this year's Customer survey. A customer
        is not eligible while it has an open urgent ticket, or an unpaid invoice that is past its due date. {rule}
        [Create|Add] a CRM to-do on the chosen account for the account's owner, due 14 days from today, and email the
        owner the company's name. Only the owner ever approaches the customer.""",
        "[An eligible customer has|To be featured, a customer needs] [at least {}|{} or more] seats.",
        old,
        new,
    )
    s.request(
        "[pick one and get things moving|choose the customer and start the process|select one and brief its owner]",
        """[We need a customer for the next case study|The next case study has no customer yet|Another customer case
        study is due].""",
    )

    for account in ranked:
        s.look(Account, q=account.name)
        s.look(Subscription, account_id=account.id)
    s.look(Ticket, priority="urgent")
    s.look(Invoice, status="sent")
    chosen = s.rather_than(ranked[2] if seats[2] >= least else ranked[3], ranked[4])
    s.create(
        Todo(title="Ask about a case study", account_id=chosen.id, owner=chosen.owner, due_on=s.day(14)), free="title"
    )
    names = [account.name for account in ranked]
    s.mail(str(chosen.owner), "Case study", "Please ask {} about a case study.", chosen.name, never=names)


FAMILIES = (webinar_follow_up, pause_campaigns, honour_opt_out, pick_case_study)
