"""A sandbox's files and network: namespaces that only this process's descriptors hold, so none can be left behind.

The host has no mount for them. In their mount namespace, /sys is replaced by a folder for the sandbox's own use.
"""

import fcntl
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rollmill_envs.sandbox.backend import SandboxError
from rollmill_envs.sandbox.bubblewrap.helpers import CHANNEL, NOBODY, Helper, owner, program, readable, run_helper
from rollmill_envs.sandbox.bubblewrap.layers import Layers
from rollmill_envs.sandbox.usage import held

OWN = "/sys"
_NS_GET_USERNS = 0xB701
_BYTES_PER_FILE = 4096
_INODE_BYTES = 1024
_KERNEL_BYTES = 1 << 20
"""Roughly, for its namespaces and mounts."""
_MOUNT = """
cd /sys && mount -n -t tmpfs -o size={size},nr_inodes={inodes},mode=755 sandbox disk && echo '<disk>' && read _ &&
mount -n -t overlay -o userxattr,lowerdir={lower},upperdir=disk/upper,workdir=disk/work sandbox tree && echo '<tree>'
"""
_LISTEN = """
import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=1024)
socket.send_fds(socket.socket(fileno=0), [b"!"], [listener.fileno()])
"""


class Space:
    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self._descriptors: dict[str, int] = {}
        self._mounts = 0

    @property
    def folder(self) -> Path:
        """How this process reaches OWN."""
        return Path(f"/proc/self/fd/{self._descriptors['folder']}")

    @property
    def upper(self) -> Path:
        return self.folder / "disk/upper"

    async def open(self, size: int, network: bool, fill: Callable[[Path], Awaitable[None]] | None) -> None:
        """`fill` writes the upper folder before it is mounted."""
        paths = self.layers.paths
        command = [program("bwrap"), "--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"]
        command += ["--info-fd", CHANNEL, "--userns-block-fd", CHANNEL, *["--unshare-net"] * (not network)]
        command += ["--dev-bind", "/", "/", "--tmpfs", OWN]
        for name in ("disk", "tree", "io"):
            command += ["--dir", f"{OWN}/{name}"]
        for place, path in [*enumerate(paths), ("hidden", self.layers.hidden)]:
            command += ["--ro-bind", str(path), f"{OWN}/{place}"] if path else []
        lower = ":".join(map(str, range(len(paths))))
        script = _MOUNT.format(size=size, inodes=size // _BYTES_PER_FILE + 1024, lower=lower)
        helper = Helper([*command, "/bin/sh", "-c", script])
        try:
            pid = await helper.child()
            _map_users(pid)
            await helper.send(b"!")
            await helper.until(b"<disk>\n")
            for name, link in {"folder": f"root{OWN}", "mount": "ns/mnt", "net": "ns/net"}.items():
                if not (name == "net" and network):
                    self._descriptors[name] = os.open(f"/proc/{pid}/{link}", os.O_RDONLY)
            for name in ("upper", "work", "shm"):
                (self.folder / "disk" / name).mkdir()
                os.chown(self.folder / "disk" / name, *owner())
            if fill:
                await fill(self.upper)
            await helper.send(b"\n")
            await helper.until(b"<tree>\n")
        except EOFError as said:
            raise SandboxError(f"The sandbox could not start: {said}") from None
        finally:
            await helper.end()
        self.measure()

    @contextmanager
    def entering(self, *, as_owner: bool = False, only: str = "") -> Iterator[list[str]]:
        """What goes before a command for it to run in here. It is good until that command has started."""
        user = fcntl.ioctl(self._descriptors["mount"], _NS_GET_USERNS)  # Not kept, since descriptors are scarce.
        try:
            spaces = {name: at for name, at in self._descriptors.items() if name != "folder" and name.startswith(only)}
            options = [f"--{name}=/proc/{os.getpid()}/fd/{at}" for name, at in (spaces | {"user": user}).items()]
            becomes_nobody = as_owner and not os.geteuid()
            who = [f"--setuid={NOBODY}", f"--setgid={NOBODY}"] if becomes_nobody else ["--preserve-credentials"]
            yield [program("nsenter"), *options, *who]
        finally:
            os.close(user)

    async def mount(self, paths: Sequence[str]) -> dict[str, str]:
        """Give each of the host's paths a place here, since the sandbox's user may not enter the folders above it."""
        places = {path: f"{OWN}/mount{self._mounts + number}" for number, path in enumerate(paths)}
        self._mounts += len(places)
        for path, place in places.items():
            point = self.folder / os.path.basename(place)
            point.mkdir() if os.path.isdir(path) else point.touch()
        if places:
            script = 'while [ $# -gt 0 ]; do mount -n --rbind "$1" "$2" || exit; shift 2; done'
            with self.entering() as enter:
                words = [word for pair in places.items() for word in pair]
                await run_helper([*enter, "/bin/sh", "-c", script, "sh", *words], "The agent's files cannot be mounted")
        return places

    async def listen(self, port: int) -> socket.socket | None:
        if "net" not in self._descriptors:
            return None
        with self.entering(only="net") as enter:
            libraries = f"LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}"
            helper = Helper([*enter, "env", libraries, sys.executable, "-I", "-S", "-c", _LISTEN, str(port)])
            try:
                await readable(helper.channel.fileno())
                said, descriptors, _, _ = socket.recv_fds(helper.channel, 4096, 1, socket.MSG_CMSG_CLOEXEC)
            finally:
                await helper.end()
        if not descriptors:
            raise SandboxError(f"The gateway cannot listen in the sandbox: {said.decode(errors='replace')}")
        return socket.socket(fileno=descriptors[0])

    def measure(self) -> tuple[int, int]:
        """The bytes and the number of the files that have been written."""
        disk = os.statvfs(self.folder / "disk")
        size, files = (disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree
        held[self] = _KERNEL_BYTES + size + files * _INODE_BYTES
        return size, files

    def close(self) -> None:
        held.pop(self, None)
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self.layers.release()


def _map_users(pid: int) -> None:
    """Whoever we are is root in there. The real root also needs the user whom commands run as."""
    maps = {"uid_map": f"0 {os.geteuid()} 1\n", "gid_map": f"0 {os.getegid()} 1\n"}
    if os.geteuid():
        maps = {"setgroups": "deny"} | maps
    else:
        maps = {name: f"{text}{NOBODY} {NOBODY} 1\n" for name, text in maps.items()}
    for name, text in maps.items():
        Path(f"/proc/{pid}/{name}").write_text(text)
