"""Input that this process reads by itself: files, and rejects that are tried again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tailwatch.ingest.batching import Receipt, batch_of, receipt_of
from tailwatch.ingest.files import passing_over, read_pieces
from tailwatch.ingest.ingestor import Ingestor
from tailwatch.store.rejects import Rejects
from tailwatch_pipelines.errors import LimitError


def load_files(
    ingestor: Ingestor,
    paths: Sequence[str | Path],
    *,
    job: str | None = None,
    device: str | None = None,
    format: str | None = None,
) -> Receipt:
    """Raises InputError for a file that is unreadable as a whole; what came before it stays stored."""
    total = Receipt()
    context = ingestor.context("", job=job, device=device)
    for piece in read_pieces(paths, context.limits, format, context.read):
        with passing_over(piece):
            decoded = piece.decode(context)
            batch = batch_of(decoded, piece.data, replace(context, source=piece.source))
            ingestor.writer.submit(batch).result()
            total += receipt_of(batch, decoded)
    return total


def replay_rejects(ingestor: Ingestor, rejects: Rejects) -> Receipt:
    """A reject that now reads is stored as of its first arrival, and leaves the list. The others stay as they are."""
    total = Receipt()
    for id in rejects.ids():
        reject = rejects.get(id)
        if reject is None:
            continue
        still_bad = Receipt(rejected=reject.rows, errors=[f"{reject.source}: {reject.reason}"])
        context = ingestor.context(reject.source, job=reject.job, device=reject.device, now=reject.written)
        try:
            batch, decoded = ingestor.prepare(reject.raw, context)
        except LimitError:
            total += still_bad
            continue
        if not decoded.accepted:
            total += still_bad
            continue
        ingestor.writer.submit(batch).result()
        # Only now, so that a crash in between repeats the replay and loses nothing.
        if id not in {remaining.id for remaining in batch.rejects}:
            rejects.delete([id])
        total += receipt_of(batch, decoded)
    return total
