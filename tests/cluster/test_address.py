"""`--address` against a cluster on loopback."""

import os
import subprocess
import sys

from tests.cluster.lab import cluster_environment
from tests.support.counter import cli, outcomes, write_sweep


def test_a_sweep_joins_a_cluster_and_takes_its_files_along(tmp_path, model):
    folder = tmp_path / "suite"
    # The driver's copy changes once it is packed, so the worker has to ask for the archive.
    sweep = write_sweep(
        folder, model, tool="return Path(__file__).with_name('price.csv').read_text()", run={"workers": 1}
    )
    (folder / "price.csv").write_text("as packed")
    prelude = f"""
from pathlib import Path
from rollmill_workers.host.bundle import Bundle
pack = Bundle.pack
Bundle.pack = lambda self: (pack(self), Path({str(folder / "price.csv")!r}).unlink())[0]
"""
    env = os.environ | cluster_environment(tmp_path / "home") | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-m", "rollmill.cluster.head"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as head:
        address = head.stdout.readline().strip()
        result = cli("run", sweep, "--out", tmp_path / "run", "--address", address, env=env, prelude=prelude)
        assert result.returncode == 0, result.stderr
        assert head.poll() is None
    rows = outcomes(tmp_path / "run")
    assert len(rows) == 6 and all("as packed" in row["messages"] for row in rows)
