"""Lays out the results of `asr eval` for a terminal."""

from collections.abc import Sequence

from asr.errors import some
from asr.evaluation.evaluate import Evaluation, Row
from asr.evaluation.latency import STREAMING
from asr.runs.migrations import Record
from asr.runs.scored import FIRST_PASS, METRICS, count_errors, describe_entry
from asr.studies.text_tables import Table, as_text, printable


def for_terminal(evaluation: Evaluation) -> str:
    """Return the table, and below it the sentences that are needed to read it."""
    if len(evaluation.rows) == 1:
        table = _table_of_sets(evaluation.rows[0])
        remarks = []
    else:
        table = _table_of_decodings(evaluation)
        remarks = [_lowest(evaluation, each.name) for each in evaluation.sets]
        remarks.append("No row is chosen for you. Choose on a dev set, and report that row of the test sets.")
    remarks += dict.fromkeys(f"Checkpoint: {row.checkpoint}." for row in evaluation.rows)
    remarks += dict.fromkeys(row.decoding.remark for row in evaluation.rows if row.decoding.remark)
    for each in evaluation.sets:
        if each.source.get("synthetic"):
            remarks.append(f"{each.name} is synthetic speech.")
        if each.set_aside:
            remarks.append(f"{len(each.set_aside)} utterance(s) of {each.name} are not scored: see its set_aside.txt.")
    sizes = {len(each.utterances) for each in evaluation.sets}
    if sizes != {1}:
        remarks.append("Brackets hold 95% intervals, from resampling the utterances.")
    if 1 in sizes:
        remarks.append("A set of one utterance has no interval.")
    tables = [table]
    latencies = _table_of_latencies(evaluation.rows)
    if latencies:
        tables.append(latencies)
        remarks.append("A delay is the median, then the 90th percentile, from a word's end until a stream shows it.")
    remarks.append(f"Transcripts and details are in {evaluation.folder}")
    return "\n".join(["\n\n".join(map(as_text, tables)), "", *map(printable, remarks)])


def _table_of_sets(row: Row) -> Table:
    lines = []
    for name, entry in row.entries.items():
        sizes = [f"{entry['utterances']:,}", f"{entry['wer_counts']['tokens']:,}"]
        lines.append([name, *sizes, *(describe_entry(entry, metric) for metric in METRICS)])
        if FIRST_PASS in entry:
            first_pass = (describe_entry(entry[FIRST_PASS], metric) for metric in METRICS)
            lines.append([f"{name}, before rescoring", *sizes, *first_pass])
    return Table(["Set", "Utterances", "Words", "WER", "CER"], lines)


def _table_of_decodings(evaluation: Evaluation) -> Table:
    metric = evaluation.metric
    header = ["Decoding", *(f"{each.name} {metric.upper()}" for each in evaluation.sets)]
    lines = [
        [label, *(describe_entry(entry, metric) for entry in row.entries.values())]
        for label, row in zip(_labels(evaluation.rows), evaluation.rows, strict=True)
    ]
    return Table(header, lines)


def _table_of_latencies(rows: Sequence[Row]) -> Table | None:
    """Return a line for each set of each decoding that streams, or None if none does."""
    lines = [
        [f"{name} {label}".rstrip(), *_latency_cells(entry[STREAMING])]
        for label, row in zip(_labels(rows), rows, strict=True)
        for name, entry in row.entries.items()
        if STREAMING in entry
    ]
    header = ["Streaming", "Chunk + look-ahead, ms", "Word delay, ms", "Last word's delay, ms", "Real-time factor"]
    return Table(header, lines) if lines else None


def _latency_cells(figures: Record) -> list[str]:
    cells = [f"{1000 * figures['chunk_seconds']:.0f} + {1000 * figures['look_ahead_seconds']:.0f}"]
    for delay in figures["word_delay_seconds"], figures["last_word_delay_seconds"]:
        cells.append(f"{1000 * delay['median']:.0f}, {1000 * delay['p90']:.0f}" if delay else "no words")
    factor = figures["real_time_factor"]
    return [*cells, "no audio" if factor is None else f"{factor:.3f}"]


def _labels(rows: Sequence[Row]) -> list[str]:
    """Name each row by its overrides, without those that all rows share."""
    shared = set(rows[0].decoding.overrides).intersection(*(row.decoding.overrides for row in rows))
    return [" ".join(str(each) for each in row.decoding.overrides if each not in shared) for row in rows]


def _lowest(evaluation: Evaluation, name: str) -> str:
    """Say which decoding makes the fewest errors on a set, or which ones tie."""
    errors = [count_errors(row.entries[name], evaluation.metric) for row in evaluation.rows]
    best = [label for label, count in zip(_labels(evaluation.rows), errors, strict=True) if count == min(errors)]
    opening = f"Lowest {evaluation.metric.upper()} on {name}"
    if len(best) == len(errors):
        return f"{opening}: a tie between all decodings."
    return f"{opening}: {best[0]}." if len(best) == 1 else f"{opening}: a tie between {some(best)}."
