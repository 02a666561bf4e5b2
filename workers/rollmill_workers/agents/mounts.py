"""What a program in a sandbox needs of the host: the files that its command names, and their Python.

Never a whole folder of the sweep's, which holds the suite and its answers.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")
OF_THE_HOST = ("{dir}/", "{python}")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_OF_AN_INSTALLATION = ("bin", "lib", "lib64", "pyvenv.cfg")
_HOME = re.compile(r"^home\s*=\s*(.+)$", re.MULTILINE)
_INTERPRETER = re.compile(rb"#!\s*(/\S+)")


def on_the_host(command: Sequence[str], *, has_root: bool) -> tuple[list[str], list[str]]:
    """The command, and those of its words that name files of the host's. Placeholders are still in both."""
    first, *rest = command
    if has_root and not first.startswith(OF_THE_HOST):
        return list(command), [word for word in rest if word.startswith(OF_THE_HOST)]
    if os.sep not in first and not shutil.which(first, path=_SYSTEM_PATH):
        first = shutil.which(first) or first
    scripts = [
        word for word in rest if word.startswith(OF_THE_HOST) or (os.path.isabs(word) and word.endswith(SCRIPTS))
    ]
    return [first, *rest], [first] * first.startswith((os.sep, *OF_THE_HOST)) + scripts


def needed_paths(files: Iterable[str], mounts: Iterable[str]) -> list[str]:
    """Absolute paths, of which none lies in another."""
    found = {Path(os.path.normpath(path)) for path in mounts}
    pending, seen = [Path(os.path.normpath(file)) for file in files], set()
    while pending:
        if (file := pending.pop()) not in seen and file.is_file():
            seen.add(file)
            found.update(_with_installation(file))
            pending += _runs_on(file)
    return sorted(str(path) for path in found if found.isdisjoint(path.parents))


def _with_installation(file: Path) -> list[Path]:
    prefix = file.parent.parent
    if file.parent.name == "bin" and prefix != prefix.parent and any(prefix.glob("lib/python3*")):
        return [prefix / name for name in _OF_AN_INSTALLATION if (prefix / name).exists()]
    return [file]


def _runs_on(file: Path) -> Iterator[Path]:
    if file.is_symlink():
        yield Path(os.path.normpath(file.parent / file.readlink()))
    with suppress(OSError):
        if home := _HOME.search((file.parent.parent / "pyvenv.cfg").read_text()):
            yield Path(home[1].strip(), "python3")
    with suppress(OSError), file.open("rb") as opened:
        # A shell, or `env`, is the sandbox's own.
        if (line := _INTERPRETER.match(opened.read(512))) and not line[1].startswith((b"/bin/", b"/usr/bin/")):
            yield Path(os.fsdecode(line[1]))
