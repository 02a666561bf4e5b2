"""What an earlier process left: which trials are done, and the replies of those that are not."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from rollmill.store.folder import Folder
from rollmill.store.log import segments
from rollmill.store.replies import adopt_recent, read_replies, reply_files
from rollmill.store.results import SALVAGED, TABLES, Table, read_results, shard_names

_COLUMNS = ["trial_id", "suite", "arm", "task_id", "repeat", "passed"]
_CHECKED_BYTES = 256 << 20
"""With work left, only the newest shards are read whole to check them; older ones show their footers and ids."""


@dataclass
class Done:
    """One cell's scored trials."""

    task_ids: Sequence[str]
    tasks: Any
    """For each trial, a position in `task_ids`; a numpy array, as are the next two."""
    repeats: Any
    passed: Any

    @classmethod
    def of(cls, trials: Collection[tuple[str, int]]) -> "Done":
        import numpy as np

        codes: dict[str, int] = {}
        tasks = np.array([codes.setdefault(task_id, len(codes)) for task_id, _ in trials])
        return cls(list(codes), tasks, np.array([repeat for _, repeat in trials]), np.zeros(len(trials), bool))

    def trials(self) -> Iterator[tuple[str, int]]:
        return zip(map(self.task_ids.__getitem__, self.tasks.tolist()), self.repeats.tolist(), strict=True)

    def within(self, has_task: Callable[[str], bool], repeats: float) -> "Done":
        """Those that a sweep still has."""
        import numpy as np

        kept = np.array(list(map(has_task, self.task_ids)))
        trials = kept[self.tasks] & (self.repeats < repeats)
        task_ids = list(compress(self.task_ids, kept))
        return Done(task_ids, (np.cumsum(kept) - 1)[self.tasks[trials]], self.repeats[trials], self.passed[trials])


@dataclass
class Recovered:
    done: dict[tuple[str, str], Done] = field(default_factory=dict)
    """By suite and arm."""
    replies: dict[str, list[bytes]] = field(default_factory=dict)


def seal(folder: Folder) -> None:
    """Give a shard of trials, if need be an empty one, to each segment that the last process may still write to.

    It can have stalled between confirming its lease and a write. Those trials run again, so that write must not count.
    """
    from rollmill.store.shards import encode_shard, finish_salvage, row_groups, shard_name

    finish_salvage(folder)
    left, shards = segments(folder, "results"), shard_names(folder, "trials")
    unopened = max([*left, *shards, *shard_names(folder, "errors")], default=0) + 1
    for number in [*left, unopened]:
        if number not in shards:
            rows = (row for results in read_results(folder, left.get(number, ())) for row in results.trials)
            data, _ = encode_shard("trials", row_groups(rows, "trials"))
            folder.publish(shard_name("trials", number, data), data)


def recover(folder: Folder, planned: int, warn: Callable[[str], None]) -> Recovered:
    """Call this with the run's lock: it moves damaged shards aside."""
    adopt_recent(folder)
    recovered = Recovered(replies=read_replies(folder, reply_files(folder), on_damage=warn))
    if not (segments(folder, "results") or any(map(folder.names, (SALVAGED, *TABLES)))):
        return recovered

    import pyarrow as pa
    import pyarrow.compute as pc

    from rollmill.store.shards import finish_salvage

    finish_salvage(folder)
    _check_shards(folder, "errors", None, warn)
    _check_shards(folder, "trials", _CHECKED_BYTES, warn)
    scored = pa.concat_tables(_scored(folder, warn))
    if len(scored) >= planned and _check_shards(folder, "trials", None, warn):
        scored = pa.concat_tables(_scored(folder, warn))

    finished = pc.is_in(scored["trial_id"], pa.array(list(recovered.replies), pa.string()))
    for trial_id in scored["trial_id"].filter(finished).to_pylist():
        del recovered.replies[trial_id]
    columns = [("task_id", "list"), ("repeat", "list"), ("passed", "list")]
    cells = scored.group_by(["suite", "arm"], use_threads=False).aggregate(columns)
    for index in range(len(cells)):
        cell = {name: cells[name][index] for name in cells.column_names}
        tasks = cell["task_id_list"].values.dictionary_encode()
        recovered.done[cell["suite"].as_py(), cell["arm"].as_py()] = Done(
            tasks.dictionary.to_pylist(),
            tasks.indices.to_numpy(),
            cell["repeat_list"].values.to_numpy(),
            cell["passed_list"].values.to_numpy(zero_copy_only=False),
        )
    return recovered


def _check_shards(folder: Folder, table: Table, limit: int | None, warn: Callable[[str], None]) -> bool:
    """Compare shards with their checksums, newest first. Return whether any was damaged."""
    from rollmill.store.shards import matches_name, salvage

    size, damaged = 0, False
    for number, name in reversed(shard_names(folder, table).items()):
        if limit is not None and size > limit:
            break
        data = folder.read(name)
        size += len(data)
        if not matches_name(name, data):
            warn(salvage(folder, table, number, name, data))
            damaged = True
    return damaged


def _scored(folder: Folder, warn: Callable[[str], None]) -> Iterator[Any]:
    import pyarrow.parquet as pq

    from rollmill.store.schema import TRIALS, to_table
    from rollmill.store.shards import UNREADABLE, matches_name, salvage

    def read(name: str) -> Any:
        files, path = folder.arrow(name)
        with pq.ParquetFile(path, filesystem=files, page_checksum_verification=True) as shard:
            return shard.read(_COLUMNS)

    schema = TRIALS.empty_table().select(_COLUMNS).schema
    yield schema.empty_table()
    for number, name in shard_names(folder, "trials").items():
        try:
            yield read(name)
        except UNREADABLE:
            data = folder.read(name)
            if matches_name(name, data):
                raise  # storage failed, not the shard
            warn(salvage(folder, "trials", number, name, data))
            if salvaged := shard_names(folder, "trials").get(number):
                yield read(salvaged)
    shards = shard_names(folder, "trials")
    for number, names in segments(folder, "results").items():
        if number not in shards:
            for results in read_results(folder, names):
                yield to_table(results.trials, schema)
