"""One streaming pass over the small columns of each run. Transcripts and grades are never read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.reducer.batches import batches
from rollmill.reducer.estimates import Array
from rollmill.reducer.tally import TRIAL, Tally
from rollmill.store.reader import StoredRun
from rollmill_workers.trial.anatomy import CUT_OFF, NO_STATE_CHANGE, WRONG_UPDATE

BATCH_ROWS = 1 << 17
NO_VALUE = "(none)"

_SUMMED = ("steps", "tool_calls", "input_tokens", "output_tokens", "duration_s")
_COSTS = ("cost_usd", "user_cost_usd", "judge_cost_usd")
_LABELS = ("model", "stop_reason", "failure")
_FAILURE_LISTS = ("difference_kinds", "difference_fields", "error_tools")


class Codes:
    """Integers for the values of a text column: provisional ones batch by batch, then one for each value."""

    def __init__(self) -> None:
        self._seen = [pa.array([""])]
        self._count = 1
        self.values = self._seen[0]

    def provisional(self, column: Any) -> Array:
        encoded = column.dictionary_encode()
        codes: Array = encoded.indices.fill_null(-self._count).to_numpy() + self._count
        self._seen.append(encoded.dictionary)
        self._count += len(encoded.dictionary)
        return codes

    def settle(self) -> Array:
        """The final code of each provisional one. `values` then has the text of each final code."""
        chunks = pa.chunked_array(self._seen).dictionary_encode().chunks
        self.values, self._seen = chunks[-1].dictionary, []
        return np.concatenate([chunk.indices.to_numpy() for chunk in chunks])

    def text(self, codes: Array) -> list[str]:
        return list(self.values.take(codes).to_pylist())


class Scan:
    """Tallies for every arm of some runs, cut by a column's values if `by` names one."""

    def __init__(self, runs: dict[str, StoredRun], by: str | None) -> None:
        self._by = by
        coded = ["task_id", "group", "domain"] + (["task_hash"] if len(runs) > 1 else [])
        self.codes = {name: Codes() for name in coded}
        self._tallies: dict[tuple[str, str, str, str | None, str | None], Tally] = {}
        self._pieces: defaultdict[tuple[Tally, str], list[Array]] = defaultdict(list)
        self.unplanned: defaultdict[str, int] = defaultdict(int)
        """For each run, its rows of arms that its manifest no longer lists."""
        for label, run in runs.items():
            self._read(label, run)
        self._join_pieces()

    def tallies(self) -> Iterator[tuple[Tally, str | None]]:
        """Each with its domain, if that is one to keep out of the headline score."""
        return ((tally, key[3]) for key, tally in self._tallies.items())

    def _read(self, label: str, run: StoredRun) -> None:
        self._label = label
        self._cells = {(cell.suite, cell.arm): cell for cell in run.manifest.cells}
        self._any_aside = any(cell.aside_domains for cell in run.manifest.cells)
        shared = ["suite", "arm", "repeat", *self.codes]
        errors = read_errors(run.errors, [*shared, "kind"])
        columns = [*shared, "passed", "reward", "tool_faults", *_SUMMED, *_COSTS, *_LABELS, *_FAILURE_LISTS]
        columns += [self._by] if self._by else []
        columns += ["trial_id"] if len(errors) else []
        failed_ids, retried = errors["trial_id"].unique(), []
        # Each lookup hashes all the failed ids again, so a batch is never much smaller than they are.
        for batch in batches(run.trials, list(dict.fromkeys(columns)), max(BATCH_ROWS, len(failed_ids))):
            self._add_trials(batch)
            if len(errors):
                retried.append(batch["trial_id"].filter(pc.is_in(batch["trial_id"], failed_ids)))
        if len(errors):
            for batch in unresolved(errors, pa.chunked_array(retried, pa.string())).combine_chunks().to_batches():
                self._add_errors(batch)

    def _add_errors(self, batch: Any) -> None:
        batch, tallies, line = self._sort_out(batch)
        self._keep(self._compact(batch), tallies, line, "errors")
        _count_labels(tallies, line, "error_kind", batch["kind"])

    def _add_trials(self, batch: Any) -> None:
        batch, tallies, line = self._sort_out(batch)
        trials = self._compact(batch)
        for name in ("passed", "reward", "duration_s"):
            trials[name] = _numbers(batch[name])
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
        for name in _FAILURE_LISTS:
            owner = pc.list_parent_indices(batch[name]).to_numpy()
            counted = failed[owner]
            _count_labels(tallies, line[owner[counted]], name, batch[name].flatten().filter(counted))

    def _sort_out(self, batch: Any) -> tuple[Any, list[Tally], Array]:
        """The batch's planned rows, the tallies that they fall in, and each row's place among those."""
        names = ["suite", "arm"] + (["domain"] if self._any_aside else [])
        names += [self._by] if self._by and self._by in batch.schema.names else []
        line = np.zeros(len(batch), np.int64)
        for name in names:
            encoded = batch[name].dictionary_encode(null_encoding="encode")
            if len(encoded.dictionary) > 1:
                pairs = pa.array(line * len(encoded.dictionary) + encoded.indices.to_numpy())
                line = pairs.dictionary_encode().indices.to_numpy().astype(np.int64)
        example = np.empty(line.max(initial=-1) + 1, np.intp)
        example[line] = np.arange(len(batch))
        found = [self._tally(row) for row in batch.select(list(dict.fromkeys(names))).take(example).to_pylist()]
        tallies = [tally for tally in found if tally]
        if len(tallies) < len(found):
            planned = np.array([tally is not None for tally in found])[line]
            self.unplanned[self._label] += int((~planned).sum())
            return self._sort_out(batch.filter(planned))
        return batch, tallies, line

    def _tally(self, row: dict[str, Any]) -> Tally | None:
        cell = self._cells.get((row["suite"], row["arm"]))
        if cell is None:
            return None
        aside = row["domain"] if self._by != "domain" and row.get("domain") in cell.aside_domains else None
        value = self._by and (NO_VALUE if row.get(self._by) is None else str(row[self._by]))
        key = (self._label, cell.suite, cell.arm, aside, value)
        if key not in self._tallies:
            self._tallies[key] = Tally(self._label, cell, cell.suite, cell.arm, value)
        return self._tallies[key]

    def _compact(self, batch: Any) -> Array:
        trials = np.zeros(len(batch), TRIAL)
        trials["repeat"] = _numbers(batch["repeat"])
        for name, codes in self.codes.items():
            trials[name] = codes.provisional(batch[name])
        return trials

    def _keep(self, trials: Array, tallies: Sequence[Tally], line: Array, kind: str) -> None:
        order = np.argsort(line.astype(np.min_scalar_type(len(tallies))), kind="stable")
        for tally, rows in zip(tallies, np.split(order, np.cumsum(np.bincount(line))), strict=False):
            self._pieces[tally, kind].append(trials.take(rows))

    def _join_pieces(self) -> None:
        final = {name: codes.settle() for name, codes in self.codes.items()}
        while self._pieces:
            (tally, kind), pieces = self._pieces.popitem()
            trials = np.concatenate(pieces)
            for name, table in final.items():
                trials[name] = table[trials[name]]
            setattr(tally, kind, trials)


def read_errors(dataset: Any, columns: list[str]) -> Any:
    """A table for `unresolved`."""
    columns = [*columns, "trial_id", "started_at"]
    schema = pa.schema(map(dataset.schema.field, columns))
    return pa.Table.from_batches(batches(dataset, columns, BATCH_ROWS), schema)


def unresolved(errors: Any, scored_ids: Any) -> Any:
    """The last failed attempt of each trial that has no row."""
    errors = errors.filter(pc.invert(pc.is_in(errors["trial_id"], scored_ids)))
    errors = errors.sort_by([("started_at", "descending")])
    return errors.take(pc.index_in(errors["trial_id"].unique(), errors["trial_id"]))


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
