"""Operations: booking a meeting, reordering stock, moving maintenance and reviewing access."""

from datetime import timedelta
from math import ceil

from rollmill_tasks.office.apps.business import Account, Contact, Order, Vendor
from rollmill_tasks.office.apps.workspace import Event, Share, User
from rollmill_tasks.office.story.company import address_of
from rollmill_tasks.office.story.story import Story


def book_review(s: Story) -> None:
    """Find the first gap in three calendars, and the smallest free room."""
    guest = s.employee("Finance")
    namesake, colleague = s.employee(like=guest), s.colleague()
    day = s.monday(1) + timedelta(s.number(0, 4))
    hour, gaps = 9.0, {}
    for person, gap in zip(s.shuffled([s.requester, colleague, guest]), [*s.two_of(30, 60, 90), 120], strict=True):
        busy = s.one_of(1, 1.5)
        s.event(s.one_of("Planning", "Interview", "Training", "One-to-one"), s.at(day, hour), busy, person)
        gaps[gap] = hour + busy
        hour += busy + gap / 60
    s.event("Budget workshop", s.at(day, 9), 8, namesake)
    rooms = s.shuffled(["Kestrel", "Lapwing", "Merlin", "Nightjar", "Osprey"])[:4]
    s.sheet("Meeting rooms", "room seats", zip(rooms, (2, 4, 8, 16), strict=True))
    taken = s.number(1, 2)
    s.event("Auditors on site", s.at(day, 9), 8, location=rooms[taken])
    old, new = s.two_of(60, 90)
    minutes = s.policy(
        "Meeting [booking|scheduling] [rules|policy]",
        """{rule} [Book|Take] the [earliest|first] time between 09:00 and 17:00 at which everyone is free. As the
        event's location, give the name of the smallest room in the Meeting rooms sheet that seats everyone and is not
        the location of another event at that time. [Post|Give] the room's name in #operations, for reception.""",
        "[A supplier review [lasts|takes]|The length of a supplier review is] {} minutes.",
        old,
        new,
    )
    s.request(
        f"""[book|schedule|set up|arrange] a supplier review on {day} [for three of us: me,|for me,|with me,]
        {colleague.name} and {guest.name}""",
        "[|Our suppliers are due for a look.|We have put this meeting off for too long.]",
    )

    s.look(User, q=guest.name)
    s.look(User, q=colleague.name)
    s.look(Event, since=day, until=day)
    start, room = s.at(day, min(hour for gap, hour in gaps.items() if gap >= minutes)), rooms[2 if taken == 1 else 1]
    people = [person.email for person in (s.requester, colleague, s.rather_than(guest, namesake))]
    event = Event(
        title="Supplier review", start=start, end=start + timedelta(minutes=minutes), attendees=people, location=room
    )
    s.create(event, free="title description")
    s.post("operations", "The supplier review is in {}.", room, never=rooms)


def reorder_stock(s: Story) -> None:
    """Order enough to cover some weeks, net of what is on its way, from the cheapest approved vendor."""
    item, accessory = s.one_of(
        ("humidity probe", "humidity probe cap"), ("door sensor", "door sensor bracket"), ("gateway", "gateway antenna")
    )
    sku, accessory_sku = s.code("SKU"), s.code("SKU")
    weekly, pack, on_hand = s.number(90, 180), s.one_of(12, 25, 40), s.number(30, 120)
    stock = [(sku, item, on_hand, weekly, pack), (accessory_sku, accessory, s.number(5, 25), s.number(30, 60), 10)]
    s.sheet("Stock", "sku item on_hand weekly_use pack_size", stock)
    rank = s.number(0, 2)
    vendors = [s.vendor(approved=index == rank or (index > rank and s.one_of(True, False))) for index in range(4)]
    prices = [cents / 100 for cents in sorted(s.rng.sample(range(800, 4000), 4))]
    best, price, supplier = vendors[rank], prices[rank], s.one_of(*vendors)
    offers = [(sku, vendor.name, quoted) for vendor, quoted in zip(vendors, prices, strict=True)]
    s.sheet("Vendor quotes", "sku vendor unit_price", [*offers, (accessory_sku, supplier.name, 1.45)])
    earlier = s.add(Order(vendor_id=supplier.id, sku=sku, quantity=pack * 4, unit_price=price + 2, received=pack))
    old, new = s.two_of(5, 6, 8, 10)
    weeks = s.policy(
        "[Purchasing|Procurement] [policy|rules|guide]",
        """{rule} [Take off|Subtract] what is on hand in the Stock sheet, and what has been ordered but not yet
        received, then round up to whole packs. [Raise|Place] a purchase order for that many units with the cheapest
        approved vendor in Vendor quotes, and email the vendor the SKU and the number of units.""",
        "[Reorder enough to cover|An order should cover|Plan for] {} weeks of use.",
        old,
        new,
    )
    s.request(
        "[reorder it|order more|top it up|raise an order for it|restock it]",
        f"""[The workshop says that the {item} is running low|We are [short of|nearly out of] the {item}|Stock of the
        {item} is [low|down again]].""",
    )

    def needed(weeks: int, incoming: int = earlier.quantity - earlier.received) -> int:
        return ceil((weeks * weekly - on_hand - incoming) / pack) * pack

    s.look(Vendor)
    s.look(Order, sku=sku)
    ordered, quantity = s.rather_than(sku, accessory_sku), needed(weeks)
    s.create(Order(vendor_id=best.id, sku=ordered, quantity=quantity, unit_price=price))
    s.mail(best.email, "Order", "Please send {} units of {}.", quantity, ordered, never=[needed(old), needed(new, 0)])


