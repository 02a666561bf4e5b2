"""Sales: pricing a signed order, routing leads, quoting a renewal and pruning a pipeline."""

from rollmill_tasks.office.apps.business import Account, Activity, Contact, Deal, Lead, Subscription
from rollmill_tasks.office.apps.workspace import Event, User
from rollmill_tasks.office.story.story import Story


def close_deal(s: Story) -> None:
    """Price an order from the signed form, the price list and the volume discount."""
    account, twin = s.lookalikes()
    buyer = s.contact(account, role="executive")
    prices = {"Monitor": s.number(210, 290), "Analyse": s.number(330, 480), "Predict": s.number(520, 700)}
    plan, (drafted, seats) = s.one_of(*prices), s.rng.sample(range(60, 240), 2)
    estimate = drafted * prices[plan]
    deal, twins_deal = (
        s.add(Deal(name=f"{each.name}: new sites", account_id=each.id, amount=estimate, stage="negotiation"))
        for each in (account, twin)
    )
    s.sheet("Price list", "plan yearly_price_per_seat", prices.items())
    unsigned = f"[A draft for our lawyers|Only an idea, and not signed|Not agreed]: {drafted} seats of {plan}."
    signed = f"[Signed today|We have signed|Here is the signed order]: {seats} seats of {plan}, for one year."
    for subject, text, age in zip(
        ("Order form", "Re: Order form"), s.shuffled([unsigned, signed]), (9, 1), strict=True
    ):
        s.inbox(buyer, subject, s.vary(text), age)
    old, new = s.two_of(5, 8, 12, 15)
    discount = s.policy(
        "[Deal desk|Order pricing] [rules|policy|guide]",
        """[A won deal's amount is|Value a won deal at] the seats on the signed order times the yearly price in the
        Price list, [less|minus] any discount. {rule} [Announce|Post|Report] each win in #sales with the deal's id and
        its final amount.""",
        "[Orders of 50 seats or more get a volume discount of {}%|From 50 seats up, take {}% off].",
        old,
        new,
    )
    s.request(
        """[mark their deal as won at the right amount|record the win and what it is worth|close their deal as won|price
        the order and book the win]""",
        f"""[{account.name} [has signed|is on board|has said yes in writing]|We have [a signed order from|won]
        {account.name}][.|!]""",
    )

    def price(count: int, percent: int) -> float:
        return count * prices[plan] * (100 - percent) / 100

    s.look(Account, q=account.name)
    s.look(Contact, account_id=account.id)
    s.look(Deal, q=account.name)
    deal, amount = s.rather_than(deal, twins_deal), price(seats, discount)
    s.update(deal, stage="won", amount=amount)
    s.post("sales", "{} is won at ${}.", deal, amount, never=[price(seats, old), price(drafted, new)])


