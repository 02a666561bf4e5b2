import pytest
from aiohttp import web

from rollmill import InputError, Suite, Task
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on

COUNTING = ["sh", "-c", 'echo >> runs; echo "token-$(wc -l < runs)"']
SUITE = Suite("s", tasks=[Task("t", "Go.", says="Done")])


class Guarded(FunctionModel):
    """A key lasts for so many replies."""

    def __init__(self):
        super().__init__(lambda _: "Done")
        self.lifetime, self.status, self.headers = 40, 401, []

    async def complete(self, request):
        await request.read()
        self.headers.append(request.headers)
        if request.headers.get("Authorization") != f"Bearer token-{len(self.requests) // self.lifetime + 1}":
            return web.json_response({"error": {"message": "expired"}}, status=self.status)
        return await super().complete(request)


@pytest.fixture
def model():
    with serving(Guarded()) as served:
        yield served


def sweep_with(model, folder, command, repeats=1, **endpoint):
    sweep = sweep_on(model, SUITE, directory=folder, repeats=repeats)
    sweep["endpoints"]["e"] |= {"api_key_command": command, **endpoint}
    return sweep


@pytest.mark.parametrize("status", [401, 403])
def test_a_key_is_renewed_once_however_many_calls_it_fails(tmp_path, model, status):
    model.status = status
    result = run(sweep_with(model, tmp_path, COUNTING, repeats=100), tmp_path / "out")
    assert (len(rows(result)), rows(result, "errors"), len(model.requests)) == (100, [], 100)
    assert (tmp_path / "runs").read_text() == "\n" * 3


@pytest.mark.parametrize(
    ("script", "calls", "complaint"),
    [
        ("echo wrong-1", 1, "HTTP 401"),
        ("echo wrong-$$", 4, "HTTP 401"),
        ("mkdir once 2>/dev/null && echo wrong-1 || { echo log in again >&2; exit 7; }", 1, "code 7: log in again"),
    ],
)
def test_a_key_that_cannot_be_renewed_stops_the_run(tmp_path, model, monkeypatch, script, calls, complaint):
    monkeypatch.setattr("rollmill_workers.key_command.RETRY_PAUSES_S", (0,))
    [error] = rows(run(sweep_with(model, tmp_path, ["sh", "-c", script]), tmp_path / "out"), "errors")
    assert complaint in error["error"] and len(model.headers) == calls


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (["./absent"], "cannot be started"),
        (["true"], "printed nothing"),
        (["echo", "Your token: marker"], "more than that"),
        (["sh", "-c", "echo marker-1; echo marker-1 >&2; exit 1"], "exit code 1"),
        (["sleep", "60"], "did not end"),
        ([], "is empty"),
        ("gcloud auth", "should be a list"),
    ],
)
def test_a_bad_command_is_refused_before_the_run(tmp_path, model, monkeypatch, command, complaint):
    if "sleep" in command:
        monkeypatch.setattr("rollmill_workers.key_command.TIMEOUT_S", 0.05)
    with pytest.raises(InputError, match=complaint) as refusal:
        run(sweep_with(model, tmp_path, command), tmp_path / "out")
    assert "marker" not in str(refusal.value) and not (tmp_path / "out").exists()


def test_azure_gets_a_commands_token_as_a_bearer_and_headers_replace_ours(tmp_path, model):
    sweep = sweep_with(model, tmp_path, COUNTING, server="azure", headers={"user-agent": "mine", "X-Retries": 3})
    assert run(sweep, tmp_path / "out").complete
    [sent] = model.headers
    assert (sent.getall("User-Agent"), sent["X-Retries"], "api-key" in sent) == (["mine"], "3", False)
