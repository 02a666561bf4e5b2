"""A pytest plugin that fails a run in which a test skipped for a reason that nobody expected."""

import pytest


class SkipCheck:
    def __init__(self, expected):
        """`expected` holds the beginnings of the reasons that are allowed."""
        self._expected = tuple(filter(None, expected))
        self._unexpected = {}

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not reason.startswith(self._expected):
                self._unexpected[report.nodeid] = reason

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)  # a whole module may skip

    def pytest_sessionfinish(self, session):
        if self._unexpected and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._unexpected:
            terminalreporter.section("unexpected skips: provide what they need, or list them in .ci/run", red=True)
            for test, reason in self._unexpected.items():
                terminalreporter.line(f"{test}: {reason}")