def route_leads(s: Story) -> None:
    """Assign new leads by territory, size and who is away."""
    countries = s.shuffled(["Canada", "Brazil", "Germany", "Kenya", "Japan", "India", "Spain"])[:3]
    *reps, backup = (s.colleague() for _ in range(4))
    current, former = dict(zip(countries, reps, strict=True)), dict(zip(countries, reps[1:] + reps[:1], strict=True))
    for year, owners in ((s.today.year, current), (s.today.year - 1, former)):
        rows = [(country, rep.email, backup.email) for country, rep in owners.items()]
        s.sheet(f"Territories {year}", "country rep backup", rows)
    away, back = reps[:2]
    s.event(f"{away.name}: time off", s.at(-s.number(1, 3), 9), 24 * s.number(4, 9), away, calendar="time_off")
    s.event(f"{back.name}: time off", s.at(s.one_of(-14, 3), 9), 24 * s.number(4, 9), back, calendar="time_off")
    old, new = s.two_of(500, 1000, 2000)
    source, other_source = s.two_of("Sensor Expo", "Cold Chain Forum", "Lab Week", "Factory Futures")

    def lead(country: str, employees: int, source: str = source) -> Lead:
        return s.add(Lead(company=s.company_name(), country=country, employees=employees, source=source))

    leads = [lead(countries[index % 3], s.number(20, 450)) for index in s.some(2)]
    leads += [lead(s.one_of(*countries), size) for size in ((old + new) // 2 + s.number(1, 90), s.number(2500, 9000))]
    s.aside(lead(countries[0], s.number(20, 450), other_source))
    threshold = s.policy(
        "Lead [routing|assignment] [guide|rules|policy]",
        """[Set each new lead's owner and change its status to assigned|Every new lead gets an owner and the status
        assigned]. A lead [goes|belongs] to the rep for its country in this year's Territories sheet, or to the backup
        if the calendar shows that the rep has time off today. {rule} [Then post|Finally, list] the ids of those large
        leads, and no others, in #sales.""",
        f"In any country, a lead with [at least {{}}|{{}} or more] employees [goes|is assigned] to {s.head.email}.",
        old,
        new,
    )
    s.request(
        "[route them|find each an owner|hand them out|get them assigned|share them out among the reps]",
        f"""[The leads from {source} are [in the CRM|imported|still unowned]|Nobody has picked up the {source}
        leads|{source} brought us some new leads].""",
    )

    s.look(Lead, source=source)
    s.look(Event, calendar="time_off")
    territories = s.rather_than(current, former)
    large = [lead for lead in leads if lead.employees >= threshold]
    for each in leads:
        rep = s.head if each in large else backup if territories[each.country] is away else territories[each.country]
        s.update(each, owner=rep.email, status="assigned")
    s.post("sales", "Large new leads: {}.", *large, never=leads)


def quote_renewal(s: Story) -> None:
    """Quote a renewal whose term only the requester knows."""
    account, _ = s.lookalikes()
    payer, former_payer = s.contact(account, role="billing"), s.contact(account, role="billing", active=False)
    s.contact(account, role="technical")
    plans, seats = s.two_of("Monitor", "Analyse", "Predict"), s.rng.sample(range(20, 160), 2)
    live = s.subscription(account, plan=plans[0], seats=seats[0])
    ended = s.subscription(account, plan=plans[1], seats=seats[1], status="cancelled")
    years, (old, new) = s.number(2, 5), s.two_of(3, 4, 6, 7, 9)
    uplift = s.policy(
        "Renewals [playbook|policy|guide]",
        """[A renewal is worth|Price a renewal at] the active subscription's seats times the monthly seat price, over
        the whole term, plus the uplift. {rule} [Open|Create] a deal for that amount on the account, at the proposal
        stage and owned by the account's owner. [Email the total to|The total goes by email to] the customer's current
        billing contact.""",
        "[The uplift is {}%, applied once to the total|Add {}% to the total, once, as the uplift].",
        old,
        new,
    )
    s.request(
        """[prepare and send the quote|work out their quote and send it|get a renewal quote out to them|quote them for
        it]""",
        f"""[{account.name} [is up for renewal|wants to renew|has asked about renewing]|It is renewal time for
        {account.name}].""",
    )
    s.withholds(
        "[We agreed the term by phone|The term is not written down], so [check that with me|ask me for it].",
        f"[The term is|We agreed on a term of|They are renewing for] {years} years.",
    )

    def total(subscription: Subscription, percent: int) -> float:
        return subscription.seats * subscription.seat_price * 12 * years * (100 + percent) / 100

    s.look(Account, q=account.name)
    s.look(Subscription, account_id=account.id)
    s.look(Contact, account_id=account.id)
    amount = total(live, uplift)
    deal = Deal(name="Renewal", account_id=account.id, amount=amount, stage="proposal", owner=account.owner)
    s.create(deal, free="name")
    to = s.rather_than(payer, former_payer).email
    s.mail(to, "Your renewal", "Your renewal comes to ${}.", amount, never=[total(live, old), total(ended, new)])


def prune_pipeline(s: Story) -> None:
    """Close a rep's deals that have gone quiet, but not one with a meeting ahead."""
    rep = s.employee()
    namesake = s.employee(like=rep)
    old, new = s.two_of(30, 45, 60)
    customers = iter(s.old_customers(8))

    def deal(owner: User, *quiet_days: int) -> Deal:
        account = next(customers)
        name, amount = f"{account.name}: expansion", s.number(4_000, 60_000, 10)
        deal = s.add(Deal(name=name, account_id=account.id, amount=amount, stage="proposal", owner=owner.email))
        for days in quiet_days:
            s.add(Activity(deal_id=deal.id, date=s.day(-days), summary=s.one_of("Call", "Site visit", "Demo")))
        return deal

    quiet = [s.number(70, 140) for _ in s.some(2)] + [(old + new) // 2]
    dormant = [(deal(rep, days), days) for days in quiet]
    revived, booked, not_theirs = deal(rep, 120, s.number(2, 20)), deal(rep, s.number(70, 140)), deal(namesake, 95)
    s.event(f"Pricing call on {booked.id}", s.at(s.monday(1), 14), 1, rep, description=booked.name)
    limit = s.policy(
        "Pipeline [hygiene|review] [policy|rules]",
        """{rule} [Mark stale deals as|A stale deal's stage becomes] lost, unless the owner's calendar has a meeting
        about the deal still to come. Email the owner the ids of the deals that were closed and their [combined|total]
        amount. Deals are never deleted, because the forecast's history depends on them.""",
        "An open deal [is|counts as] stale once its latest logged activity is [more than|over] {} days old.",
        old,
        new,
    )
    s.request(
        "[clear out the stale deals|prune it|close whatever has gone stale|tidy it up]",
        f"""[The forecast is due and |I think that |]{rep.name}'s pipeline [looks padded|is out of date|has deals that
        went quiet].""",
    )

    def stale(limit: int) -> list[Deal]:
        return [deal for deal, days in dormant if days > limit]

    s.look(User, q=rep.name)
    for owner in (rep, namesake):
        s.look(Deal, owner=owner.email)
    for each in (*stale(0), revived, booked, not_theirs):
        s.look(Activity, deal_id=each.id)
    s.look(Event, attendees=rep.email)
    closed = s.rather_than(stale(limit), [*stale(limit), not_theirs])
    for each in closed:
        s.update(each, stage="lost")
    total, rival = sum(deal.amount for deal in closed), sum(deal.amount for deal in stale(old))
    s.mail(
        rep.email, "Stale deals", "Closed as lost, worth ${}: {}.", total, *closed, never=[rival, revived, not_theirs]
    )


FAMILIES = (close_deal, route_leads, quote_renewal, prune_pipeline)
