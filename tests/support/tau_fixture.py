"""A tiny made-up checkout in tau-bench's file formats, for tests that run without the real data."""

import json
from hashlib import sha256

from rollmill_tasks.tau_bench.data.layout import pin
from rollmill_tasks.tau_bench.tools import airline, retail
from rollmill_tasks.upstream.pinned import Pin, PinnedFile

HOME = {"address1": "1 Mill Rd", "address2": "", "city": "Leeds", "country": "UK", "state": "WY", "zip": "100"}
DAY = {"status": "available", "available_seats": {"economy": 2}, "prices": {"economy": 100}}


def _order(status):
    return {
        "user_id": "u1",
        "items": [{"product_id": "lamp", "item_id": "red", "price": 10.1, "options": {"colour": "red"}}],
        "status": status,
        "payment_history": [{"transaction_type": "payment", "amount": 10.1, "payment_method_id": "gift_card_1"}],
    }


def _flight(origin, destination, departs, lands):
    times = {"scheduled_departure_time_est": departs, "scheduled_arrival_time_est": lands}
    return {"origin": origin, "destination": destination, **times, "dates": {"2024-05-20": DAY, "2024-05-21": DAY}}


TABLES = {
    "retail/data/users": {
        "u1": {
            "name": {"first_name": "Test", "last_name": "Shopper"},
            "address": HOME,
            "email": "shopper@example.com",
            "payment_methods": {"gift_card_1": {"source": "gift_card", "balance": 5}, "card": {"source": "credit"}},
        }
    },
    "retail/data/orders": {"open": _order("pending"), "sent": _order("delivered")},
    "retail/data/products": {
        "lamp": {
            "name": "Lamp",
            "product_id": "lamp",
            "variants": {"blue": {"available": True, "price": 10.3, "options": {"colour": "blue"}}},
        }
    },
    "airline/data/users": {
        "u1": {"payment_methods": {"voucher": {"source": "certificate", "amount": 500}}, "reservations": []}
    },
    "airline/data/reservations": {},
    "airline/data/flights": {"F1": _flight("A", "B", "22:00", "01:00+1"), "F2": _flight("B", "C", "09:00", "11:00")},
}

BOOKING = {
    "user_id": "u1",
    "origin": "A",
    "destination": "B",
    "flight_type": "one_way",
    "cabin": "economy",
    "flights": [{"flight_number": "F1", "date": "2024-05-20"}],
    "passengers": [{"name": "P"}],
    "payment_methods": [{"payment_id": "voucher", "amount": 150}],
    "total_baggages": 1,
    "nonfree_baggages": 1,
    "insurance": "no",
}
CANCEL = {"order_id": "open", "reason": "no longer needed"}

USER_SOURCE = """
raise SystemExit("executed")
class LLMUserSimulationEnv:
    def build_system_prompt(self): return f"Play a customer.{instruction_display}"
    def reset(self): self.messages = [{"content": self.system()}, {"content": "Hello."}]
class ReactUserSimulationEnv:
    def build_system_prompt(self): return f"Think first.{instruction_display}"
def verify(): prompt = f"Judge {response} after {transcript}"
def reflect(): prompt = f"Improve {response} after {transcript}"
"""
AGENT_SOURCE = """
REACT_INSTRUCTION = f"Think, then {{{RESPOND_ACTION_NAME}: {RESPOND_ACTION_FIELD_NAME}}}"
ACT_INSTRUCTION = f"Act."
"""


def _tasks(*tasks):
    lines = []
    for instruction, actions, outputs in tasks:
        calls = ", ".join(f"Action(name={name!r}, kwargs={kwargs!r})" for name, kwargs in actions)
        lines.append(f"Task(annotator='', user_id='u1', instruction={instruction!r}, actions=[{calls}], {outputs=})")
    return f"TASKS = [{', '.join(lines)}]"


def _tool(name, reply_names):
    wording = {"transferred": "Handed over.", "sent": "Sent {payment_id}.", "no_item": "Error: no_item {item_id}"}
    returns = "".join(f"\n    return f{wording.get(reply, f'Error: {reply}')!r}" for reply in reply_names)
    schema = {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    return (
        f"def invoke():\n    airports = ['A']\n    cities = ['Aville']{returns}\ndef get_info():\n    return {schema!r}"
    )


def checkout_files():
    """The bytes of each pinned path."""
    shop = _tasks(
        ("Cancel the lamp.", [("cancel_pending_order", CANCEL)], []),
        ("Ask for the {total}.", [("cancel_pending_order", CANCEL | {"order_id": "sent"})], ["1200", "Blue"]),
    )
    trip = [("book_reservation", BOOKING), ("cancel_reservation", {"reservation_id": "HATHAT"})]
    gift = [("send_certificate", {"user_id": "u1", "amount": 250})]
    texts = {f"{name}.json": json.dumps(rows) for name, rows in TABLES.items()}
    texts |= {f"retail/tasks_{split}.py": shop for split in ("train", "dev", "test")}
    texts["airline/tasks_test.py"] = _tasks(("Book, then cancel.", trip, []), ("Complain.", gift, []))
    texts["user.py"] = USER_SOURCE
    for domain, toolbox in (("retail", retail.tools), ("airline", airline.tools)):
        texts[f"{domain}/wiki.md"] = f"Be fair in {domain}.\n"
        texts |= {f"{domain}/tools/{name}.py": _tool(name, names) for name, names in toolbox.reply_names.items()}
    files = {f"tau_bench/envs/{path}": text for path, text in texts.items()}
    files |= {"LICENSE": "A fixture.\n", "tau_bench/agents/chat_react_agent.py": AGENT_SOURCE}
    assert set(files) == {file.path for file in pin().files}
    return {path: text.encode() for path, text in files.items()}


def pin_of(files):
    return Pin("o/r", "c0ffee", tuple(PinnedFile(p, len(data), sha256(data).hexdigest()) for p, data in files.items()))


def write_files(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder
