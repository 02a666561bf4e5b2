import asyncio
import os
import resource
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import msgspec
import pytest

from rollmill import Ending, Folder, InfrastructureError, InputError, Sqlite, Suite, Task, TrialContext, call, check
from rollmill_envs.disk import room
from rollmill_envs.disk.scratch import remove_leftovers, remove_tree, scratch
from rollmill_envs.disk.tree import Tree
from tests.support.disk import everything_in, make_database, make_folder, python, where
from tests.support.episodes import play

pytestmark = pytest.mark.usefixtures("scratch_home")


@pytest.fixture
def repo(tmp_path):
    files = {"a.txt": "one\n", "src/b.py": "two\n", "lib/b.py": "owt\n", "logo.png": b"\x89\0", ".env": "", "ro/c": ""}
    folder = make_folder(tmp_path / "repo", files)
    shutil.copystat(folder / "src/b.py", folder / "lib/b.py")
    (folder / "empty").mkdir()
    (folder / "near").symlink_to("a.txt")
    (folder / "far").symlink_to(folder / "a.txt")
    (folder / "ro/c").chmod(0o444)
    (folder / "ro").chmod(0o555)
    return folder


@contextmanager
def descriptors_raised():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def steps(*codes):
    return [call("python", code=code) for code in codes]


def suite_on(path, solution=(), **task):
    tasks = [Task("t", "Go.", solution=None if solution is None else steps(*solution), **task)]
    return Suite("s", state={"repo": Folder(path)}, tools=[python], tasks=tasks)


SAME_TIME = "p = repo/'a.txt'; s = p.stat(); p.write_text('1ne\\n'); os.utime(p, ns=(s.st_atime_ns, s.st_mtime_ns))"
SWAP = "os.rename(repo/'src', repo/'x'); os.rename(repo/'lib', repo/'src'); os.rename(repo/'x', repo/'lib')"


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("(repo/'a.txt').write_text('one\\n')", []),
        ("(repo/'far').write_text('new')", [("a.txt", "content", "changed")]),
        (SAME_TIME, [("a.txt", "content", "changed")]),
        (SWAP, [("lib/b.py", "content", "changed"), ("src/b.py", "content", "changed")]),
        ("(repo/'logo.png').write_bytes(b'\\x89\\0\\0')", [("logo.png", "content", "changed")]),
        ("(repo/'a.txt').chmod(0)", [("a.txt", "mode", "changed")]),
        ("(repo/'src').chmod(0)", [("src", "mode", "changed")]),
        ("(repo/'empty').rmdir()", [("empty", "", "removed")]),
        ("(repo/'.env').unlink()", [(".env", "", "removed")]),
        ("(repo/'near').unlink(); (repo/'near').symlink_to('src')", [("near", "target", "changed")]),
        ("(repo/os.fsdecode(b'\\xff\\n')).touch()", [("\\xff\n", "", "added")]),
        ("os.mkfifo(repo/'pipe')", [("pipe", "", "added")]),
        ("(repo/'big').touch(); os.truncate(repo/'big', 1 << 40)", [("big", "", "added")]),
    ],
)
async def test_changes_are_listed_by_file(repo, code, changes):
    before = everything_in(repo)
    seen, grade = await play(suite_on(repo), steps(code))
    assert not seen[0].error
    assert (where(grade.changes), grade.passed) == ([("repo", *change) for change in changes], not changes)
    assert (await play(suite_on(repo, [code], checks=[lambda db: db["repo"].is_dir()]), steps(code)))[1].passed
    assert msgspec.json.encode(grade) and everything_in(repo) == before


async def test_a_grade_holds_text_and_describes_the_rest(repo):
    code = "(repo/'a.txt').write_text('é'); (repo/'long').write_text('x' * 70000); (repo/'long').chmod(0o640)"
    _, grade = await play(suite_on(repo), steps(code))
    text, long = grade.changes
    assert (text.before, text.after) == ("one\n", "é")
    assert (long.after["type"], long.after["mode"], long.after["content"][:15]) == ("file", "640", "(70,000 bytes, ")


