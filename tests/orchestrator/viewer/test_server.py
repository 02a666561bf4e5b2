import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import psutil
import pytest
from aiohttp import ClientSession
from yarl import URL

from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.server import serve
from rollmill_envs.errors import InputError
from tests.support.viewed_runs import two_arms


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewed")
    (folder / "notes.txt").write_text("beside the run")
    two_arms(folder / "run")
    before = files_in(folder)
    command = [sys.executable, "-m", "rollmill", "view", str(folder / "run"), "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, URL(process.stdout.readline().strip())
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert files_in(folder) == before


def ask(viewer, path, method="GET", root=None, **headers):
    connection = HTTPConnection("127.0.0.1", viewer[1].port, timeout=60)
    connection.request(method, (viewer[1].path if root is None else root) + path, headers=headers)
    with connection.getresponse() as response:
        result = response.status, response.headers, response.read().decode()
    connection.close()
    return result


def test_it_listens_only_on_loopback(viewer):
    assert {found.laddr.ip for found in viewer[0].net_connections() if found.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 200), ("[::1]", 200), ("example.invalid", 403), ("localhost.example.invalid", 403), ("", 403)],
)
def test_the_host_header_must_name_this_machine(viewer, host, status):
    assert ask(viewer, "/trials", Host=host)[0] == status


@pytest.mark.parametrize("path", ["/", "/trials", "/trial.json?id=shop/weak/7/0", "/viewer.css"])
def test_nothing_is_served_without_the_token(viewer, path):
    assert [ask(viewer, path, root=root)[0] for root in (None, "", viewer[1].path[:-1], "/%ff")] == [200, 401, 401, 401]


async def test_a_browsers_ticket_works_once(tmp_path):
    async with serve(SnapshotCache([two_arms(tmp_path).location]), 0, "ticket") as url, ClientSession() as session:
        first, second = [await session.get(URL(url).with_path("/ticket")) for _ in range(2)]
        assert (first.status, str(first.url), second.status) == (200, f"{url}/", 401)


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_it_is_read_only(viewer, method):
    assert ask(viewer, "/", method)[0] == 405


@pytest.mark.parametrize(
    "path",
    ["/run.json", "/../notes.txt", "/viewer.css/../../server.py", "/%2e%2e/notes.txt", "/trial.json?id=../notes.txt"],
)
def test_no_address_names_a_file(viewer, path):
    status, headers, text = ask(viewer, path)
    assert status == 404 and "beside the run" not in text
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")


async def test_a_taken_port_is_avoided_unless_it_was_asked_for(tmp_path, monkeypatch):
    snapshots = SnapshotCache([two_arms(tmp_path).location])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr("rollmill.viewer.server.DEFAULT_PORT", port)
        async with serve(snapshots) as url:
            assert URL(url).port != port
        with pytest.raises(InputError, match="choose another --port"):
            async with serve(snapshots, port):
                pass
