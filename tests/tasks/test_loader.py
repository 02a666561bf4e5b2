import pickle
import sys

import pytest

from rollmill import call
from rollmill_envs.errors import InputError
from rollmill_tasks import loader
from rollmill_tasks.loader import SuiteRef, load_suite, resolve_ref, suite_options
from tests.support.episodes import play

HEAD = "from rollmill import Suite, Task\n"
PLAIN = "suite = Suite(NAME, tasks=[Task(1, 'Go.', solution=[])])\n"
FACTORY = f"""from __future__ import annotations
from pathlib import Path
{HEAD}
def suite(data: Path, size: int = 2, label: str = "x"):
    return Suite(data.read_text() + label, tasks=[Task(i, "Go.", solution=[]) for i in range(size)])
"""


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def load(folder, use="./suite.py", **options):
    return load_suite(pickle.loads(pickle.dumps(resolve_ref(use, options, folder))))


def test_each_file_gets_the_modules_beside_it(tmp_path):
    for name in ("first", "second"):
        files = {
            "suite.py": f"{HEAD}from tasks import NAME\nfrom . import extra\n{PLAIN}",
            "tasks.py": "from environments.shop import NAME",
            "environments/shop.py": f"NAME = {name!r}",
            "extra.py": "",
        }
        folder = write(tmp_path / name, files)
        suite = load(folder)
        assert (suite.info.name, suite.task_ids) == (name, ("1",))
        assert set(suite.info.sources) == {folder / file for file in files}
        assert load(folder) is suite
        assert not list(folder.rglob("__pycache__"))


def test_an_edit_is_seen_by_the_next_plan_but_not_by_a_running_one(tmp_path):
    write(tmp_path, {"suite.py": f"{HEAD}from names import NAME\n{PLAIN}", "names.py": "NAME = 'old'"})
    ref = resolve_ref("suite.py", {}, tmp_path)
    write(tmp_path, {"names.py": "NAME = 'newer'"})
    assert load_suite(ref).info.name == "old"
    assert load(tmp_path).info.name == "newer"


def test_a_dotted_module_a_windows_file_and_an_object(tmp_path):
    write(tmp_path, {"my_pack/__init__.py": "NAME = 'p'", "my_pack/desk.py": f"{HEAD}from . import NAME\n{PLAIN}"})
    suite = load(tmp_path, "my_pack.desk")
    assert suite.info.name == "p"
    assert load_suite(SuiteRef(suite)) is suite
    (tmp_path / "my_pack/win.py").write_text(f"{HEAD}NAME = 'é'\n{PLAIN}", encoding="utf-8-sig", newline="\r\n")
    assert load(tmp_path, ".\\my_pack\\win.py").info.name == "é"


def test_a_factory_takes_typed_options(tmp_path):
    write(tmp_path, {"suite.py": FACTORY, "name.txt": "n"})
    assert suite_options("suite.py", tmp_path) == {"data", "size", "label"}
    ref = resolve_ref("suite.py", {"data": "name.txt", "label": 7}, tmp_path)
    assert ref.options == {"data": str(tmp_path / "name.txt"), "label": "7"}
    assert load_suite(ref).info.name == "n7"
    assert len(load(tmp_path, data="name.txt", size="3").task_ids) == 3


@pytest.mark.parametrize(
    ("source", "use", "options", "message"),
    [
        ("", "./suit.py", {}, r"no Python file .*Did you mean 'suite.py'"),
        ("", "tau_bnch", {}, "Did you mean 'tau-bench'"),
        ("x = 1\ndef f(:\n", "suite.py", {}, r"suite.py, line 2: .*syntax"),
        ("\nimport not_there", "suite.py", {}, "line 2: ModuleNotFoundError.*Install it"),
        ("raise SystemExit(1)", "suite.py", {}, "line 1: SystemExit"),
        ("x = 1", "suite.py", {}, "must define `suite`"),
        ("def suite(): return 1", "suite.py", {}, "must return a Suite"),
        (FACTORY, "suite.py", {"data": "d", "sise": 1}, "no option 'sise'. Did you mean 'size'"),
        (FACTORY, "suite.py", {"data": "d", "size": "many"}, "cannot take size: 'many'"),
        (FACTORY, "suite.py", {}, "needs the option 'data'"),
        (FACTORY, "suite.py", {"data": "gone"}, "line 6: FileNotFoundError"),
        (
            f"{HEAD}suite = Suite('s', tasks=[Task(1, ''), Task('1', '')])",
            "suite.py",
            {},
            "line 2: .*'1' is used 2 times",
        ),
    ],
)
def test_bad_input_names_the_place_and_the_fix(tmp_path, source, use, options, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, {"suite.py": source}), use, **options)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(write(tmp_path, {"needs_extra.py": "import not_there"}))
    monkeypatch.setitem(loader.BUILT_IN, "mcp", "needs_extra")
    with pytest.raises(InputError, match=r"checkout, run: pip install '\.\[mcp\]'"):
        suite_options("mcp")


async def test_every_starter_task_passes_by_its_solution_and_not_by_idling():
    suite = load_suite(SuiteRef("starter"))
    assert len(suite.task_ids) == 12
    for task_id in suite.task_ids:
        info = suite.describe(task_id)
        assert (await play(suite, info.solution, info.answer, task_id))[1].passed
        assert (await play(suite, task_id=task_id))[1].reward == 0


async def test_the_starter_tools_refuse_an_unknown_order_without_looking_like_a_bug():
    calls = [call(name, order_id="o0") for name in ("get_order", "cancel", "refund")]
    calls.append(call("change_address", order_id="o0", address="2 Sample Street"))
    seen, _ = await play(load_suite(SuiteRef("starter")), calls, task_id="refund")
    assert {(one.text, one.error, one.exception) for one in seen} == {("There is no order o0.", True, None)}
