"""Repair a small repository in a sandbox. It is graded by tests that the agent never sees."""

from rollmill import Sandbox, Suite, Task, bash, call


async def hidden_tests_pass(db):
    result = await db.sandbox.run("python3 -I /hidden/test_hidden.py", timeout=20)
    return result.returncode == 0, result.stderr[-500:]


def own_tests_are_untouched(db):
    return all(path != "test_durations.py" for _, path, _, _ in db.changed_rows())


suite = Suite(
    name="repair-repo",
    sandbox=Sandbox(files="repo", hidden="hidden"),
    tools=[bash],
    tasks=[
        Task(
            "durations",
            "`python3 -m unittest` fails in this folder. Fix the code, and leave the tests as they are.",
            checks=[hidden_tests_pass, own_tests_are_untouched],
            solution=[call("bash", command="sed -i 's/total = int/total += int/' durations.py")],
            match_solution=False,
        )
    ],
)
