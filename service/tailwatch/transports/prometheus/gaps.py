"""What a server did not give, so that missing samples are never taken for quiet ones."""

import re
from collections.abc import Iterable
from datetime import datetime

from pydantic import BaseModel

from tailwatch_pipelines.history import Span, merge_spans


class Gap(BaseModel):
    """A stretch that was not read, or not whole."""

    start: datetime
    end: datetime
    # Empty where any metric may be missing.
    metrics: list[str] = []
    reason: str

    def __str__(self) -> str:
        more = f" and {len(self.metrics) - 3} more" if len(self.metrics) > 3 else ""
        what = ", ".join(self.metrics[:3]) + more or "samples"
        return f"{what} may be missing from {self.start:%F %T} to {self.end:%F %T} UTC: {self.reason}"


def merged(gaps: Iterable[Gap]) -> list[Gap]:
    """One gap for each reason and unbroken stretch. Reasons that differ only in numbers or quotes are one."""
    by_reason: dict[str, list[Gap]] = {}
    for gap in gaps:
        by_reason.setdefault(re.sub(r'\d+|".*"', "", gap.reason), []).append(gap)
    joined = []
    for alike in by_reason.values():
        for span in merge_spans(Span(gap.start, gap.end) for gap in alike):
            within = [gap for gap in alike if span.start <= gap.start <= span.end]
            metrics = {name for gap in within for name in gap.metrics} if all(gap.metrics for gap in within) else ()
            joined.append(Gap(start=span.start, end=span.end, metrics=sorted(metrics), reason=within[0].reason))
    return sorted(joined, key=lambda gap: gap.start)