@pytest.mark.parametrize(
    ("ignore", "passed"),
    [
        (["repo.*.pyc"], True),
        (["repo/src/cache/"], True),
        ([("repo", "*/cache")], True),
        (["repo"], True),
        (["repo.*.content", "repo.lib", "other.*"], False),
        ([("repo", "*", "content")], False),
    ],
)
async def test_ignore_takes_patterns_of_paths(repo, ignore, passed):
    code = "(repo/'src/cache').mkdir(); (repo/'src/cache/b.pyc').touch()"
    assert (await play(suite_on(repo, ignore=ignore), steps(code)))[1].passed == passed


async def test_ignoring_some_files_hides_no_others(repo):
    code = "(repo/'new').mkdir(); (repo/'new/b.pyc').touch(); (repo/'new/c').touch(); (repo/'bare').mkdir()"
    _, grade = await play(suite_on(repo, ignore=["repo.*.pyc"]), steps(code))
    assert [one.key for one in grade.differences] == ["bare", "new", "new/c"]


@pytest.mark.parametrize(
    "code",
    [
        "(repo/'answer').symlink_to('{secret}')",
        "(repo/'answer').symlink_to(os.path.relpath('{secret}', repo))",
        "(repo/'up').symlink_to('{secret.parent}'); (repo/'answer').symlink_to('up/secret')",
        "(repo/'answer').symlink_to('answer')",
        "os.mkfifo(repo/'answer')",
        "(repo/'answer').mkdir()",
        "(repo/'answer').write_text('42'); os.truncate(repo/'answer', 1 << 40)",
        "os.rename(repo, f'{{repo}}2'); repo.symlink_to('{secret.parent}')",
    ],
)
async def test_a_grader_reads_nothing_but_the_trials_own_files(repo, tmp_path, code):
    outside = make_folder(tmp_path / "outside", {"secret": "forty-two", "answer": "forty-two"})
    before = everything_in(outside)
    suite = suite_on(repo, None, grade=lambda db: bool((db["repo"] / "answer").read_text()))
    seen, grade = await play(suite, steps(code.format(secret=outside / "secret")))
    assert not seen[0].error and not grade.passed and grade.checks[0].detail.startswith("answer: ")
    assert b"forty-two" not in msgspec.json.encode(grade) and everything_in(outside) == before


async def test_graders_have_copies_of_their_own(repo):
    def wipes(db, before):
        (db["repo"] / "a.txt").unlink()
        return (before["repo"] / "a.txt").read_text() == "one\n"

    checks = [check("wipes", wipes), check("reads", lambda db: (db["repo"] / "mine").read_text() == "new")]
    code = "(repo/'a.txt').write_text('new'); (repo/'mine').symlink_to(repo/'a.txt')"
    _, grade = await play(suite_on(repo, None, checks=checks), steps(code))
    assert [(one.passed, one.kind) for one in grade.checks] == [(True, "guardrail"), (True, "goal")]


async def test_a_tree_of_any_depth_is_graded_and_removed(repo):
    code = "at = os.open(repo, 0)\nfor _ in range(1200):\n"
    code += "  os.mkdir('deep', dir_fd=at); up, at = at, os.open('deep', 0, dir_fd=at); os.close(up)\nos.close(at)"
    seen, grade = await play(suite_on(repo, checks=[lambda db: (db["repo"] / "deep").is_dir()]), steps(code))
    assert not seen[0].error and [one.passed for one in grade.checks] == [False, True]


async def test_the_model_never_sees_where_its_copy_lies(repo):
    seen, _ = await play(suite_on(repo), steps("result = [repo, repo/'src/b.py']", "(repo/'no').read_text()"))
    assert [one.text for one in seen] == ['[".","src/b.py"]', "Error: [Errno 2] No such file or directory: 'no'"]


async def test_git_may_refresh_its_index_but_not_change_it(repo):
    subprocess.run("git init -q --template= && git add -A", shell=True, cwd=repo, check=True)
    suite, git = suite_on(repo), "import subprocess; subprocess.run('git {}', shell=True, cwd=repo, check=True)".format
    identity = suite.identity()
    (repo / "a.txt").touch()
    subprocess.run(["git", "status"], cwd=repo, check=True, capture_output=True)
    assert (await play(suite, steps(git("status"))))[1].passed and suite.identity() == identity
    _, grade = await play(suite, steps(git("rm -q --cached a.txt")))
    assert where(grade.differences) == [("repo", ".git/index", "content", "extra_effect")]


