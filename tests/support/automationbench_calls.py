"""Seeded random calls for a real AutomationBench task, made of its own values so that they often move its score."""

import base64
import json
import random
import re
from collections import defaultdict

from rollmill_tasks.automationbench.catalogue import load_catalogue
from rollmill_tasks.automationbench.upstream import load_upstream

ODD = [None, {}, [], 5, True, "", "{"]


def _plain(name):
    return re.sub("[^a-z]|contains|equals", "", name.lower())


class CallMaker:
    def __init__(self, package, task_id, seed):
        self.chance = random.Random(f"{task_id} {seed}")
        self.catalogue, self.upstream = load_catalogue(package), load_upstream(package)
        self.task = self.catalogue.tasks[task_id]
        self.assertions = json.loads(self.task.assertions)
        self.values = defaultdict(list)
        self._collect("", [json.loads(self.task.seed_state), self.assertions])

    def _collect(self, key, value):
        if isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
                self._collect(name, item)
        elif isinstance(value, str):
            self.values[_plain(key)].append(value)

    def calls(self, toolset, count):
        """(name, arguments as JSON text) pairs."""
        made = []
        for _ in range(count):
            self.aim = self.chance.choice(self.assertions)
            name, arguments = self._api() if toolset == "api" else self._action()
            if arguments and self.chance.random() < 0.1:
                arguments[self.chance.choice(list(arguments))] = self.chance.choice(ODD)
            if toolset == "zapier":
                name, arguments = "execute_tool", {"tool_name": name, "arguments": json.dumps(arguments)}
            if toolset != "limited_zapier" and self.chance.random() < 0.15:
                name = "api_search" if toolset == "api" else "search_tools"
                arguments = {
                    "query": f"{self.aim['type']} {self._value('subject')}",
                    "top_k": self.chance.randint(0, 9),
                }
            text = json.dumps(arguments)
            made.append(self.chance.choices([(name, text), (name, text[:-1]), ("nope", text)], [98, 1, 1])[0])
        return made

    def _value(self, name):
        name = _plain(name)
        for key, value in self.aim.items():
            if key != "type" and _plain(key) in (name, f"{name}id", f"{name}name") and self.chance.random() < 0.9:
                return " ".join(map(str, value)) if isinstance(value, list) else value
        if name in ("text", "body", "description", "subject", "title", "message"):
            return " ".join(str(value) for key, value in self.aim.items() if key != "type")
        return self.chance.choice(self.values.get(name) or self.values.get("id") or ["1"])

    def _action(self):
        schemas = self.catalogue.toolsets["limited_zapier"]
        related = [name for name in self.task.granted_tools if name[:5] == self.aim["type"][:5]]
        name = self.chance.choice(related if related and self.chance.random() < 0.8 else list(schemas))
        parameters = schemas[name]["function"]["parameters"]["properties"]
        named = {_plain(key) for key in self.aim} | {"to", "body", "subject", "text", "channel"}
        wanted = [
            key
            for key, schema in parameters.items()
            if _plain(key) in named or not {"default", "anyOf"} & set(schema) or self.chance.random() < 0.1
        ]
        return name, {key: self._value(key) for key in wanted}

    def _api(self):
        query = f"{self.aim['type']} {self.chance.choice(['create send post', 'update', 'delete', 'list'])}"
        search = self.upstream.tools("api", None)["api_search"]
        endpoint = self.chance.choice(json.loads(search(query, 3))["results"])
        url = re.sub(r"\{(\w+)\}", lambda found: str(self._value(found[1])), endpoint["url"])
        body = {key: self._value(key) for key in (*self.aim, "channel", "text", "name") if key != "type"}
        if "gmail" in url:
            mail = f"To: {self._value('to')}\nSubject: {self._value('subject')}\n\n{self._value('body')}"
            body = {"raw": base64.urlsafe_b64encode(mail.encode()).decode()}
        elif "sheets" in url:
            body = {"values": [[self._value("value"), self._value("text")]]}
        encode = self.chance.choice([json.dumps, dict])
        return "api_fetch", {"method": endpoint["method"], "url": url, "body": encode(body)}
