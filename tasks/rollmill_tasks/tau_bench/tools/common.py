"""The tools that both domains have."""

from rollmill_tasks.tau_bench.tools.toolbox import Reply, Row, Tables, Toolbox, find
from rollmill_tasks.upstream.calculator import evaluate

tools = Toolbox()


@tools.add("bad_characters", "failed")
def calculate(data: Tables, expression: str) -> str:
    if any(character not in "0123456789+-*/(). " for character in expression):
        raise Reply("bad_characters")
    return str(round(float(evaluate(expression)), 2))


@tools.add("no_user")
def get_user_details(data: Tables, user_id: str) -> Row:
    return find(data["users"], user_id, "no_user")


@tools.add("nothing")
def think(data: Tables, thought: str) -> str:
    return ""


@tools.add("transferred")
def transfer_to_human_agents(data: Tables, summary: str) -> str:
    raise Reply("transferred")
