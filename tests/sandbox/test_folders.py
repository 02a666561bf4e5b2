"""The folders that a sandbox is given."""

from rollmill import Folder, Sandbox, Suite, Task, bash, call
from tests.support.disk import make_folder, where
from tests.support.episodes import play


async def test_they_may_exclude_paths_and_a_write_protected_one_can_be_edited(tmp_path):
    files = make_folder(tmp_path / "files", {"d/a": "1\n", "d/b": "", ".venv/pyvenv.cfg": "", ".venv/bin/activate": ""})
    hidden = make_folder(tmp_path / "hidden", {"test": "", "notes": ""})
    for path in (files, *files.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)

    async def grade(db):
        return (await db.sandbox.run("ls -A . /hidden; cat d/a")).stdout.split() == [".:", "d", "/hidden:", "test", "2"]

    sandbox = Sandbox(Folder(files, exclude=[".venv"]), hidden=Folder(hidden, exclude=["notes"]))
    suite = Suite("s", sandbox=sandbox, tools=[bash], tasks=[Task("t", "Go.", grade=grade)])
    _, result = await play(suite, [call("bash", command="echo 2 > d/a; rm d/b; touch d/b")])
    assert result.passed and where(result.changes) == [("sandbox", "d/a", "content", "changed")]
