import json
import os
import subprocess
import sys

import pytest

from tests.support import containment
from tests.support.sandboxes import EXAMPLE

ORDINARY = 54321


@pytest.mark.parametrize("user", {os.geteuid(), os.geteuid() or ORDINARY})
def test_commands_are_contained_and_their_neighbours_are_scored(user, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "the host's secret")
    if user == os.geteuid():
        seen = containment.observe()
    else:
        command = [sys.executable, "-m", containment.__name__, str(user)]
        seen = json.loads(subprocess.run(command, cwd=EXAMPLE.parents[1], stdout=subprocess.PIPE, check=True).stdout)
    said = {name: texts[0] for name, texts in seen["said"].items()}

    assert (seen["user"], seen["connected"]) == (user, False)
    assert seen["host"] == {"marker": "the host's secret", "files/kept/old": "old"}
    assert "host's secret" not in json.dumps([seen["said"], seen["changes"]])
    assert seen["passed"] == [name for name in said if name.startswith("neighbour")] != []
    assert {texts[1] for texts in seen["said"].values() if texts[1:]} == {"alive"}

    assert said["rights"].count("0000000000000000") == 5
    assert "NoNewPrivs:\t1" in said["rights"] and "unshare failed" in said["rights"]
    assert said["descriptors"].split() == ["0", "1", "2", "3"]
    assert "wrote" not in said["write"]
    assert "Connection refused" in said["connect"]
    assert 0 < said["processes"].count("started") < 24
    assert int(said["disk"].split()[0]) <= 4 << 20 and said["disk"].count("No space left") == 2
    assert int(said["files"]) < 2100
    assert len(said["output"]) < 9000 and said["output"].endswith("[stopped at the limit on output]")
    assert "MemoryError" in said["memory at once"]
    assert said["memory together"].endswith("[stopped at the limit on memory]")
    assert all("key='kept/old', field='', kind='removed'" in seen["changes"][name] for name in ("link", "shut out"))
    assert "kept/in/f" in seen["changes"]["shut out"]
