"""The units that sources use, the values that a metric can take, and values that come as words."""

import base64
import math
import re
import struct
from dataclasses import dataclass

from tailwatch_pipelines.formats.counter_options import CounterOptions
from tailwatch_pipelines.records import GPU_RATIOS, PORT_COUNTERS


@dataclass(frozen=True)
class Unit:
    note: str = ""
    scale: float = 1.0
    # For a link's state: the code that means up. Every other code means down.
    up_code: int = 0
    # The setting that must be made before this unit can be converted.
    needs: str | None = None

    @property
    def divisor(self) -> float:
        """The scale as a whole divisor, or 1. 57 / 100 is 0.57, where 57 * 0.01 is 0.5700000000000001."""
        inverse = min(1 / self.scale, 2.0**53)
        return round(inverse) if math.isclose(round(inverse) * self.scale, 1) else 1


_UNITS = {
    "": Unit(),
    "words": Unit("4-byte words, x4", 4),
    "percent": Unit("percent, /100", 0.01),
    "transitions": Unit("two transitions a flap, /2", 0.5),
    "bytes_per_second": Unit("bytes per second", 8e-9),
    "bits_per_second": Unit("bits per second", 1e-9),
    "megabits_per_second": Unit("Mb/s", 1e-3),
    "ib_state": Unit("state 4 is up", up_code=4),
    "oper_state": Unit("UP or 1 is up", up_code=1),
    "bits": Unit("counts bits, not blocks"),
    "nanoseconds": Unit("ticks of 1 ns"),
    "assumed_us": Unit("unit undocumented, taken as microseconds"),
    "assumed_bytes": Unit("unit undocumented, taken as bytes"),
    "window_mean": Unit("a mean over the exporter's window, with no tail"),
}
_QUANTUM_BITS = 512

# Anything outside these is a blank marker or a fault of the source. DCGM's markers start at 2**31 - 16.
RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(PORT_COUNTERS, (0, 2.0**64)),
    **dict.fromkeys(("queue_bytes", "queue_peak_bytes"), (0, 2.0**40)),
    **dict.fromkeys(GPU_RATIOS, (0, 1)),
    "link_up": (0, 1),
    "speed_gbps": (0.001, 100_000),
    "mtu": (1, 2**20),
    **dict.fromkeys(("rx_power_dbm", "tx_power_dbm"), (-100, 50)),
    "sm_clock_mhz": (0, 20_000),
    "power_w": (0, 20_000),
    "temp_c": (-100, 250),
    "xid": (0, 100_000),
    "throttle_reasons": (0, 2**30),
    "duration_us": (0, 1e12),
}


def unit_named(name: str, options: CounterOptions) -> Unit:
    if name == "ufm_data":
        return _UNITS["words" if options.ufm_data_unit == "words" else ""]
    if name == "cells":
        return _configured("cells", "cell_bytes", options.cell_bytes)
    if name == "segments":
        return _configured("segments", "lanz_segment_bytes", options.lanz_segment_bytes)
    if name == "quanta":
        gbps = options.pause_quanta_gbps
        return _configured("pause quanta", "pause_quanta_gbps", gbps and _QUANTUM_BITS / 1000 / gbps)
    return _UNITS[name]


def _configured(unit: str, setting: str, scale: float | None) -> Unit:
    return Unit(f"{unit}, x{scale:g}", scale) if scale else Unit(unit, needs=setting)


_UP = {"up", "active", "true", "t", "yes"}
_DOWN = {"down", "false", "f", "no", "lower_layer_down", "not_present", "dormant", "testing", "init", "armed"}
_ETHERNET_SPEED = re.compile(r"(?:speed_)?(\d{1,7}(?:\.\d{1,6})?) ?([mg])(?:b|bps|b/s|b/sec|be)?(?: .*)?")
_LANE_GBPS = {"sdr": 2, "ddr": 4, "qdr": 8, "fdr10": 10, "fdr": 14, "edr": 25, "hdr": 50, "ndr": 100, "xdr": 200}
_INFINIBAND_SPEED = re.compile(rf"(\d{{1,2}})x ?({'|'.join(_LANE_GBPS)})")
_FLOAT32 = re.compile(r"[A-Za-z0-9+/]{6}==")


def number_from_word(metric: str, unit: Unit, text: str) -> float | None:
    """The number, in the source's unit, that a value such as `UP` or `SPEED_400GB` stands for."""
    # YANG identities carry their module: `openconfig-if-ethernet:SPEED_400GB`.
    word = text.rpartition(":")[2].strip().lower().replace("-", "_")
    if metric == "link_up":
        return (unit.up_code or 1) if word in _UP else 0 if word in _DOWN else None
    if metric == "speed_gbps":
        if match := _ETHERNET_SPEED.fullmatch(word):
            return float(match[1]) / (1000 if match[2] == "m" else 1) / unit.scale
        if match := _INFINIBAND_SPEED.fullmatch(word):
            return int(match[1]) * _LANE_GBPS[match[2]] / unit.scale
    if metric.endswith("_dbm") and _FLOAT32.fullmatch(text):
        return round(float(struct.unpack(">f", base64.b64decode(text))[0]), 4)
    return None
