"""Trials that are all live at once, and write in turns to one database, one folder and one sandbox."""

import asyncio

import rollmill
from rollmill import Folder, Sandbox, Sqlite, Suite, Task
from tests.support.disk import everything_in, make_database, make_folder

ROUNDS = 2


async def note(db, word: str) -> str:
    """Write a word everywhere, and return all that is there."""
    db["shop"].execute("INSERT INTO notes VALUES (?)", (word,))
    with open(db["repo"] / "notes", "a") as notes:
        print(word, file=notes)
    result = await db.sandbox.run(
        f"echo {word} | tee -a notes /tmp/n /dev/shm/n >/dev/null; cat notes /tmp/n /dev/shm/n"
    )
    rows = [word for (word,) in db["shop"].execute("SELECT word FROM notes")]
    return " ".join([*rows, *(db["repo"] / "notes").read_text().split(), *result.stdout.split()])


async def trials_that_saw_only_their_own(folder, trials):
    given = folder / "given"
    repo = make_folder(given / "repo", {"notes": ""})
    state = {"shop": Sqlite(make_database(given / "shop.db", "CREATE TABLE notes (word)")), "repo": Folder(repo)}
    originals, barrier = everything_in(given), asyncio.Barrier(trials)

    async def agent(trial):
        word = trial.messages[-1]["content"]
        for times in range(1, ROUNDS + 1):
            seen = await trial.call({"name": "note", "arguments": {"word": word}})
            await barrier.wait()
            assert seen["content"].split() == [word] * 5 * times

    async def grade(db, task):
        return (await db.sandbox.run("cat notes")).stdout.split() == [task.prompt] * ROUNDS

    tasks = [Task(str(number), f"w{number}", grade=grade) for number in range(trials)]
    sweep = {
        "suites": [{"use": Suite("s", state=state, sandbox=Sandbox(repo), tools=[note], tasks=tasks)}],
        "endpoints": {"unused": {"base_url": "http://127.0.0.1:1/v1"}},
        "agent": {"model": "m", "strategy": agent},
        "run": {"workers": 0, "concurrency": trials},
    }
    result = await rollmill.run_async(sweep, out=folder / "run", quiet=True)
    assert everything_in(given) == originals
    return sum(result.trials.to_table()["passed"].to_pylist())
