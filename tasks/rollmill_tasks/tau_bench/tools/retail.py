"""The retail domain's tools. `products` is shared between trials, so nothing here writes to it."""

from rollmill_tasks.tau_bench.tools import common
from rollmill_tasks.tau_bench.tools.toolbox import Reply, Row, Tables, Toolbox, find

tools = Toolbox(common.tools)

_ORDER_CHECKS = ("no_order", "wrong_status")
_SWAP_CHECKS = (*_ORDER_CHECKS, "no_item", "unequal_counts", "no_variant", "no_method", "low_balance")


@tools.add("no_user")
def find_user_id_by_email(data: Tables, email: str) -> str:
    wanted = email.lower()
    for user_id, user in data["users"].shared_items():
        if user["email"].lower() == wanted:
            return str(user_id)
    raise Reply("no_user")


@tools.add("no_user")
def find_user_id_by_name_zip(data: Tables, first_name: str, last_name: str, zip: str) -> str:
    wanted = first_name.lower()
    for user_id, user in data["users"].shared_items():
        name = user["name"]
        if name["first_name"].lower() != wanted:
            continue
        if name["last_name"].lower() == last_name.lower() and user["address"]["zip"] == zip:
            return str(user_id)
    raise Reply("no_user")


@tools.add("no_order")
def get_order_details(data: Tables, order_id: str) -> Row:
    return find(data["orders"], order_id, "no_order")


@tools.add("no_product")
def get_product_details(data: Tables, product_id: str) -> Row:
    return find(data["products"], product_id, "no_product")


@tools.add()
def list_all_product_types(data: Tables) -> Row:
    ids = {product["name"]: product["product_id"] for product in data["products"].values()}
    return {name: ids[name] for name in sorted(ids)}


@tools.add(*_ORDER_CHECKS, "bad_reason")
def cancel_pending_order(data: Tables, order_id: str, reason: str) -> Row:
    order = _order(data, order_id, "pending")
    if reason not in ("no longer needed", "ordered by mistake"):
        raise Reply("bad_reason")
    # Earlier refunds are refunded too.
    refunds = [_refund(data, order, entry) for entry in order["payment_history"]]
    order["payment_history"] += refunds
    order.update(status="cancelled", cancel_reason=reason)
    return order


@tools.add(*_ORDER_CHECKS, "no_method", "other_method", "no_item")
def return_delivered_order_items(data: Tables, order_id: str, item_ids: list[str], payment_method_id: str) -> Row:
    order = _order(data, order_id, "delivered")
    _method(data, order, payment_method_id)
    if payment_method_id != order["payment_history"][0]["payment_method_id"] and "gift_card" not in payment_method_id:
        raise Reply("other_method")
    _require_items(order, item_ids)
    order.update(status="return requested", return_items=sorted(item_ids), return_payment_method_id=payment_method_id)
    return order


@tools.add(*_SWAP_CHECKS)
def exchange_delivered_order_items(
    data: Tables, order_id: str, item_ids: list[str], new_item_ids: list[str], payment_method_id: str
) -> Row:
    order = _order(data, order_id, "delivered")
    difference = round(_price_difference(data, order, item_ids, new_item_ids), 2)
    _require_funds(_method(data, order, payment_method_id), difference)
    order.update(
        status="exchange requested",
        exchange_items=sorted(item_ids),
        exchange_new_items=sorted(new_item_ids),
        exchange_payment_method_id=payment_method_id,
        exchange_price_difference=difference,
    )
    return order


@tools.add(*_SWAP_CHECKS)
def modify_pending_order_items(
    data: Tables, order_id: str, item_ids: list[str], new_item_ids: list[str], payment_method_id: str
) -> Row:
    order = _order(data, order_id, "pending")
    difference = _price_difference(data, order, item_ids, new_item_ids)  # Unrounded: its float noise is graded.
    _charge(_method(data, order, payment_method_id), difference)
    kind = "payment" if difference > 0 else "refund"
    order["payment_history"].append(_entry(kind, abs(difference), payment_method_id))
    for old_id, new_id in zip(item_ids, new_item_ids, strict=True):
        item = _first_item(order, old_id)  # It may be one that an earlier pair has just swapped.
        variant = _variants(data, item)[new_id]
        item.update(item_id=new_id, price=variant["price"], options=dict(variant["options"]))
    order["status"] = "pending (item modified)"
    return order


