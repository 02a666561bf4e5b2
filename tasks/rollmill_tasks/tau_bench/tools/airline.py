"""The airline domain's tools. `flights` is shared between trials, and seats are never taken from it."""

from copy import deepcopy

from rollmill_tasks.tau_bench.tools import common
from rollmill_tasks.tau_bench.tools.toolbox import Reply, Row, Tables, Toolbox, find

tools = Toolbox(common.tools)

_LEG_CHECKS = ("no_flight", "no_date", "unavailable", "no_seats")
_CHARGE_CHECKS = ("no_method", "is_certificate", "low_balance")
_BOOKING_IDS = ("HATHAT", "HATHAU", "HATHAV")
_CERTIFICATE_IDS = ("certificate_3221322", "certificate_3221323", "certificate_3221324")
_BOOKED_AT = "2024-05-15T15:00:00"
_INSURANCE_PRICE = 30
_BAG_PRICE = 50


@tools.add("no_reservation")
def get_reservation_details(data: Tables, reservation_id: str) -> Row:
    return _reservation(data, reservation_id)


@tools.add()
def list_all_airports(data: Tables) -> Row:
    return dict(data["airports"])


@tools.add()
def search_direct_flight(data: Tables, origin: str, destination: str, date: str) -> list[Row]:
    return [
        _on_day(flight, date)
        for flight in data["flights"].values()
        if flight["origin"] == origin and flight["destination"] == destination and _is_available(flight, date)
    ]


@tools.add()
def search_onestop_flight(data: Tables, origin: str, destination: str, date: str) -> list[list[Row]]:
    flights = data["flights"].values()
    arriving = [flight for flight in flights if flight["destination"] == destination]
    connections = (
        (first, second)
        for first in flights
        if first["origin"] == origin
        for second in arriving
        if second["origin"] == first["destination"]
    )
    pairs = []
    for first, second in connections:
        lands = first["scheduled_arrival_time_est"]
        onward_date = f"2024-05-{int(date[-2:]) + 1}" if "+1" in lands else date
        in_time = lands <= second["scheduled_departure_time_est"]  # As strings, whatever the day.
        if in_time and _is_available(first, date) and _is_available(second, onward_date):
            # The second leg shows the seats and fares of `date`, even when it leaves a day later.
            pairs.append([_on_day(first, date) | {"date": date}, _on_day(second, date) | {"date": onward_date}])
    return pairs


@tools.add("no_user", *_LEG_CHECKS, "no_method", "low_balance", "wrong_total")
def book_reservation(
    data: Tables,
    user_id: str,
    origin: str,
    destination: str,
    flight_type: str,
    cabin: str,
    flights: list[Row],
    passengers: list[Row],
    payment_methods: list[Row],
    total_baggages: int,
    nonfree_baggages: int,
    insurance: str,
) -> Row:
    user = find(data["users"], user_id, "no_user")
    # Both are altered later, and may belong to a task's solution.
    legs, payments = deepcopy(flights), deepcopy(payment_methods)
    total: float = sum(_price_leg(data, leg, cabin, passengers) * len(passengers) for leg in legs)
    if insurance == "yes":
        total += _INSURANCE_PRICE * len(passengers)
    total += _BAG_PRICE * nonfree_baggages
    _pay_for_booking(user["payment_methods"], payments, total)

    reservations = data["reservations"]
    reservation_id = next((free for free in _BOOKING_IDS if free not in reservations), _BOOKING_IDS[-1])
    reservation = reservations[reservation_id] = {
        "reservation_id": reservation_id,
        "user_id": user_id,
        "origin": origin,
        "destination": destination,
        "flight_type": flight_type,
        "cabin": cabin,
        "flights": legs,
        "passengers": passengers,
        "payment_history": payments,
        "created_at": _BOOKED_AT,
        "total_baggages": total_baggages,
        "nonfree_baggages": nonfree_baggages,
        "insurance": insurance,
    }
    user["reservations"].append(reservation_id)
    return reservation


@tools.add("no_reservation", *_LEG_CHECKS, *_CHARGE_CHECKS)
def update_reservation_flights(
    data: Tables, reservation_id: str, cabin: str, flights: list[Row], payment_id: str
) -> Row:
    reservation = _reservation(data, reservation_id)
    passengers = reservation["passengers"]
    legs = deepcopy(flights)
    new_fares = 0
    for leg in legs:
        booked = [old for old in reservation["flights"] if all(old[k] == leg[k] for k in ("flight_number", "date"))]
        if booked and cabin == reservation["cabin"]:
            leg.update({field: booked[0][field] for field in ("price", "origin", "destination")})
        else:
            _price_leg(data, leg, cabin, passengers)
        new_fares += leg["price"] * len(passengers)
    charge = new_fares - sum(leg["price"] for leg in reservation["flights"]) * len(passengers)
    method = _method_for_change(data, reservation, payment_id, charge)
    reservation["flights"] = legs  # `cabin` stays as it was.
    return _record_charge(reservation, method, payment_id, charge)