async def test_identity_follows_what_git_would_keep(tmp_path):
    def identity(name, edit=lambda folder: None):
        edit(folder := make_folder(tmp_path / name, {"a": "1", "b/c": "2"}))
        return suite_on(folder).identity()["state"]

    assert identity("first") == identity("moved", lambda folder: (folder / "a").chmod(0o660))
    edits = [
        lambda folder: (folder / "a").chmod(0o755),
        lambda folder: (folder / "a").write_text("2"),
        lambda folder: (folder / "a").rename(folder / ".a"),
        lambda folder: (folder / "d").mkdir(),
        lambda folder: (folder / "d").symlink_to("a"),
    ]
    assert len({identity("first"), *(identity(str(at), edit) for at, edit in enumerate(edits))}) == 6
    suite = suite_on(tmp_path / "first")
    (tmp_path / "first/a").write_text("edited")
    with pytest.raises(InfrastructureError, match="was changed while trials"):
        await play(suite, steps("repo"))
    assert suite.identity()["state"] != identity("again")


def test_what_cannot_be_copied_apart_is_refused(repo, tmp_path):
    with pytest.raises(InputError, match="There is no folder"):
        Folder(repo / "a.txt")
    (repo / "out").symlink_to(tmp_path)
    with pytest.raises(InputError, match="trials would share"):
        suite_on(repo).identity()
    (repo / "out").unlink()
    os.mkfifo(repo / "out")
    with pytest.raises(InputError, match="is a pipe"):
        suite_on(repo).identity()


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        ({".venv/pyvenv.cfg": "", ".venv/bin/activate": ""}, ".venv", "is a virtual environment"),
        ({".git": "gitdir: /main/.git/worktrees/one\n"}, ".git", "points git to /main"),
        ({"lib/.git": "gitdir: ../../.git/modules/lib\n"}, "lib/.git", "points git to"),
    ],
)
async def test_what_would_reach_the_original_is_refused_until_it_is_excluded(tmp_path, files, name, cause):
    kept = {"a": "", "data/pyvenv.cfg": "", "inner/.git": "gitdir: ../modules/inner\n"}
    folder = make_folder(tmp_path / "repo", kept | files)
    with pytest.raises(InputError, match=rf"{cause}.*exclude=\['{name}'\]"):
        suite_on(folder).identity()
    suite = suite_on(folder.parent, state={"repo": Folder(folder, exclude=f"./{name}/")})
    seen, grade = await play(suite, steps("result = sorted(path for path in repo.rglob('*') if path.is_file())"))
    assert msgspec.json.decode(seen[0].text) == list(kept) and grade.passed


@pytest.mark.parametrize("chmod", ["a-w", "a+w", "ug+w,o-w", "u+w,go-w"])
async def test_write_bits_that_a_whole_fixture_shares_decide_nothing(tmp_path, chmod):
    folder = make_folder(tmp_path / "repo", {"src/a": "", "key": ""})
    subprocess.run(f"chmod -R a+rX,{chmod} . && chmod 400 key", shell=True, cwd=folder, check=True)
    suite = suite_on(folder, ["(repo/'src/a').write_text('new')"])
    anew = "shutil.rmtree(repo/'src'); (repo/'src').mkdir(); (repo/'src/a').write_text('new')"
    seen, grade = await play(suite, steps(f"import shutil; {anew}", "result = oct((repo/'key').stat().st_mode)"))
    assert seen[1].text == "0o100400" and grade.passed
    assert where(grade.changes) == [("repo", "src/a", "content", "changed")]


