"""The read-only layers under sandboxes. A process makes each once, owned by the user whom commands run as."""

import atexit
import os
import shutil
import stat
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollmill_envs.disk.files import walk
from rollmill_envs.disk.folder import Folder, modes_of_a_copy
from rollmill_envs.disk.scratch import scratch
from rollmill_envs.disk.tree import Tree
from rollmill_envs.sandbox.backend import SandboxError
from rollmill_envs.sandbox.bubblewrap.helpers import NOBODY, owner, program
from rollmill_envs.sandbox.settings import HIDDEN, Sandbox

HOME, USER_ID = "/home/sandbox", 1000
"""On the host's programs. In an image, commands are its root."""
IO = "/.rollmill"
ETC_FOLDERS = ("/etc/alternatives", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust/extracted")
_ETC = {
    "passwd": f"sandbox:x:{USER_ID}:{USER_ID}::{HOME}:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "group": f"sandbox:x:{USER_ID}:\nnogroup:x:65534:\n",
}
_KEPT_UNUSED = 8


@dataclass
class _Layer:
    folder: Path
    tree: Tree | None
    users: int = 0


_layers: dict[object, _Layer] = {}
_making, _counting = threading.Lock(), threading.Lock()


class Layers:
    """Those of one sandbox, which stay until its `release`. Making them blocks."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._held: list[_Layer] = []
        root, files, hidden = sandbox.root, sandbox.files, sandbox.hidden
        try:
            image = root
            if root and not (root.is_dir() and root.stat().st_uid == owner()[0]):
                image = self._hold(sandbox.root_digest, partial(_unpack, root)).folder / "layer"
            key = (files and (files.path, files.original.digest), image, sandbox.workdir, sandbox.network)
            top = self._hold(key, partial(_make_top, sandbox, image))
            self.hidden = (
                self._hold(hidden.original.digest, partial(_copy, hidden)).folder / "layer" if hidden else None
            )
        except BaseException:
            self.release()
            raise
        assert top.tree
        self.start = top.tree
        """The working folder as it begins."""
        self.paths = [top.folder / "layer", *filter(None, [image])]
        """From the top down."""

    def _hold(self, key: object, make: Callable[[Path], Tree | None]) -> _Layer:
        with _making:
            with _counting:
                if layer := _layers.pop(key, None):
                    layer.users += 1
                    _layers[key] = layer  # now the most recent
            if layer is None:
                remove_unused(keep=_KEPT_UNUSED)
                layer = _layers[key] = _make(make)
        self._held.append(layer)
        return layer

    def release(self) -> None:
        with _counting:
            while self._held:
                self._held.pop().users -= 1


@atexit.register
def remove_unused(keep: int = 0) -> None:
    with _counting:
        unused = [key for key, layer in list(_layers.items()) if not layer.users]
        removed = [_layers.pop(key) for key in unused[: max(0, len(unused) - keep)]]
    for layer in removed:
        scratch.remove(layer.folder)


def _make(make: Callable[[Path], Tree | None]) -> _Layer:
    folder = scratch.make()
    try:
        tree = make(folder / "layer")
        if not os.geteuid():
            _give_away(folder)
    except BaseException:
        scratch.remove(folder)
        raise
    return _Layer(folder, tree, users=1)


def _give_away(folder: Path) -> None:
    try:
        for name, _ in walk(folder):
            os.lchown(folder / name, *owner())
    except OSError as error:
        raise SandboxError(
            f"Root runs commands as user {NOBODY}, and cannot give it files: {error.strerror}"
        ) from error


def _copy(folder: Folder, target: Path) -> None:
    assert isinstance(folder.original, Tree)
    folder.original.copy(target, modes_of_a_copy(folder.original, stat.S_IWUSR))  # Commands have the umask 022.


def _unpack(root: Path, target: Path) -> None:
    target.mkdir()
    if root.is_dir():
        command = [program("cp"), "-a", "--no-preserve=ownership,xattr", "--reflink=auto", f"{root}/.", str(target)]
    else:
        command = [program("tar"), "-xpf", str(root), "-C", str(target), "--no-same-owner", "--force-local"]
        command += ["--anchored", "--exclude=dev/*", "--exclude=./dev/*"]  # Only root could make their nodes.
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        raise SandboxError(f"The root {root} cannot be unpacked: {done.stderr[:500].strip()}")
    target.chmod(0o755)


def _make_top(sandbox: Sandbox, image: Path | None, layer: Path) -> Tree:
    """The working folder, the places for mounts, and what a shell needs of /etc."""
    workdir = layer / sandbox.workdir.lstrip("/")
    homes = ["/root"] if image else [HOME, *filter(os.path.isdir, ETC_FOLDERS)]
    for folder in (os.path.dirname(sandbox.workdir), "/etc", "/tmp", "/proc", "/dev", IO, *homes):
        os.makedirs(f"{layer}{folder}", exist_ok=True)
    (layer / "tmp").chmod(0o1777)
    if image:
        (layer / HIDDEN.lstrip("/")).mkdir()
    for name, text in ({} if image else _ETC).items():
        (layer / "etc" / name).write_text(text)
    (layer / "etc/hosts").write_text("127.0.0.1 localhost sandbox\n::1 localhost\n")
    for name in ["ld.so.cache"] * (not image) + ["resolv.conf", "hosts"] * sandbox.network:
        with suppress(FileNotFoundError):
            shutil.copyfile(f"/etc/{name}", layer / "etc" / name)
    own = _workdir_of(image, sandbox) if image else None
    if sandbox.files:
        if workdir.exists():
            workdir.rmdir()
        _copy(sandbox.files, workdir)
    else:
        workdir.mkdir(exist_ok=True)
    return Tree(own or workdir)


def _workdir_of(image: Path, sandbox: Sandbox) -> Path | None:
    """The image's own working folder, if it has one with anything in it."""
    if not os.path.lexists(image / "bin"):
        raise SandboxError(
            f"The root {sandbox.root} has no /bin. Give a file system, as from `docker export`, not `docker save`."
        )
    workdir = image.resolve() / sandbox.workdir.lstrip("/")
    if workdir.resolve() != workdir:
        raise SandboxError(f"In the root, {sandbox.workdir} goes through a link. Give its real path as `workdir`.")
    if not (workdir.is_dir() and any(workdir.iterdir())):
        return None
    if sandbox.files:
        raise SandboxError(f"The root already has {sandbox.workdir}. Leave `files` out, or give another `workdir`.")
    return workdir
