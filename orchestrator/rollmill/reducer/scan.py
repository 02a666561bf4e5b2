"""One streaming pass over the small columns of each run. Transcripts and grades are never read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.query.source import read_ahead
from rollmill.query.tables import Tables
from rollmill.reducer.estimates import Array
from rollmill.reducer.tally import Tally, with_metrics
from rollmill.store.manifest import CellRecord
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice
from rollmill_workers.trial.anatomy import CUT_OFF, NO_STATE_CHANGE, WRONG_UPDATE

BATCH_ROWS = 1 << 17
NO_VALUE = "(none)"
METADATA = "metadata."
MOST_METRICS = 50
"""Each takes eight bytes for every trial, whether that has it or not."""

_SUMMED = ("steps", "tool_calls", "input_tokens", "output_tokens", "duration_s")
_COSTS = ("cost_usd", "user_cost_usd", "judge_cost_usd")
_LABELS = ("model", "stop_reason", "failure", "symptom")
_FAILURE_LISTS = ("difference_kinds", "difference_fields", "error_tools")


class DictionaryEncoder:
    """Integers for the values of a text column: provisional ones batch by batch, then one for each value."""

    def __init__(self) -> None:
        self._seen = [pa.array([""])]
        self._count = 1
        self.values = self._seen[0]

    def encode(self, column: Any) -> Array:
        encoded = column.dictionary_encode()
        codes: Array = encoded.indices.fill_null(-self._count).to_numpy() + self._count
        self._seen.append(encoded.dictionary)
        self._count += len(encoded.dictionary)
        return codes

    def unify(self) -> Array:
        """The final code of each provisional one. `values` then has the text of each final code."""
        chunks = pa.chunked_array(self._seen).dictionary_encode().chunks
        self.values, self._seen = chunks[-1].dictionary, []
        return np.concatenate([chunk.indices.to_numpy() for chunk in chunks])

    def decode(self, codes: Array) -> list[str]:
        return list(self.values.take(codes).to_pylist())


class Scan:
    """Tallies for every arm of some runs, cut by a column's values if `by` names one."""

    def __init__(self, runs: dict[str, Tables], by: str | None) -> None:
        self._key = by.removeprefix(METADATA) if by and by.startswith(METADATA) else None
        self._by = by if self._key is None else "label"
        if self._key is not None:
            _check_key(runs, self._key)
        self._measured = {label for label, tables in runs.items() if tables.sources["trials"].has_metrics()}
        counts = _count_keys([runs[label] for label in runs if label in self._measured], "trials", "metrics")
        shown = set(sorted(counts, key=lambda name: (-counts[name], name))[:MOST_METRICS])
        self._metrics, self.metrics_left_out = sorted(shown), len(counts) - len(shown)
        self._dtype = with_metrics(self._metrics)
        coded = ["task_id", "group", "domain"] + (["task_hash"] if len(runs) > 1 else [])
        self.codes = {name: DictionaryEncoder() for name in coded}
        self._tallies: dict[tuple[str, str, str, str | None, str | None], Tally] = {}
        self._pieces: defaultdict[tuple[Tally, str], list[Array]] = defaultdict(list)
        self.left_out = {label: self._read(label, tables) for label, tables in runs.items()}
        """For each run, its stored trials that the current sweep does not count."""
        self._join_pieces()

    def tallies(self) -> Iterator[tuple[Tally, str | None]]:
        """Each with its domain, if that is one to keep out of the headline score."""
        return ((tally, key[3]) for key, tally in self._tallies.items())

    def empty_tally(self, label: str, cell: CellRecord, slice: str | None) -> Tally:
        nothing = np.empty(0, self._dtype)
        return Tally(label, cell, cell.suite, cell.arm, slice, trials=nothing, errors=nothing)

    def _read(self, label: str, tables: Tables) -> int:
        self._label, self._cells = label, tables.run.manifest.cells
        self._any_aside = any(cell.aside_domains for cell in self._cells)
        shared = ["cell", "repeat", *self.codes]
        columns = [*shared, "passed", "reward", "restarts", "tool_faults", *_SUMMED, *_COSTS, *_LABELS, *_FAILURE_LISTS]
        columns += ["tool_exceptions", "dropped_defaults", *["metrics"] * (label in self._measured)]
        left_out = tables.sources["trials"].row_count
        for batch in self._batches(tables, "trials", columns):
            self._add_trials(batch)
            left_out -= len(batch)
        for batch in self._batches(tables, "latest_errors", [*shared, "kind"]):
            self._add_errors(batch)
        return left_out

    def _batches(self, tables: Tables, view: str, columns: list[str]) -> Iterator[Any]:
        """With the `by` column too, if the view has it."""
        keys = [] if self._key is None else [self._key]
        query = f"SELECT COLUMNS(lambda name: name IN ?){', metadata[?] AS label' * len(keys)} FROM numbered.{view}"
        return read_ahead(tables.batches(query, [[*columns, self._by or ""], *keys], size=BATCH_ROWS))

    def _add_errors(self, batch: Any) -> None:
        tallies, line = self._group(batch)
        self._keep(self._compact(batch), tallies, line, "errors")
        _count_labels(tallies, line, "error_kind", batch["kind"])

    def _add_trials(self, batch: Any) -> None:
        tallies, line = self._group(batch)
        trials = self._compact(batch)
        for name in ("passed", "reward", "duration_s"):
            trials[name] = _numbers(batch[name])
        trials["restarted"] = _numbers(batch["restarts"]) > 0
        if self._metrics:
            self._add_metrics(trials, batch)
        self._keep(trials, tallies, line, "trials")
        for name in (*_SUMMED, *_COSTS):
            if batch[name].null_count < len(batch):
                values = _numbers(batch[name])
                _add_up(tallies, line, name, values, np.isfinite(values))
        failed = ~trials["passed"]
        _add_up(tallies, line, "recovered", trials["passed"], _numbers(batch["tool_faults"]) > 0)
        _add_up(tallies, line, "silent", _is_silent(batch), failed)
        for name in _LABELS:
            _count_labels(tallies, line, name, batch[name])
        raised = batch["tool_exceptions"]
        _add_up(tallies, line, "tool_exceptions", _numbers(pc.list_value_length(raised)), _numbers(raised.is_valid()))
        for name in ("tool_exceptions", "dropped_defaults"):
            _count_labels(tallies, line[pc.list_parent_indices(batch[name]).to_numpy()], name, batch[name].flatten())
        for name in _FAILURE_LISTS:
            owner = pc.list_parent_indices(batch[name]).to_numpy()
            counted = failed[owner]
            _count_labels(tallies, line[owner[counted]], name, batch[name].flatten().filter(counted))

    def _add_metrics(self, trials: Array, batch: Any) -> None:
        for name in self._metrics:
            known = self._label in self._measured
            trials["metrics"][name] = _numbers(pc.map_lookup(batch["metrics"], name, "first")) if known else np.nan

    def _group(self, batch: Any) -> tuple[list[Tally], Array]:
        """The tallies that the batch's rows fall in, and each row's place among those."""
        names = ["cell"] + (["domain"] if self._any_aside else [])
        names += [self._by] if self._by and self._by in batch.schema.names else []
        line = np.zeros(len(batch), np.int64)
        for name in names:
            encoded = batch[name].dictionary_encode(null_encoding="encode")
            if len(encoded.dictionary) > 1:
                pairs = pa.array(line * len(encoded.dictionary) + encoded.indices.to_numpy())
                line = pairs.dictionary_encode().indices.to_numpy().astype(np.int64)
        example = np.empty(line.max(initial=-1) + 1, np.intp)
        example[line] = np.arange(len(batch))
        rows = batch.select(list(dict.fromkeys(names))).take(example).to_pylist()
        return [self._tally(row) for row in rows], line

    def _tally(self, row: dict[str, Any]) -> Tally:
        cell = self._cells[row["cell"]]
        aside = row["domain"] if self._by != "domain" and row.get("domain") in cell.aside_domains else None
        value = self._by and (NO_VALUE if row.get(self._by) is None else str(row[self._by]))
        key = (self._label, cell.suite, cell.arm, aside, value)
        if key not in self._tallies:
            self._tallies[key] = self.empty_tally(self._label, cell, value)
        return self._tallies[key]

    def _compact(self, batch: Any) -> Array:
        trials = np.zeros(len(batch), self._dtype)
        trials["repeat"] = _numbers(batch["repeat"])
        for name, codes in self.codes.items():
            trials[name] = codes.encode(batch[name])
        return trials

    def _keep(self, trials: Array, tallies: Sequence[Tally], line: Array, kind: str) -> None:
        order = np.argsort(line.astype(np.min_scalar_type(len(tallies))), kind="stable")
        for tally, rows in zip(tallies, np.split(order, np.cumsum(np.bincount(line))), strict=False):
            self._pieces[tally, kind].append(trials.take(rows))

    def _join_pieces(self) -> None:
        final = {name: codes.unify() for name, codes in self.codes.items()}
        pa.default_memory_pool().release_unused()  # Joining the pieces is the report's peak of memory.
        while self._pieces:
            (tally, kind), pieces = self._pieces.popitem()
            trials = np.concatenate(pieces)
            for name, table in final.items():
                trials[name] = table[trials[name]]
            setattr(tally, kind, trials)


