"""Names and amounts as evidence spells them."""

from collections.abc import Sequence

from tailwatch_pipelines.fabric.cabling import Port


def port_name(port: Port) -> str:
    return f"{port[0]} {port[1]}"


def gbps(bytes_a_second: float | None) -> str:
    return "an unknown rate" if bytes_a_second is None else f"{bytes_a_second * 8 / 1e9:,.1f} Gb/s"


def duration(microseconds: float) -> str:
    if abs(microseconds) < 1e3:
        return f"{microseconds:.0f} µs"
    return f"{microseconds / 1e3:.3g} ms" if abs(microseconds) < 999e3 else f"{microseconds / 1e6:,.1f} s"


def listed(names: Sequence[str], most: int = 3) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
