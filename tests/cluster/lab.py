"""Several machines on one: a network and a mount namespace for each, on a bridge that leads nowhere else.

The test's own thread moves into the bridge's namespace. What it serves on loopback, the machines reach at `HUB`.
"""

import ctypes
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

HUB = "10.77.0.254"
PORT = 6379
METRICS_PORT = 8080
BIN = Path(sys.executable).parent


def sh(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def from_afar(url):
    return url.replace("127.0.0.1", HUB)


def cluster_environment(home):
    """With this file in its home, and usage reports off, a head asks no cloud's metadata address."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }


def kill_all(pids):
    for pid in pids:
        with suppress(psutil.Error):
            psutil.Process(pid).kill()


class Machine:
    def __init__(self, lab, number):
        self.lab, self.ip, self.namespace = lab, f"10.77.0.{number}", f"{lab.name}-{number}"
        self.disk = lab.root / "disks" / str(number)
        self.disk.mkdir(parents=True)
        sh("ip", "netns", "add", self.namespace)
        lab.undo.callback(sh, "ip", "netns", "delete", self.namespace)
        lab.undo.callback(self.kill)
        sh("ip", "link", "add", f"v{number}", "type", "veth", "peer", "name", "eth0", "netns", self.namespace)
        sh("ip", "link", "set", f"v{number}", "master", "hub", "up")
        for step in (f"address add {self.ip}/24 dev eth0", "link set eth0 up", "link set lo up"):
            sh("ip", "-n", self.namespace, *step.split())

    def command(self, *words, hidden=()):
        """Each machine sees its own disk at one path, and no other machine's."""
        mounts = [["mount", "--bind", self.disk, self.lab.root / "disk"]]
        mounts += [["mount", "-t", "tmpfs", "none", path] for path in (self.lab.root / "disks", *hidden)]
        script = " && ".join([*(shlex.join(map(str, mount)) for mount in mounts), 'exec "$@"'])
        return ["ip", "netns", "exec", self.namespace, "unshare", "--mount", "sh", "-c", script, "-", *map(str, words)]

    def start_ray(self, *options, cpus=1, hidden=(), env=None):
        """Ray's processes never see the driver's files, not even on the driver's machine."""
        words = [BIN / "ray", "start", f"--node-ip-address={self.ip}", f"--num-cpus={cpus}", "--num-gpus=0"]
        words += ["--object-store-memory=100000000", '--resources={"TPU": 0}', *options]
        command, log = self.command(*words, hidden=[*self.lab.private, *hidden]), self.disk / "start.log"
        for _ in range(3):  # on a busy machine, Ray's parts give up waiting for each other
            with log.open("w") as file:
                if not subprocess.call(command, env=self.lab.env | (env or {}), cwd="/", stdout=file, stderr=file):
                    return
            self.kill()
        raise AssertionError(log.read_text())

    def start(self, *words, env=None, **options):
        """Run a command of this Python's environment, as the user would."""
        command = self.command(BIN / words[0], *words[1:])
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.lab.project} | options
        return subprocess.Popen(command, env=self.lab.env | (env or {}), text=True, **options)

    def run(self, *words, **options):
        process = self.start(*words, **options)
        out, err = process.communicate(timeout=400)
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def pids(self):
        return set(map(int, sh("ip", "netns", "pids", self.namespace).split()))

    def workers(self):
        found = []
        for pid in self.pids():
            with suppress(psutil.Error):
                if "ray::RayWorker" in " ".join(psutil.Process(pid).cmdline()):
                    found.append(pid)
        return found

    def kill(self, sparing=()):
        while pids := self.pids() - set(sparing):
            kill_all(pids)

    @contextmanager
    def cut_off(self, *, reaching=()):
        """Drop every packet without a word, but for those to and from `reaching`."""
        spared = ", ".join([self.ip, "127.0.0.1", *reaching])
        rules = f"""table ip cut {{
            chain in {{ type filter hook input priority 0; ip saddr != {{ {spared} }} drop; }}
            chain out {{ type filter hook output priority 0; ip daddr != {{ {spared} }} drop; }}
        }}"""
        sh("ip", "netns", "exec", self.namespace, "nft", "-f", "-", input=rules)
        try:
            yield
        finally:
            sh("ip", "netns", "exec", self.namespace, "nft", "delete", "table", "ip", "cut")


class Lab:
    def __init__(self, undo):
        self.undo, self.name, self.machines = undo, f"rollmill-{secrets.token_hex(3)}", []
        self.root = Path(tempfile.mkdtemp(prefix="lab-", dir="/tmp"))  # short, for Ray's sockets
        undo.callback(shutil.rmtree, self.root)
        self.project = self.root / "project"
        self.private = [self.project, *filter(None, [os.environ.get("ROLLMILL_DATA")])]
        """What only the driver sees."""
        for folder in (self.project, self.root / "disk"):
            folder.mkdir()
        self.home = self.root / "home"
        self.env = cluster_environment(self.home) | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.root / "disk"),
            "OPENBLAS_NUM_THREADS": "1",
        }
        sh("ip", "netns", "add", self.name)
        undo.callback(sh, "ip", "netns", "delete", self.name)
        undo.callback(_enter, undo.enter_context(open("/proc/thread-self/ns/net")))  # noqa: SIM115
        with open(f"/run/netns/{self.name}") as namespace:
            _enter(namespace)
        for step in ("link set lo up", "link add hub type bridge", f"address add {HUB}/24 dev hub", "link set hub up"):
            sh("ip", *step.split())
        Path("/proc/sys/net/ipv4/conf/hub/route_localnet").write_text("1")
        rule = f"type nat hook prerouting priority -100; ip daddr {HUB} dnat to 127.0.0.1;"
        sh("nft", "-f", "-", input=f"table ip hub {{\nchain serve {{ {rule} }}\n}}")

    def machine(self):
        self.machines.append(Machine(self, len(self.machines) + 1))
        return self.machines[-1]

    def start_head(self, *options):
        self.head = self.machine()
        self.address = f"{self.head.ip}:{PORT}"
        options = options or ["--include-dashboard=false"]
        self.head.start_ray("--head", f"--port={PORT}", *options, cpus=0)
        return self.head

    def start_nodes(self, count, **options):
        return self.join([self.machine() for _ in range(count)], **options)

    def join(self, machines, **options):
        for machine in machines:
            machine.start_ray(f"--address={self.address}", **options)
        return machines


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")


@contextmanager
def open_lab():
    with ExitStack() as undo:
        yield Lab(undo)
