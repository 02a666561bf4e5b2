"""A tiny made-up checkout in tau2-bench's layout, with telecom only, for tests that run without the real one."""

import json
from textwrap import dedent

SOURCES = {
    "__init__": "import litellm",
    "agent/llm_agent": """
        AGENT_INSTRUCTION = " Help. ".strip()
        SYSTEM_PROMPT = "{agent_instruction}\\n<policy>\\n{domain_policy}\\n</policy>"
    """,
    "orchestrator/orchestrator": 'DEFAULT_FIRST_AGENT_MESSAGE = Message(role="assistant", content="Hello.")',
    "user/user_simulator": 'SYSTEM_PROMPT = "{global_user_sim_guidelines_with_persona} {instructions}"',
    "evaluator/evaluator_nl_assertions": """
        def judge(trajectory_str, nl_assertions):
            system_prompt = "Answer with {JSON}."
            user_prompt = f"{trajectory_str} / {nl_assertions}"
    """,
    "data_model/tasks": """
        from enum import Enum
        from types import SimpleNamespace
        from pydantic import BaseModel

        class Action(BaseModel):
            name: str
            requestor: str = "assistant"
            arguments: dict = {}

            def compare_with_tool_call(self, call):
                return call.name == self.name

        class Criteria(BaseModel):
            actions: list[Action]
            reward_basis: list[Enum("Basis", {name: name for name in ("DB", "ACTION", "COMMUNICATE", "NL_ASSERTION")})]
            communicate_info: list[str] = []
            nl_assertions: list[str] = []
            env_assertions: None = None

        class Task(BaseModel):
            id: str
            evaluation_criteria: Criteria
            user_scenario: str = "No signal."
            user_tools: None = None

            @property
            def initial_state(self):
                return SimpleNamespace(initialization_actions=[])
    """,
    "domains/telecom/environment": """
        import uuid
        from types import SimpleNamespace
        from loguru import logger
        from pydantic import BaseModel

        class DB(BaseModel):
            lines: list[dict] = [{"id": "L1", "roaming": False}]

        class Phone(BaseModel):
            device: dict = {"signal": False, "allowed": False}

        class Tools:
            def __init__(self, db):
                self.db = db

        class Agents(Tools):
            def allow(self):
                logger.info("allowed")
                self.db.lines[0]["roaming"] = True
                return "ok"

            def peek(self):
                self.db.lines[0]["seen"] = True
                return f"B{uuid.uuid4().hex[:8]}"

            def calculate(self, expression):
                return eval(expression, {}, {})

        class Users(Tools):
            def restart(self):
                self.db.device["signal"] = self.db.device["allowed"]
                return self.db.device["signal"]

        def offered(*names):
            schema = lambda name: {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
            return lambda self: [SimpleNamespace(name=name, openai_schema=schema(name)) for name in names]

        class Environment:
            get_tools, get_user_tools = offered("allow", "peek", "calculate"), offered("restart")
            to_json_str = staticmethod(str)

            def __init__(self):
                self.policy, self.tools, self.user_tools = "Be kind.", Agents(DB()), Users(Phone())

            def make_tool_call(self, tool_name, requestor, **arguments):
                return getattr(self.user_tools if requestor == "user" else self.tools, tool_name)(**arguments)

            def sync_tools(self):
                self.user_tools.db.device["allowed"] = self.tools.db.lines[0]["roaming"]

            def set_state(self, *state):
                pass

            def _has_tool(self, name):
                return True

            def _is_mutating_tool(self, name):
                return name != "peek"

        get_environment = Environment
    """,
}
_FIX = [{"name": "allow"}, {"name": "restart", "requestor": "user"}]
TASKS = {
    "[fix]a|b": {"actions": _FIX, "reward_basis": ["DB", "COMMUNICATE"], "communicate_info": ["1000"]},
    "judged": {"actions": [], "reward_basis": ["DB", "NL_ASSERTION"], "nl_assertions": ["Is polite.", "Is brief."]},
    "refuse": {"actions": [], "reward_basis": ["DB"], "nl_assertions": ["Does not count."]},
    "acts": {"actions": _FIX, "reward_basis": ["ACTION"]},
}


def checkout_files():
    tasks = [{"id": task_id, "evaluation_criteria": criteria} for task_id, criteria in TASKS.items()]
    texts = {f"src/tau2/{name}.py": dedent(source) for name, source in SOURCES.items()}
    texts |= {
        "data/tau2/user_simulator/simulation_guidelines.md": "Talk.",
        "data/tau2/user_simulator/simulation_guidelines_tools.md": "Talk and act.<PERSONA_GUIDELINES>",
        "data/tau2/domains/telecom/tasks.json": json.dumps(tasks),
        "data/tau2/domains/telecom/split_tasks.json": json.dumps({"base": list(TASKS), "train": ["[fix]a|b"]}),
        "data/tau2/domains/retail/a (b).json": "{}",
    }
    return {path: text.encode() for path, text in texts.items()}
