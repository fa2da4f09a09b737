"""Reads rejected input again, after a fix to the settings or an upgrade."""

from tailwatch.ingest.batching import Receipt, receipt_of
from tailwatch.service import Service
from tailwatch_pipelines.errors import LimitError


def replay_rejects(service: Service) -> Receipt:
    """A reject that now reads is stored as of its first arrival, and leaves the list. The others stay as they are."""
    total = Receipt()
    for id in service.store.rejects.ids():
        reject = service.store.rejects.get(id)
        if reject is None:
            continue
        still_bad = Receipt(rejected=reject.rows, errors=[f"{reject.source}: {reject.reason}"])
        context = service.ingestor.context(reject.source, job=reject.job, device=reject.device, now=reject.written)
        try:
            batch, decoded = service.ingestor.prepare(reject.raw, context)
        except LimitError:
            total += still_bad
            continue
        if not decoded.accepted:
            total += still_bad
            continue
        service.ingestor.writer.submit(batch).result()
        # Only now, so that a crash in between repeats the replay and loses nothing.
        if id not in {remaining.id for remaining in batch.rejects}:
            service.store.rejects.delete([id])
        total += receipt_of(batch, decoded)
    return total