async def test_a_large_copy_that_a_tool_or_a_grader_needs_is_made_off_the_loop(tmp_path, monkeypatch):
    async def look(db, name: str):
        return db[name].is_dir()

    def copy(tree, *arguments, copy=Tree.copy):
        copies.append((tree.root.name, threading.current_thread() is threading.main_thread()))
        copy(tree, *arguments)

    async def graded(db):
        return db["b"].is_dir()

    monkeypatch.setattr(room, "_LARGE", 0)
    monkeypatch.setattr(Tree, "copy", copy)
    state = {name: Folder(make_folder(tmp_path / name, {"file": ""})) for name in "abc"}
    suite = Suite("s", state=state, tools=[look], tasks=[Task("t", "Go.", grade=graded)])
    for on_loop in (True, False):
        copies = []
        assert (await play(suite, [call("look", name="a")]))[1].passed
        assert copies == [("a", on_loop), ("b", on_loop)]


async def test_a_copy_that_was_removed_from_outside_is_not_scored(repo):
    def cleaner(db):
        remove_tree(db["repo"].parents[1])

    with pytest.raises(InfrastructureError, match="Something removed"):
        await play(suite_on(repo, tools=[cleaner]), [call("cleaner")])


async def test_nothing_is_copied_until_it_is_used(repo, scratch_home):
    seen, _ = await play(suite_on(repo), steps(f"result = os.listdir('{scratch_home}')"))
    assert seen[0].text == "[]"


async def test_a_thousand_interleaved_trials_see_only_their_own_writes(tmp_path):
    def write(db, mark: int):
        db["shop"].execute("INSERT INTO marks VALUES (?)", (mark,))
        with (db["repo"] / "marks").open("a") as file:
            file.write(f"{mark} ")

    async def read(db):
        return [db["shop"].execute("SELECT mark FROM marks").fetchall(), (db["repo"] / "marks").read_text()]

    state = {
        "shop": Sqlite(make_database(tmp_path / "shop.db", "CREATE TABLE marks (mark)")),
        "repo": Folder(make_folder(tmp_path / "repo", {"marks": ""})),
    }
    suite = Suite("s", state=state, tools=[write, read], tasks=[Task("t", "Go.", solution=[call("write", mark=7)])])
    before, all_wrote = everything_in(tmp_path), asyncio.Barrier(1000)

    async def trial(mark):
        env = suite.open("t", TrialContext(mark))
        try:
            await env.reset()
            await env.call("write", {"mark": mark})
            await all_wrote.wait()
            assert (await env.call("read", {})).text == f'[[[{mark}]],"{mark} "]'
            return (await env.grade(Ending("finished", []))).passed
        finally:
            await env.close()

    with descriptors_raised():
        async with asyncio.TaskGroup() as group:
            trials = [group.create_task(trial(mark)) for mark in range(1000)]
    assert [mark for mark, one in enumerate(trials) if one.result()] == [7]
    assert everything_in(tmp_path) == before


async def test_trials_take_turns_on_a_full_disk(repo, monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda: 0)
    monkeypatch.setattr(room, "_LOOK_S", 0.001)
    code = "result = len(list(repo.parents[2].glob('*/*/repo')))"
    suite = suite_on(repo, [code], checks=[lambda db: db["repo"].is_dir()])
    plays = await asyncio.gather(*(play(suite, steps(code, code)) for _ in range(5)))
    assert all(grade.passed and [one.text for one in seen] == ["1", "1"] for seen, grade in plays)


def test_a_dead_processs_folder_is_removed_and_a_live_ones_is_not(tmp_path, monkeypatch):
    code = "from rollmill_envs.disk.scratch import scratch; print(scratch.make(), flush=True); input()"
    kept = make_folder(tmp_path / "kept", {"a": ""})
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        theirs, ours = os.fsdecode(other.stdout.readline().strip()), scratch.make()
        (link := ours.parent.with_name(f"{ours.parent.name}-link")).symlink_to(kept)
        remove_leftovers()
        assert os.path.isdir(theirs)
        other.kill()
    with monkeypatch.context() as patch:  # A node that shares the folder sees no lock, whether or not they are alive.
        patch.setattr(os, "uname", lambda: os.uname_result(["another node"] * 5))
        remove_leftovers()
    assert os.path.isdir(theirs)
    remove_leftovers()
    assert not os.path.exists(theirs) and ours.is_dir() and (kept / "a").exists()
    scratch.remove(ours)
    link.unlink()