def _count_keys(runs: Iterable[Tables], view: str, column: str) -> Counter[str]:
    query = f"SELECT key, count(*) AS n FROM (SELECT unnest(map_keys({column})) AS key FROM {view}) GROUP BY key"
    return sum((Counter({row["key"]: row["n"] for row in tables.rows(query)}) for tables in runs), Counter())


def _check_key(runs: dict[str, Tables], key: str) -> None:
    keys = _count_keys(runs.values(), "(SELECT metadata FROM trials UNION ALL SELECT metadata FROM errors)", "metadata")
    if not keys:
        raise InputError(f"by: no trial has {METADATA}{key}. Rows keep the short values of `Task(metadata={{...}})`.")
    check_choice("by", METADATA + key, [METADATA + known for known in sorted(keys)])


def _numbers(column: Any) -> Array:
    """With NaN for null."""
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def _is_silent(batch: Any) -> Array:
    """Whether each trial ended as if all were well, with the state wrong."""
    wrong_state = _numbers(pc.list_value_length(batch["difference_kinds"])) > 0
    wrong_state |= _numbers(pc.is_in(batch["failure"], pa.array([WRONG_UPDATE, NO_STATE_CHANGE])))
    cut_off = _numbers(pc.is_in(batch["stop_reason"], pa.array(list(CUT_OFF))))
    return wrong_state & ~cut_off & ~(_numbers(pc.list_value_length(batch["error_tools"])) > 0)


def _add_up(tallies: Sequence[Tally], line: Array, name: str, values: Array, counted: Array) -> None:
    if not counted.all():
        line, values = line[counted], values[counted]
    sums, counts = np.bincount(line, values, len(tallies)), np.bincount(line, minlength=len(tallies))
    for tally, total, count in zip(tallies, sums.tolist(), counts.tolist(), strict=True):
        tally.sums[name] += total
        tally.known[name] += count


def _count_labels(tallies: Sequence[Tally], line: Array, name: str, column: Any) -> None:
    if column.null_count == len(column):
        return
    encoded = column.dictionary_encode()
    labels, codes = encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy()
    counts = pa.array((line * len(labels) + codes)[codes >= 0]).value_counts()
    for pair, count in zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True):
        tallies[pair // len(labels)].labels[name][labels[pair % len(labels)]] += count
