import json

import pytest

from rollmill import InputError
from rollmill.sweep.load import load_sweep, stored_sweep
from rollmill.sweep.planner import make_plan
from rollmill_tasks.loader import load_suite
from tests.support.function_model import write

KEY = "marker-0123456789abcdef"
SUITE = """
from pathlib import Path
from pydantic import SecretStr
from rollmill import Suite, Task

def suite(text: str = "", password: str = "", url: str = "", port: int = 0, file: Path = Path(), pin: SecretStr = ""):
    if text.startswith("fail"):
        raise ValueError(text)
    return Suite(repr([text, port, str(file)]), tasks=[Task("t", "Go.", says="Done")])
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setenv("OTHER", "marker-other-1")
    sweep = {
        "directory": tmp_path,
        "suites": [write(tmp_path, optional=SUITE)],
        "endpoints": {"e": {"base_url": "http://127.0.0.1:1/v1", "api_key_env": "KEY"}},
        "agent": "m",
    }
    return lambda overrides: make_plan(load_sweep(sweep, overrides))


def options_got(plan):
    return load_suite(plan.job.cells[0].source).info.name


def test_references_are_filled_in_before_types_are_checked(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "5432")
    monkeypatch.setenv("FOLDER", "data")
    made = plan({"suite.text": "${OTHER} $${OTHER} $OTHER", "suite.port": "${PORT}", "suite.file": "${FOLDER}/x"})
    assert options_got(made) == repr(["marker-other-1 ${OTHER} $OTHER", 5432, str(tmp_path / "data/x")])
    assert "marker" not in repr([made.manifest, made.job])


@pytest.mark.parametrize("setting", ["agent.extra_body.k", "suite.text", "endpoints.e.headers.X-Key"])
def test_a_key_that_is_spelled_out_becomes_a_reference(plan, setting):
    stored = json.dumps(plan({setting: f"a {KEY}"}).manifest.sweep)
    assert '"a ${KEY}"' in stored and KEY not in stored


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"agent.system": f"Use {KEY}."}, "holds the value of KEY"),
        ({"matrix.suite.text": [KEY, "b"]}, "in a name or label"),
        ({"matrix.suite.password": ["marker-1", "b"]}, "seems to hold"),
        ({"suite.password": "marker-1"}, "seems to hold"),
        ({"suite.url": "postgres://me:marker-1@db/x"}, "seems to hold"),
        ({"suite.url": "https://host/mcp?api_key=marker-1"}, "seems to hold"),
        ({"suite.text": "sk-marker0123456789abcdef"}, "seems to hold"),
        ({"suite.pin": "marker"}, "declares pin a secret"),
        ({"judge.extra_body": {"auth": {"api_key": "marker-1"}}}, "seems to hold"),
        ({"endpoints.e.headers.Authorization": "Bearer marker-1"}, "seems to hold"),
        ({"endpoints.e.headers": {"Key: marker": ""}}, "no header can have"),
        ({"endpoints.e.headers": {"A": "marker\r\nB: c"}}, "line break"),
        ({"endpoints.e.headers": {"Content-Length": "1"}}, "set by rollmill"),
        ({"endpoints.e.headers": {"a": "1", "A": "2"}}, "twice"),
        ({"endpoints.e.headers.A": "${UNSET}"}, r"headers\.A.*UNSET is not set"),
        ({"endpoints.e.base_url": "http://${OTHER}/v1"}, "path or query"),
        ({"endpoints.e.api_key_command": ["true"]}, "Keep one"),
        ({"agent.extra_body.k": "${UNSET}"}, "UNSET is not set"),
        ({"suite.text": "${UNSET}"}, r"UNSET is not set.*\$\$\{UNSET\}"),
        ({"suite.port": "${OTHER}"}, "valid integer"),
        ({"suite.text": "fail ${OTHER}"}, r"ValueError: fail \[hidden:OTHER\]"),
    ],
)
def test_bad_input_is_refused_without_being_quoted(plan, overrides, complaint):
    with pytest.raises(InputError, match=complaint) as refusal:
        plan(overrides)
    assert "marker" not in str(refusal.value)


def test_what_only_resembles_a_secret_is_accepted(plan):
    plan(
        {
            "suite.password": "postgres",
            "suite.url": "https://host/?author=ann&country_code=US",
            "suite.text": "hf_long_data_set_name_v2",
        }
    )
    plan({"endpoints.e.headers": {"Authorization": "Bearer none", "anthropic-beta": "context-1m-2025-08-07"}})


def test_a_released_runs_options_mean_what_they_did(plan):
    manifest = plan({}).manifest
    manifest.format_version = 1
    manifest.sweep["suites"][0] |= {"text": "Dear ${name}", "password": "hunter-22"}
    assert "Dear ${name}" in options_got(make_plan(stored_sweep(manifest)))
