"""What a sandbox's processes see and may do, as bubblewrap's options."""

import os
import re
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from rollmill_envs.sandbox.bubblewrap.layers import ETC_FOLDERS, HOME, IO, USER_ID
from rollmill_envs.sandbox.bubblewrap.space import OWN
from rollmill_envs.sandbox.settings import HIDDEN, Sandbox

_APART = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--disable-userns", "--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1"),
    *("--hostname", "sandbox", "--clearenv"),
)
_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    # Cached bytecode would count as a change, and would hide an edit that was made within the same second.
    "PYTHONDONTWRITEBYTECODE": "1",
    # A thread for each core would make the limits depend on the machine.
    "OMP_NUM_THREADS": "1",
    # With these, a replay makes the same sets and commits. The date is later than any that a repository has.
    "PYTHONHASHSEED": "0",
    "GIT_AUTHOR_DATE": "2035-01-01T00:00:00Z",
    "GIT_COMMITTER_DATE": "2035-01-01T00:00:00Z",
}
_NEEDED = re.compile(r"(/usr(/local)?)?(/(s?bin|lib\w*|share|include))?")


@cache
def system_folders() -> list[Path]:
    return [path for pattern in ("usr", "bin", "sbin", "lib*") for path in Path("/").glob(pattern)]


def is_of_the_system(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in system_folders())


def own_folders(sandbox: Sandbox) -> set[Path]:
    return {path.resolve() for path in (sandbox.suite_folder, *(folder.path for folder in sandbox.folders))}


def covered(sandbox: Sandbox) -> list[Path]:
    """The user's own folders that lie among the system's, as /usr/src/app does in many images."""
    own = [*own_folders(sandbox), Path.cwd(), Path(os.path.expanduser("~")), Path(tempfile.gettempdir())]
    found = {path.resolve() for path in own}
    found = {path for path in found if is_of_the_system(path) and path.is_dir() and not _NEEDED.fullmatch(str(path))}
    return sorted(path for path in found if found.isdisjoint(path.parents))


def options(sandbox: Sandbox, *, grading: bool, mounts: Mapping[str, str]) -> list[str]:
    """`mounts` gives, for each further path, where in the sandbox's space it is."""
    tree, user = f"{OWN}/tree", "0" if sandbox.root else str(USER_ID)
    words, read_only = [*_APART, "--uid", user, "--gid", user], ["/dev"]
    if sandbox.root:
        words += ["--bind", tree, "/"]
    else:
        for folder in system_folders():
            words += ["--symlink", os.readlink(folder)] if folder.is_symlink() else ["--ro-bind", str(folder)]
            words.append(str(folder))
        words += ["--ro-bind", f"{tree}/etc", "/etc", "--bind", f"{tree}/tmp", "/tmp", "--bind", f"{tree}{HOME}", HOME]
        for path in filter(os.path.isdir, ETC_FOLDERS if sandbox.network else ETC_FOLDERS[:1]):
            words += ["--ro-bind", path, path]
        for path in map(str, covered(sandbox)):
            words += ["--tmpfs", path]
            read_only.append(path)
        read_only.append("/")
    # As a mount of its own, the working folder cannot be removed or replaced.
    words += ["--bind", f"{tree}{sandbox.workdir}", sandbox.workdir, "--ro-bind", f"{OWN}/io", IO]
    words += ["--proc", "/proc", "--dev", "/dev", "--bind", f"{OWN}/disk/shm", "/dev/shm"]
    if grading and sandbox.hidden:
        words += ["--ro-bind", f"{OWN}/hidden", HIDDEN]
    for path, place in mounts.items():
        words += ["--ro-bind", place, path]
        real = Path(path).resolve()
        own = {folder for folder in own_folders(sandbox) if folder.is_relative_to(real)}
        for folder in own:  # as with a suite that is installed beside the agent
            if own.isdisjoint(folder.parents):
                read_only.append(str(path / folder.relative_to(real)))
                words += ["--tmpfs", read_only[-1]]
    for path in read_only:  # They are in memory, and have no limit.
        words += ["--remount-ro", path]
    return [*words, "--chdir", "/"]


def variables(sandbox: Sandbox) -> dict[str, str]:
    user = {"HOME": "/root", "USER": "root"} if sandbox.root else {"HOME": HOME, "USER": "sandbox"}
    return _VARIABLES | user | sandbox.env
