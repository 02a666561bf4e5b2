"""The `rollmill` command. Each subcommand is `command` in the module of its name, imported only when it is asked for.

`command` is a function with typer's annotations, or a `typer.Typer` of further subcommands.
"""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from keyword import iskeyword
from typing import TYPE_CHECKING

from rollmill.terminal import plain
from rollmill_envs.errors import InputError

if TYPE_CHECKING:
    import typer

BAD_INPUT = 2
WORK_LEFT = 3
GATE_FAILED = 4
_TYPER_INTERRUPTED = 130
_SECONDS_FOR_THREADS = 2

COMMANDS = {
    "demo": "Run a small sweep against the simulated model.",
    "init": "Write a starter sweep and suite.",
    "run": "Run a sweep file, or one suite on one model.",
    "resume": "Do what is left of a run.",
    "status": "Say what is done, in error and left in a run.",
    "cancel": "End one live trial.",
    "report": "Print the ablation table of one or more runs.",
    "compare": "Compare each arm with its earlier self.",
    "view": "Browse runs in a local viewer.",
    "show": "Print one trial: its conversation, checks and state.",
    "sql": "Query a run's trials with SQL.",
    "import": "Make a run of another tool's result files.",
    "export": "Write a run's trials in another tool's format.",
    "regrade": "Apply a changed grader to the trials of a run.",
    "fork": "Go on from a step of a stored trial, or find the reply that lost it.",
    "audit": "Find tasks that are unsolvable or pass for free.",
    "data": "Get benchmark data.",
    "simulate": "Serve the simulated model for a sweep.",
    "serve": "Serve suites to OpenEnv clients, and the RL feed over HTTP.",
}


def main() -> None:
    code = 1
    try:
        _run_command()
    except SystemExit as ending:  # Every command ends with one, unless it has a bug.
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    finally:
        timer = threading.Timer(_SECONDS_FOR_THREADS, _stop_waiting_for_threads, [code])
        timer.daemon = True
        timer.start()
        atexit.register(_after_threads, timer, code)


def _after_threads(timer: threading.Timer, code: int) -> None:
    timer.cancel()
    # Ray waits for a lost head in native code, which can crash when Python is taken down around it.
    if (connect := sys.modules.get("rollmill.cluster.connect")) and connect.lost_its_cluster.is_set():
        _exit_now(code)


def _stop_waiting_for_threads(code: int) -> None:
    """Python would wait without end for a thread that a suite's code has left running."""
    if threading._SHUTTING_DOWN:  # type: ignore[attr-defined]  # Not if a program called `main` and went on.
        _exit_now(code)


def _exit_now(code: int) -> None:
    atexit.unregister(_after_threads)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _run_command() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Transcripts hold characters that a locale may lack.
    wanted = sys.argv[1] if len(sys.argv) > 1 else ""
    gc.set_threshold(100_000)  # Modules, states and tasks stay alive, so frequent collections would only walk them.
    if wanted in ("status", "report", "compare", "show", "sql", "import", "view") and "numpy" not in sys.modules:
        _start_lightly()
    try:
        _application(wanted)(prog_name="rollmill")
    except InputError as error:
        _complain(f"error: {error}")
        sys.exit(BAD_INPUT)
    except Exception:
        import traceback

        _complain(traceback.format_exc().rstrip())
        sys.exit(1)
    except (KeyboardInterrupt, SystemExit) as ending:
        if isinstance(ending.__context__, BrokenPipeError):  # As under `| head`. typer's 1 would mean a bug.
            sys.exit(128 + signal.SIGPIPE)
        if isinstance(ending, SystemExit) and ending.code != _TYPER_INTERRUPTED:
            raise
        advice = " To resume, give the same command again." * (wanted in ("demo", "run", "resume", "regrade", "fork"))
        print(f"Stopped.{advice}", file=sys.stderr)
        sys.exit(WORK_LEFT)


def _complain(text: str) -> None:
    from rollmill_envs.secret_filter import hide

    print(plain(hide(text)), file=sys.stderr)


class _WithoutPandas:
    """pyarrow imports pandas wherever it is installed, which takes longer than a whole small report."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def _start_lightly() -> None:
    """Imports are most of a short command's time, and these commands run nobody else's code."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _WithoutPandas())
    atexit.register(gc.freeze)


def _application(wanted: str) -> "typer.Typer":
    import typer

    # Plain help spares importing rich, and plain tracebacks show no locals, which may hold keys.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @app.callback()
    def root(
        version: bool = typer.Option(False, "--version", help="Print the version.", callback=_print_version),
    ) -> None:
        """Run tool-using agents against stateful environments, and grade the state they leave."""

    if wanted not in COMMANDS:
        for name, summary in COMMANDS.items():
            app.command(name, help=summary)(_listed_only)
        return app
    # A name that Python reserves, such as `import`, has a module with a trailing underscore.
    command = import_module(f"rollmill.cli.{wanted}{'_' * iskeyword(wanted)}").command
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=wanted)
    else:
        app.command(wanted)(command)
    return app


def _listed_only() -> None:
    raise InputError("the command comes first, as in `rollmill run sweep.yaml`.")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"rollmill {version('rollmill')}")
        sys.exit(0)
