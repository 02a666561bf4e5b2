import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from typer.testing import CliRunner

from rollmill.cli import main
from rollmill.cli.data import command
from rollmill_envs.errors import InputError
from rollmill_tasks.tau_bench import suite
from rollmill_tasks.tau_bench.data import install as installer
from rollmill_tasks.upstream import pinned as download
from tests.support.tau_fixture import checkout_files, pin_of, write_files

WIKI = "tau_bench/envs/retail/wiki.md"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMILL_DATA", str(tmp_path / "home"))
    return tmp_path / "home" / "tau-bench"


@pytest.fixture
def served(monkeypatch):
    """The pinned files, on a loopback server that stands for GitHub. A list is answered one item at a time."""
    files = checkout_files()
    pinned = pin_of(files)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = files[self.path.removeprefix("/o/r/c0ffee/")]
            answer = answer.pop(0) if isinstance(answer, list) else answer
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(b"" if isinstance(answer, int) else answer)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "RAW_FILES_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(download, "RETRY_PAUSES_S", (0, 0))
        monkeypatch.setattr(installer, "pin", lambda: pinned)
        yield files
        server.shutdown()


def test_a_suite_gets_missing_data_through_passing_failures(folder, served):
    served[WIKI] = [503, served[WIKI][:5], served[WIKI]]
    assert suite("retail").prompt.system == ("Be fair in retail.\n",)
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(("answer", "cause"), [([404], "404"), (b"Be unfair.", "SHA-256")])
def test_a_failed_download_leaves_nothing(folder, served, answer, cause):
    served[WIKI] = answer
    with pytest.raises(InputError, match=f"wiki.md: .*{cause}.*--from CHECKOUT"):
        suite("retail")
    assert not list(folder.parent.iterdir())


def test_installs_at_once_all_succeed(folder, served):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(installer.install, [folder] * 3))
    assert suite("airline").task_ids == ("0", "1")


def test_the_command_reads_a_windows_checkout(folder, served, tmp_path, monkeypatch, capsys):
    checkout = write_files(tmp_path / "tau", {path: data.replace(b"\n", b"\r\n") for path, data in served.items()})
    served.clear()
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["rollmill", "data", "get", "tau-bench", "--from", str(checkout)])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out == f"{folder}\n"
    assert (folder / "retail/wiki.md").read_bytes() == b"Be fair in retail.\n"

    (checkout / WIKI).write_text("Edited.")
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "wiki.md is not the pinned file" in capsys.readouterr().err


def test_force_repairs_a_damaged_file_and_keeps_others(folder, served):
    installer.install(folder)
    write_files(folder, {"airline/users.json": b'{"u1": {', "mine.txt": b"kept"})
    assert "already there" in CliRunner().invoke(command, ["tau-bench"]).output
    with pytest.raises(InputError, match=r"users\.json.*--force"):
        suite("airline")
    assert CliRunner().invoke(command, ["tau-bench", "--force"]).exit_code == 0
    assert suite("airline").task_ids == ("0", "1")
    assert (folder / "mine.txt").read_text() == "kept"


def test_the_real_checkout_converts_to_the_reference_data(upstream_checkout, benchmark_data, tmp_path):
    installer.install(tmp_path / "tau-bench", str(upstream_checkout))
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "upstream_manifest.json"]
    assert len(written) == 19
    for path in written:
        reference = benchmark_data("tau-bench").parent / path.relative_to(tmp_path)
        assert path.read_bytes().rstrip() == reference.read_bytes().rstrip(), path
