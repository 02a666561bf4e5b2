import asyncio

import pytest

import rollmill
from rollmill import Suite, Task, call


def sweep_with(tool):
    task = Task(id="t1", prompt="Note it.", solution=[call("note")])
    suite = Suite(name="notes", system="Help.", state={"notes": {}}, tools=[tool], tasks=[task])
    return {"suites": [suite], "agent": {"model": "large"}, "repeats": 4, "run": {"workers": 0}}


async def test_run_takes_a_suite_object_inside_a_running_loop(tmp_path, capsys):
    def note(db) -> str:
        """Take a note."""
        db["notes"]["n1"] = {"text": "hello"}
        return "Noted."

    run = rollmill.run(sweep_with(note), out=tmp_path, simulate=True, overrides={"repeats": 3})
    assert (run.complete, run.trials.count_rows(), capsys.readouterr().out) == (True, 3, "")
    grown = await rollmill.run_async(rollmill.Sweep(**sweep_with(note)), out=tmp_path, simulate=True)
    assert grown.trials.count_rows() == 4


def test_an_incomplete_run_warns(tmp_path):
    def note(db) -> str:
        """Take a note."""
        raise ConnectionError("down")

    with pytest.warns(rollmill.IncompleteRunWarning, match="of 4 trials scored"):
        assert not rollmill.run(sweep_with(note), out=tmp_path, simulate=True, quiet=True).complete


async def test_cancelling_saves_the_run_and_frees_it(tmp_path):
    called = asyncio.Event()

    async def hold(reader, writer):
        called.set()
        await reader.read()
        writer.close()

    async with await asyncio.start_server(hold, "127.0.0.1", 0) as server:
        endpoint = {"base_url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"}
        sweep = {"suites": ["starter"], "agent": "m", "endpoints": {"e": endpoint}, "run": {"workers": 0}}
        running = asyncio.create_task(rollmill.run_async(sweep, out=tmp_path, quiet=True))
        await asyncio.wait([running, asyncio.create_task(called.wait())], return_when=asyncio.FIRST_COMPLETED)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    run = rollmill.open(tmp_path)
    assert (run.complete, run.holder()) == (False, None)
