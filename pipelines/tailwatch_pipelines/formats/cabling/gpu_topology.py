"""`nvidia-smi topo -m`: which GPUs each NIC serves, taking it that a GPU uses the NICs nearest to it."""

import re

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format, NoTelemetryError, combine
from tailwatch_pipelines.formats.cells import parse_dicts
from tailwatch_pipelines.records import SETTINGS

_HEADER = re.compile(r"^[ \t]*(GPU0\s.*)\n\s*?^[ \t]*GPU0\s+X\s", re.M)
_LEGEND = re.compile(r"^[ \t]*(NIC\d+): *(\S+)", re.M)
# From near to far. SOC is the old name of SYS.
_DISTANCES = ("PIX", "PXB", "PHB", "NODE", "SYS", "SOC")
# Where a terminal's escape character was lost in copying.
_UNDERLINE = re.compile(r"\[[04]m")


def _header(text: str) -> re.Match[str] | None:
    return _HEADER.search(text) if "GPU0" in text else None


def _text(data: bytes) -> str:
    return _UNDERLINE.sub("", data.decode(errors="replace"))


def _decode(data: bytes, context: Context) -> Decoded:
    text, notes = _text(data), Decoded()
    header = _header(text)
    if header is None:
        raise InputError("there is no matrix that starts with GPU0")
    titles = re.split("CPU Affinity|NUMA Affinity", header[1])[0].split()
    nics = [title for title in titles if not re.fullmatch(r"GPU\d+", title)]
    if not nics:
        raise NoTelemetryError("the nvidia-smi topology shows no NIC, so it says nothing about the fabric")
    if not context.device:
        raise InputError("nvidia-smi does not say which host it ran on; name it with --device or ?device=")
    served: dict[str, list[str]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (gpu := re.match(r"\s*GPU(\d+)\s+(?!GPU|NIC|mlx|CPU)(.*)", line)) or line.strip() == header[1].strip():
            continue
        cells = dict(zip(titles, gpu[2].split(), strict=False))
        distances = {nic: _DISTANCES.index(cells[nic]) for nic in nics if cells.get(nic) in _DISTANCES}
        if len(distances) < len(nics):
            notes.reject(context, number, "the row does not give a distance to every NIC", line.encode())
            continue
        for nic in (nic for nic in nics if distances[nic] == min(distances.values())):
            served.setdefault(nic, []).append(gpu[1])
    names = dict(_LEGEND.findall(text))
    notes.skip("NICs that are nearest to no GPU", len(nics) - len(served))
    notes.understood["nearest NIC"] = "settings (key gpu, with the GPUs that each NIC serves)"
    rows = [{"port": names.get(nic, nic), "key": "gpu", "value": " ".join(gpus)} for nic, gpus in served.items()]
    return combine([notes, parse_dicts(SETTINGS, rows, context)])


FORMAT = Format("nvidia-smi-topo", "nvidia-smi topo -m", lambda head: _header(_text(head)) is not None, _decode)
