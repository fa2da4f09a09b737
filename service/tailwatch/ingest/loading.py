"""Files into a store that this process has open."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tailwatch.ingest.batching import Receipt, batch_of, receipt_of
from tailwatch.ingest.files import passing_over, read_pieces
from tailwatch.service import Service


def load_files(
    service: Service,
    paths: Sequence[str | Path],
    *,
    job: str | None = None,
    device: str | None = None,
    format: str | None = None,
) -> Receipt:
    """Raises InputError for a file that is unreadable as a whole; what came before it stays stored."""
    ingestor, total = service.ingestor, Receipt()
    context = ingestor.context("", job=job, device=device)
    for piece in read_pieces(paths, context.limits, format):
        with passing_over(piece):
            decoded = piece.decode(context)
            batch = batch_of(decoded, piece.data, replace(context, source=piece.source))
            ingestor.writer.submit(batch).result()
            total += receipt_of(batch, decoded)
    return total