@tools.add(*_ORDER_CHECKS, "no_method", "not_one_payment", "same_method", "low_balance")
def modify_pending_order_payment(data: Tables, order_id: str, payment_method_id: str) -> Row:
    order = _order(data, order_id, "pending")
    method = _method(data, order, payment_method_id)
    paid, *later = order["payment_history"]
    if later or paid["transaction_type"] != "payment":
        raise Reply("not_one_payment")
    if paid["payment_method_id"] == payment_method_id:
        raise Reply("same_method")
    _charge(method, paid["amount"])
    order["payment_history"] += [_entry("payment", paid["amount"], payment_method_id), _refund(data, order, paid)]
    return order


@tools.add(*_ORDER_CHECKS)
def modify_pending_order_address(
    data: Tables, order_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: str
) -> Row:
    return _move(_order(data, order_id, "pending"), address1, address2, city, state, country, zip)


@tools.add("no_user")
def modify_user_address(
    data: Tables, user_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: str
) -> Row:
    return _move(find(data["users"], user_id, "no_user"), address1, address2, city, state, country, zip)


def _move(row: Row, *address: str) -> Row:
    row["address"] = dict(zip(("address1", "address2", "city", "state", "country", "zip"), address, strict=True))
    return row


def _order(data: Tables, order_id: str, status: str) -> Row:
    order = find(data["orders"], order_id, "no_order")
    if order["status"] != status:
        raise Reply("wrong_status")
    return order


def _first_item(order: Row, item_id: str) -> Row:
    items: list[Row] = order["items"]
    return next(item for item in items if item["item_id"] == item_id)


def _variants(data: Tables, item: Row) -> dict[str, Row]:
    variants: dict[str, Row] = data["products"][item["product_id"]]["variants"]
    return variants


def _require_items(order: Row, item_ids: list[str]) -> None:
    held = [item["item_id"] for item in order["items"]]
    for item_id in item_ids:
        if item_ids.count(item_id) > held.count(item_id):
            raise Reply("no_item", item_id=item_id)


def _price_difference(data: Tables, order: Row, item_ids: list[str], new_item_ids: list[str]) -> float:
    _require_items(order, item_ids)
    if len(item_ids) != len(new_item_ids):
        raise Reply("unequal_counts")
    difference: float = 0
    for old_id, new_id in zip(item_ids, new_item_ids, strict=True):
        item = _first_item(order, old_id)
        variant = _variants(data, item).get(new_id)
        if variant is None or not variant["available"]:
            raise Reply("no_variant", new_item_id=new_id)
        difference += variant["price"] - item["price"]
    return difference


def _method(data: Tables, order: Row, method_id: str) -> Row:
    return find(data["users"][order["user_id"]]["payment_methods"], method_id, "no_method")


def _entry(kind: str, amount: float, method_id: str) -> Row:
    return {"transaction_type": kind, "amount": amount, "payment_method_id": method_id}


def _require_funds(method: Row, amount: float) -> None:
    if method["source"] == "gift_card" and method["balance"] < amount:
        raise Reply("low_balance")


def _charge(method: Row, amount: float) -> None:
    _require_funds(method, amount)
    if method["source"] == "gift_card":
        method["balance"] = round(method["balance"] - amount, 2)


def _refund(data: Tables, order: Row, entry: Row) -> Row:
    """Credit the entry's gift card, if it has one, and return the entry that records the refund."""
    method_id = entry["payment_method_id"]
    if "gift_card" in method_id:
        card = data["users"][order["user_id"]]["payment_methods"][method_id]
        card["balance"] = round(card["balance"] + entry["amount"], 2)
    return _entry("refund", entry["amount"], method_id)
