import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill_envs.errors import InputError
from rollmill_tasks import yaml_file
from rollmill_tasks.origin import Origin
from rollmill_tasks.yaml_file import parse_yaml, read_yaml


def parse(text):
    return parse_yaml(text.encode(), Origin("f.yaml"))


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1e6", 1e6),
        ("2_000_000", 2_000_000),
        (".5", 0.5),
        ("-3", -3),
        ("no", "no"),
        ("on", "on"),
        ("True", True),
        ("007", "007"),
        ("12:30", "12:30"),
        ("2024-05-01", "2024-05-01"),
        ("'1'", "1"),
        ("!!str 1", "1"),
        (".nan", ".nan"),
        ("1e999", "1e999"),
        ("~", None),
    ],
)
def test_scalars_mean_what_they_seem_to(typed, value):
    found = parse(f"x: {typed}")["x"]
    assert (found, type(found)) == (value, type(value))


def test_ids_and_keys_keep_their_spelling():
    data = parse("tasks: [007, 1.10, 3, 1e3, {id: 1.10, price: 1.10}]\n1.10: a")
    assert data == {"tasks": ["007", "1.10", "3", "1e3", {"id": "1.10", "price": 1.1}], "1.10": "a"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "f.yaml").write_bytes("a: |\r\n  é\r\n  b\r\nc: 1\r\n".encode(encoding))
    assert read_yaml(tmp_path / "f.yaml") == {"a": "é\nb\n", "c": 1}


def test_merged_anchors_are_copies_under_the_mappings_own_keys():
    data = parse("a: &a {x: [1], y: 2}\nb: {y: 3, <<: *a}")
    assert data["b"] == {"y": 3, "x": [1]}
    assert data["b"]["x"] is not data["a"]["x"]


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
DEEP_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", r"f.yaml:3: 'a' is already set on line 1"),
        ("a:\n\tb: 1", r"f.yaml:2: is not valid YAML.*not tabs"),
        ("a:\xa01\nb: 2", "f.yaml:2: .*no-break space"),
        ("a: {rpm:600}", "f.yaml:1: a key in braces has no value"),
        ("a: {rpm: 6,000}", "without commas"),
        ("a: 1\n---\nb: 2", "f.yaml:2: a second document"),
        ("a: !!python/object/apply:os.getcwd []", "tags are not read"),
        ("a: {{x}}", "a key must be plain text"),
        ("a: &a [*a]", "no complete anchor"),
        ("[" * 100_000, "nest(ed|ing)"),
        ("- " * 100_000, "nest(ed|ing)"),
        ("[" * 70 + "]" * 70, "nested more than 64"),
        (DEEP_ALIASES, "nested more than 64"),
        (ALIAS_BOMB, "aliases expand"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "aliases expand"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_a_syntax_error_does_not_quote_the_line():
    with pytest.raises(InputError) as refused:
        parse("key: sk-marker: [")
    assert "marker" not in str(refused.value)


def test_unreadable_files(tmp_path, monkeypatch):
    (tmp_path / "sweep.yaml").write_bytes("a: 1\nb: é x\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"sweep.yaml:2: is not UTF-8"):
        read_yaml(tmp_path / "sweep.yaml")
    with pytest.raises(InputError, match=r"no such file. Did you mean 'sweep.yaml'"):
        read_yaml(tmp_path / "sweep.yml")
    monkeypatch.setattr(yaml_file, "MAX_BYTES", 4)
    with pytest.raises(InputError, match="larger than the limit"):
        read_yaml(tmp_path / "sweep.yaml")


TEXT = st.text("ab 01:#'\"\\\né-", max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT


@settings(max_examples=60)
@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12))
def test_json_reads_as_json(value):
    assert parse(json.dumps(value)) == value