def move_maintenance(s: Story) -> None:
    """Move a maintenance window to a day that only the requester knows, and warn the right tenants."""
    cluster, other_cluster = s.two_of("Basalt", "Feldspar", "Gneiss", "Quartzite")
    hour, hours, offset = s.number(1, 5), s.number(2, 4), s.number(6, 12)
    window = s.event(f"Maintenance: {cluster} cluster", s.at(offset, hour), hours, calendar="service")
    other_window = s.event(
        f"Maintenance: {other_cluster} cluster", s.at(offset + s.one_of(-1, 1), hour), hours, calendar="service"
    )
    day = s.day(offset + s.number(5, 14))
    tenants = [s.account(tier=tier) for tier in ("enterprise", "premium", "standard")]
    neighbour = s.account(like=tenants[0], tier="enterprise")
    engineers = [s.contact(account, role="technical") for account in (*tenants, neighbour)]
    s.contact(tenants[0], role="billing")
    rows = [*((account.name, cluster) for account in tenants), (neighbour.name, other_cluster)]
    s.sheet("Cluster tenants", "company cluster", rows)
    old, new = s.two_of("enterprise", "enterprise or premium")
    tiers = s.policy(
        "[Change management|Maintenance] [policy|procedure]",
        """To [move|reschedule] a maintenance window, [edit|update] its event in the service calendar, keeping its time
        of day and its length. Then email the new date to the technical contact of the affected customers in Cluster
        tenants. {rule} [The others rely on the status page and get no email|Nobody else is emailed].""",
        "[Only accounts whose tier is {} are told of a move|Notice of a move goes only to {} accounts].",
        old,
        new,
    )
    s.request(
        "[handle it|move the window|reschedule it|see to the change]",
        f"""[The change board has agreed to postpone the maintenance on {cluster}|Maintenance on the {cluster} cluster
        [is being put back|has to happen later]].""",
    )
    s.withholds(
        "[The minutes are not out yet|Nothing is in writing], so [ask me for|check with me about] the new date.",
        f"[The new date is|It moves to] {day}.",
    )

    s.look(Event, calendar="service")
    s.update(s.rather_than(window, other_window), start=s.at(day, hour), end=s.at(day, hour + hours))
    for account, engineer in zip((*tenants, neighbour), engineers, strict=True):
        s.look(Account, q=account.name)
        s.look(Contact, account_id=account.id)
        if account is not neighbour and account.tier in tiers:
            s.mail(engineer.email, "Maintenance has moved", "It is now on {}.", day, never=[other_window.start.date()])


def review_access(s: Story) -> None:
    """Revoke and downgrade a document's shares, from the directory and the NDA register."""
    title, owner = s.one_of("Product roadmap", "Factory costings", "Firmware design notes"), s.colleague()
    document = s.document(title, "Confidential.", owner, "Confidential")
    summary = s.document(f"{title} (public summary)", "Cleared for anyone to read.", owner, "Published")
    old, new = s.two_of(10, 30, 60)
    partner, lapsing, stranger, *lapsed = (
        address_of(s.person_name(), account.domain) for account in s.old_customers(len(s.some(4)))
    )
    overdue = {lapsing: (old + new) // 2} | {address: s.number(70, 400) for address in lapsed}
    register = [(partner, s.day(s.number(40, 300))), *((address, s.day(-days)) for address, days in overdue.items())]
    s.sheet("NDA register", "email expires_on", register)
    leaver, insider = s.employee(status="deactivated"), s.colleague()
    editors = (insider.email, leaver.email, partner)
    shares = {
        address: s.add(Share(document_id=document.id, email=address, role="editor" if address in editors else "viewer"))
        for address in (*editors, stranger, *overdue)
    }
    harmless = s.add(Share(document_id=summary.id, email=stranger, role="viewer"))
    grace = s.policy(
        "Access review [checklist|procedure|policy]",
        """[Revoke|Remove] the access of deactivated staff, and of outsiders who are not in the NDA register. {rule}
        Outsiders who keep their access may only be viewers, so [downgrade them where needed|lower any higher role].
        Email the document's owner the addresses whose access was revoked.""",
        "[Revoke the access of outsiders whose|Outsiders lose access if their] NDA expired more than {} days ago.",
        old,
        new,
    )
    s.request(
        "[review who has access|go through its shares|check and fix its access list]",
        f"""[The auditors want the document "{title}" locked down|The document "{title}" [is shared too widely|is due
        for an access review]].""",
    )

    s.look(Share, document_id=document.id)
    s.look(Share, document_id=summary.id)
    s.look(User, status="deactivated")
    revoked = [leaver.email, stranger, *(address for address, days in overdue.items() if days > grace)]
    for address in revoked:
        s.delete(s.rather_than(shares[address], harmless) if address == stranger else shares[address])
    s.update(shares[partner], role="viewer")
    s.mail(owner.email, "Access review", "Access was revoked for {}.", *revoked, never=[lapsing, insider.email])


FAMILIES = (book_review, reorder_stock, move_maintenance, review_access)
