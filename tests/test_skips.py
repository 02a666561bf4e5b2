import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("expected", "processes", "named"),
    [("needs a G\nneeds a TPU", 0, []), ("needs a G\n\n", 1, ["TPU"]), ("needs a TPU", 1, ["GPU"])],
)
def test_only_an_unexpected_skip_of_a_test_or_a_module_fails_the_run(tmp_path, expected, processes, named):
    (tmp_path / "test_one.py").write_text("import pytest\ndef test_it(): pytest.skip('needs a GPU')")
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('absent', reason='needs a TPU')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-p", "xdist.plugin", "-n", str(processes)]
    env = os.environ | {
        "ROLLMILL_EXPECTED_SKIPS": expected,
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == bool(named), result.stdout
    assert [name for name in ("GPU", "TPU") if f": needs a {name}" in result.stdout] == named
