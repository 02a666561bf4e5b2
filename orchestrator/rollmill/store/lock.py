"""One process at a time works on a run, and a dead one's lock blocks nobody."""

import fcntl
import os
import socket
import threading
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from rollmill.store.folder import Folder, LocalFolder
from rollmill_envs.errors import InputError

_NAME = "lock"


class Holder(msgspec.Struct):
    host: str
    pid: int
    token: str = ""
    renewed_at: float = 0.0
    pid_space: str = ""
    """Where `pid` means this process. Machines and containers can share a host name."""

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


def _pid_space() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # not Linux
        return ""


class Lock(ABC):
    took_over = False
    """From a process that never let go, and whose last write may still arrive."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._me = Holder(socket.gethostname(), os.getpid(), uuid.uuid4().hex, pid_space=_pid_space())

    @abstractmethod
    def holder(self) -> Holder | None:
        """The live process that is on the run."""

    @abstractmethod
    def acquire(self) -> None: ...

    @abstractmethod
    def confirm(self) -> None:
        """Keep the lock, or raise OSError if it was lost. Call before each write."""

    @abstractmethod
    def release(self) -> None: ...

    @property
    def token(self) -> str:
        return self._me.token

    def has_token(self, token: str) -> bool:
        """Whether the directory that this process sees was last locked with it."""
        recorded = self._recorded()
        return recorded is not None and recorded.token == token

    def is_foreign(self) -> bool:
        """Someone else's file has the lock's name."""
        try:
            return bool(self._folder.read(_NAME)) and self._recorded() is None
        except FileNotFoundError:
            return False

    def _recorded(self) -> Holder | None:
        try:
            return msgspec.json.decode(self._folder.read(_NAME), type=Holder)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _refusal(self) -> InputError:
        who = self._recorded() or "another process"
        return InputError(f"{self._folder.location} is in use by {who}: stop it, or use another run directory")


class FileLock(Lock):
    """The kernel drops it when its process dies. The directory is locked too, since people remove lock files."""

    def __init__(self, folder: LocalFolder) -> None:
        super().__init__(folder)
        self._path = folder.root / _NAME

    def holder(self) -> Holder | None:
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass
        except BlockingIOError:
            return self._recorded()
        return None

    def acquire(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with ExitStack() as held:
                self._directory = _locked_directory(self._path.parent, held)
                self._lock_file(held)
                self._held = held.pop_all()
        except BlockingIOError:
            raise self._refusal() from None

    def confirm(self) -> None:
        if _is_at(self._file, self._path):
            return
        # A file in its place is another writer's: a lock on a directory may not reach other machines.
        if self._directory is None or not _is_at(self._directory, self._path.parent) or self._path.exists():
            raise OSError("its lock was removed, so another process may be on the run")
        self._lock_file(self._held)

    def release(self) -> None:
        self._held.close()

    def _lock_file(self, held: ExitStack) -> None:
        file = held.enter_context(self._path.open("ab", buffering=0))
        _lock(file.fileno(), held)
        file.truncate(0)
        file.write(msgspec.json.encode(self._me))
        self._file = file.fileno()


def _lock(descriptor: int, held: ExitStack) -> None:
    """Raises BlockingIOError if another process has it."""
    for tries_left in reversed(range(10)):  # `holder` takes the lock for an instant
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if not tries_left:
                raise
            time.sleep(0.02)
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough if a tool has forked


def _locked_directory(path: Path, held: ExitStack) -> int | None:
    """None on a file system that cannot lock a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        _lock(descriptor, held)
    except BlockingIOError:
        raise
    except OSError:
        return None
    return descriptor


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


class LeaseLock(Lock):
    """Object stores have no locks, so the holder renews a lease and others watch it."""

    RENEWAL_S = 2.0
    EXPIRY_S = 20.0
    _SETTLE_S = 0.5

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._lapsed = False

    def holder(self) -> Holder | None:
        lease = self._recorded()
        if lease and not self._died_here(lease) and time.time() - lease.renewed_at < self.EXPIRY_S:
            return lease
        return None

    def acquire(self) -> None:
        # Watching for a renewal needs no agreement between two machines' clocks.
        asked, lease, deadline = time.time(), self._recorded(), time.monotonic() + self.EXPIRY_S
        while lease and not self._died_here(lease) and time.monotonic() < deadline:
            time.sleep(self._SETTLE_S)
            asked, seen, lease = time.time(), lease, self._recorded()
            if lease and lease != seen:
                raise self._refusal()
        self.took_over = lease is not None
        self._renew()
        # Of two that start together, the later write wins. If it was slow, the other goes on until its next renewal.
        time.sleep(self._SETTLE_S + self.RENEWAL_S * (time.time() - asked > self._SETTLE_S))
        if self._recorded() != self._me:
            raise self._refusal()
        threading.Thread(target=self._keep, name="rollmill-lease", daemon=True).start()

    def confirm(self) -> None:
        with self._renewing:
            asked, renewed_at = time.time(), self._me.renewed_at
            if not (0 <= asked - renewed_at < self.RENEWAL_S or self._lapsed or self._released.is_set()):
                if not self.has_token(self.token):
                    raise OSError("another process has taken over the run")
                try:
                    self._renew()
                finally:  # a renewal that was both late and slow may have replaced a successor's lease
                    self._lapsed = time.time() > max(renewed_at + self.EXPIRY_S, asked + self._SETTLE_S)
            if self._lapsed:
                raise OSError("its lease lapsed, so another process may have been on the run")

    def release(self) -> None:
        with self._renewing:
            self._released.set()
        if not self._lapsed and self.has_token(self.token):
            self._folder.remove(_NAME)

    def _keep(self) -> None:
        """Opening or closing a run can take longer than a lease lasts, with no write to confirm."""
        while not self._released.wait(self.RENEWAL_S / 2):
            with suppress(OSError):  # the next write meets it too
                self.confirm()

    def _renew(self) -> None:
        lease = msgspec.structs.replace(self._me, renewed_at=time.time())
        self._folder.publish(_NAME, msgspec.json.encode(lease))
        self._me = lease

    def _died_here(self, lease: Holder) -> bool:
        import psutil

        here = (lease.host, lease.pid_space) == (self._me.host, self._me.pid_space)
        return here and not psutil.pid_exists(lease.pid)


def lock_for(folder: Folder) -> Lock:
    return FileLock(folder) if isinstance(folder, LocalFolder) else LeaseLock(folder)
