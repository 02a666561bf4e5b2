"""A tiny made-up package in AutomationBench's layout, with each of its traps, for tests that run without it."""

from textwrap import dedent

FILES = {
    "__init__": "from automationbench.runner import AutomationBenchEnv",
    "runner": "import verifiers",
    "schema/__init__": "",
    "schema/mailchimp": """
        from datetime import datetime
        from uuid import uuid4
        from pydantic import BaseModel, Field

        class Member(BaseModel):
            id: str = Field(default_factory=lambda: uuid4().hex)
            email: str
            tags: set[str] = set()
            joined: datetime | None = Field(default_factory=datetime.now)

            def shown(self):
                assert isinstance(self.joined, datetime)
                return {"id": self.id, "joined": self.joined.isoformat(), "tags": list(self.tags)}
    """,
    "schema/world": """
        from pydantic import BaseModel, model_validator
        from automationbench.schema.mailchimp import Member

        class Meta(BaseModel):
            allowed_services: list[str] | None = None

        class App(BaseModel):
            members: list[Member] = []

            @model_validator(mode="before")
            @classmethod
            def use_up_the_input(cls, data):
                return {"members": data.pop("people", [])}

        class WorldState(BaseModel):
            meta: Meta = Meta()
            mail: App = App()
            mail_ads: App = App()
            chat: App = App()
    """,
    "rubric/registry": """
        class AssertionRegistry:
            @staticmethod
            def check(world, assertion):
                assert "bug" not in [member.email for member in world.mail.members]
                for member in world.mail.members:
                    member.email == "typo" and member.emial
                return assertion["email"] in [member.email.lower() for member in world.mail.members]
    """,
    "rubric/__init__": """
        from automationbench.rubric.registry import AssertionRegistry
        from automationbench.schema.world import WorldState

        def partial_credit(state):
            start, points, state["_assertion_results"] = WorldState(**state["initial_state"]), [], []
            for spec in state["info"]["assertions"]:
                was, now = AssertionRegistry.check(start, spec), AssertionRegistry.check(state["world"], spec)
                state["_assertion_results"].append({"type": spec["type"], "passed": now, "params": spec})
                if spec.get("scored", True) and not (was and now and "excluded" not in spec):
                    points.append(now)
            return sum(points) / len(points)
    """,
    "tool_wrapper": """
        import functools, inspect

        def _create_tool_wrapper(tool, hidden):
            wrapper = functools.wraps(tool)(lambda: None)
            shown = [p for p in inspect.signature(tool).parameters.values() if p.name not in hidden]
            wrapper.__signature__ = inspect.Signature(shown)
            return wrapper
    """,
    "utils/__init__": "",
    "utils/bm25": """
        tokenize = str.split

        class BM25Scorer:
            def __init__(self, lines):
                self.lines = lines

            def scores(self, query):
                return [sum(line.count(term) for term in tokenize(query)) for line in self.lines]

            def top_k(self, query, k):
                return [line for line, score in zip(self.lines, self.scores(query)) if score][:k]
    """,
    "tools/__init__": """
        import json, os
        from automationbench.schema.mailchimp import Member

        def mail_add(world, email: str, tags: str = "") -> str:
            '''Add a member.'''
            import random
            world.mail.members.append(Member(email=email, tags=tags.split()))
            return json.dumps(world.mail.members[-1].shown() | {"receipt": random.randint(0, 10**9)})

        def mail_rename(world, email: str) -> str:
            world.mail.members[0].email = email
            return json.dumps(world.mail.members[0].shown())

        def chat_ask(world, insist: bool = False) -> str:
            if insist or os.environ.get("OPENAI_API_KEY"):
                from openai import OpenAI
                return OpenAI().responses.create(model="m", input="Hi").output_text
            return "stub"

        ALL_TOOLS = [mail_add, mail_rename, chat_ask]
    """,
    "tools/api/__init__": """
        import json
        from automationbench.tools.api.search import api_search

        def api_fetch(world, url: str) -> str:
            return json.dumps({"ok": True} if url in world.meta.allowed_services else {"error": {"code": 401}})

        API_TOOLS = [api_search, api_fetch]
    """,
    "tools/api/search": """
        import json
        from pathlib import Path
        from automationbench.utils.bm25 import BM25Scorer

        INDEX_FILE = Path(__file__).with_name("index.txt")

        def _load_schemas():
            return {"mail": "add member", "chat": "ask model"}

        def _ensure_index(schemas):
            INDEX_FILE.write_text(",".join(schemas.values()))
            return INDEX_FILE.read_text().split(",")

        def api_search(query: str, top_k: int = 5) -> str:
            return json.dumps(BM25Scorer(_ensure_index(_load_schemas())).top_k(query, top_k))
    """,
    "tools/zapier/__init__": "",
    "tools/zapier/meta": """
        import json
        from automationbench.tools import ALL_TOOLS
        from automationbench.utils.bm25 import BM25Scorer

        TOOLS = {tool.__name__: tool for tool in ALL_TOOLS}

        class ToolRegistry:
            pass

        def make_search_tools(max_top_k):
            def search_tools(query: str) -> str:
                names = BM25Scorer(list(TOOLS)).top_k(query, max_top_k)
                return json.dumps([{"name": n, "schema": ToolRegistry._get_parameter_schema(TOOLS[n])} for n in names])
            return search_tools

        search_tools = make_search_tools(5)

        def execute_tool(world, tool_name: str, arguments: str) -> str:
            return TOOLS[tool_name](world, **json.loads(arguments))
    """,
    "domains/__init__": """
        import json
        from datasets import Dataset

        def load(name, *assertions):
            info = {
                "initial_state": {"mail": {"people": [{"email": "old", "joined": None}]}},
                "assertions": [{"type": "mail_ads_has", **assertion} for assertion in assertions],
                "zapier_tools": ["mail_add"],
            }
            row = {"prompt": [{"role": "system", "content": "Automate."}, {"role": "user", "content": name}]}
            NAMED
            return lambda: Dataset.from_list([row | {"info": json.dumps(info)}])

        DOMAINS = {
            "sales": load("sales.add", *({"email": e} for e in ("a", "b", "old")), {"email": "c", "scored": False}),
            "hr": load("hr.keep", {"email": "a"}, {"email": "old", "excluded": False}),
            "simple": load("simple.add", {"email": "a"}),
        }
    """,
}


def write_checkout(folder, version="1.0.5"):
    naming = 'row["task"] = name' if version == "1.0.5" else 'info["task_name"] = name'
    for name, text in FILES.items():
        path = folder / "automationbench" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).replace("NAMED", naming))
    (folder / "pyproject.toml").write_text(f'[project]\nname = "automation-bench"\nversion = "{version}"\n')
    return folder
