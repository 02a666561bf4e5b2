"""`run.json`: what a run is meant to hold."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from rollmill.store.folder import Folder
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Training

FORMAT_VERSION = 2


class CellRecord(Struct, kw_only=True):
    """One arm on one suite. Its rows are those with this `suite` and `stored_arm`."""

    suite: str
    arm: str
    stored_arm: str = ""
    """The name that the arm had when it first ran, which its rows keep."""
    factors: dict[str, str]
    """Current factors. Rows written before the sweep gained an axis have fewer."""
    tasks: int
    repeats: int
    baseline: bool = False
    simulated: bool = False
    notes: list[str] = []
    findings: list[str] = []
    """What the check of sampled tasks found at the latest start, as sentences for the report."""
    aside_domains: list[str] = []
    training: Training = "allowed"
    id: str = ""
    settings: dict[str, Any] = {}
    """All that the arm means, by dotted name."""
    option_defaults: dict[str, str] = {}
    """Digests of the defaults of the agent's options, by dotted name. `settings` has only values that differ."""
    written_options: list[str] = []
    """Those that the arm sets, even if to their default."""
    models: dict[str, tuple[str, str]] = {}
    """For each role's section, the model's name in the sweep and a digest of its URLs."""
    suite_identity: dict[str, str] = {}
    first_suite_hash: str = ""
    """Part of its trial ids, which stay when a change is accepted. Empty in format 1."""
    tasks_key: str = ""
    """Where `tasks.json` has its tasks."""
    stopped_after: int | None = None
    """The repeats after which `stop_early` stopped it."""
    stop_basis: str = ""
    """A digest of the plan for which that was decided."""

    def __post_init__(self) -> None:
        self.stored_arm = self.stored_arm or self.arm

    @property
    def planned_repeats(self) -> int:
        return self.stopped_after or self.repeats

    @property
    def planned(self) -> int:
        return self.tasks * self.planned_repeats

    @property
    def saved(self) -> int:
        """The trials that `stop_early` took out of the plan."""
        return self.tasks * self.repeats - self.planned


class Finding(Struct):
    """How a search for the reply that lost a trial ended."""

    step: int | None
    """The reply, from 1. None unless the search is sure of it."""
    chances: dict[int, float]
    """Of the likeliest replies, in that order."""
    any_passed: bool
    passes_whole: bool = False
    """The fork that kept every reply passed."""


class ForkRecord(Struct, kw_only=True):
    """The stored trial from which all of a run's trials go on."""

    run: str
    run_id: str
    trial_id: str
    arm: str
    task_id: str
    seed: int
    replies: int
    step: int | None
    """How many of its replies they keep. None in a search, which has a cell for each number."""
    changes: list[str] = []
    """Since that trial, as clauses for the report."""
    finding: Finding | None = None


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    id: str = ""
    """Drawn when the run is first started. It stays when the run grows or moves."""
    kind: Literal["sweep", "feed", "evaluation", "regrade", "fork", "import"] = "sweep"
    cells: list[CellRecord]
    dropped_cells: list[CellRecord] = []
    """Arms that the sweep no longer has. Their rows stay, and count again if they come back."""
    sweep: dict[str, Any] = {}
    """The resolved sweep, from which `resume` plans."""
    regraded_from: str | None = None
    """The run whose trials a regrade plays back."""
    regraded_id: str | None = None
    reused_from: str | None = None
    """The run whose replies were kept wherever the request was the same."""
    reused_id: str | None = None
    """None once this run has gone on without that one."""
    fork: ForkRecord | None = None
    unchecked_changes: list[str] = []
    """Changes that a resume went on with although no replay could check them, as sentences for the report."""
    versions: dict[str, str] = {}
    """Of rollmill, Python and the main libraries. Data versions are in each cell's `suite_identity`."""

    @property
    def paid_for_every_reply(self) -> bool:
        """Other runs' rows also count replies that they took over."""
        return self.kind in ("sweep", "feed", "evaluation") and not self.reused_from


class _Versioned(Struct):
    format_version: int


def read_manifest(folder: Folder) -> Manifest | None:
    try:
        data = folder.read("run.json")
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder.location} has format version {version}, and this rollmill reads up to {FORMAT_VERSION}: "
                "upgrade rollmill"
            )
        return msgspec.json.decode(data, type=Manifest)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read run.json in {folder.location}: {error}") from error


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    folder.publish("run.json", msgspec.json.format(msgspec.json.encode(manifest)))