@tools.add("no_reservation", *_CHARGE_CHECKS)
def update_reservation_baggages(
    data: Tables, reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str
) -> Row:
    reservation = _reservation(data, reservation_id)
    charge = _BAG_PRICE * max(0, nonfree_baggages - reservation["nonfree_baggages"])
    method = _method_for_change(data, reservation, payment_id, charge)
    reservation.update(total_baggages=total_baggages, nonfree_baggages=nonfree_baggages)
    return _record_charge(reservation, method, payment_id, charge)


@tools.add("no_reservation", "unequal_counts")
def update_reservation_passengers(data: Tables, reservation_id: str, passengers: list[Row]) -> Row:
    reservation = _reservation(data, reservation_id)
    if len(passengers) != len(reservation["passengers"]):
        raise Reply("unequal_counts")
    reservation["passengers"] = passengers
    return reservation


@tools.add("no_reservation")
def cancel_reservation(data: Tables, reservation_id: str) -> Row:
    reservation = _reservation(data, reservation_id)
    history = reservation["payment_history"]
    history.extend([{"payment_id": entry["payment_id"], "amount": -entry["amount"]} for entry in history])
    reservation["status"] = "cancelled"
    return reservation


@tools.add("no_user", "sent")
def send_certificate(data: Tables, user_id: str, amount: int) -> None:
    """A user's fourth certificate gives no result, which ends the trial."""
    methods = find(data["users"], user_id, "no_user")["payment_methods"]
    if free := next((free for free in _CERTIFICATE_IDS if free not in methods), None):
        methods[free] = {"source": "certificate", "amount": amount, "id": free}
        raise Reply("sent", payment_id=free, user_id=user_id, amount=amount)


def _reservation(data: Tables, reservation_id: str) -> Row:
    return find(data["reservations"], reservation_id, "no_reservation")


def _is_available(flight: Row, date: str) -> bool:
    day = flight["dates"].get(date)
    return day is not None and day["status"] == "available"


def _on_day(flight: Row, date: str) -> Row:
    offer = dict(flight)
    offer.update(offer.pop("dates")[date])
    return offer


def _price_leg(data: Tables, leg: Row, cabin: str, passengers: list[Row]) -> int:
    """Check that the leg can be flown, add its fare and airports to it, and return the fare."""
    number = leg["flight_number"]
    flight = find(data["flights"], number, "no_flight", flight_number=number)
    day = find(flight["dates"], leg["date"], "no_date", flight_number=number, date=leg["date"])
    if day["status"] != "available":
        raise Reply("unavailable", flight_number=number, date=leg["date"])
    if day["available_seats"][cabin] < len(passengers):
        raise Reply("no_seats", flight_number=number)
    fare: int = day["prices"][cabin]
    leg.update(price=fare, origin=flight["origin"], destination=flight["destination"])
    return fare


def _pay_for_booking(methods: dict[str, Row], payments: list[Row], total: float) -> None:
    for payment in payments:
        payment_id, amount = payment["payment_id"], payment["amount"]
        method = find(methods, payment_id, "no_method", payment_id=payment_id)
        if method["source"] in ("gift_card", "certificate") and method["amount"] < amount:
            raise Reply("low_balance", payment_id=payment_id)
    paid = sum(payment["amount"] for payment in payments)
    if paid != total:
        raise Reply("wrong_total", total_price=total, paid=paid)
    for payment in payments:
        method = methods[payment["payment_id"]]  # A certificate listed twice fails here, and earlier debits stay.
        if method["source"] == "certificate":
            del methods[payment["payment_id"]]
        elif method["source"] == "gift_card":
            method["amount"] -= payment["amount"]


def _method_for_change(data: Tables, reservation: Row, payment_id: str, charge: float) -> Row:
    method = find(data["users"][reservation["user_id"]]["payment_methods"], payment_id, "no_method")
    if method["source"] == "certificate":
        raise Reply("is_certificate")
    if method["source"] == "gift_card" and method["amount"] < charge:
        raise Reply("low_balance")
    return method


def _record_charge(reservation: Row, method: Row, payment_id: str, charge: float) -> Row:
    if method["source"] == "gift_card":
        method["amount"] -= charge
    if charge != 0:
        reservation["payment_history"].append({"payment_id": payment_id, "amount": charge})
    return reservation
