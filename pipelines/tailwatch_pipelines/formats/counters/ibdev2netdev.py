"""The output of `ibdev2netdev`, which ties each RDMA adapter to its network interface. No counter does."""

import re

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.cells import LINE, parse_dicts
from tailwatch_pipelines.formats.counters.places import adapter_port
from tailwatch_pipelines.records import SETTINGS

# With -v, a line starts with the PCI address and has the model and firmware in the middle.
_LINE = re.compile(
    r"(?:[0-9a-f:.]{7,13} )?(?P<adapter>\w+) (?:.{0,200}? fw (?P<firmware>\S+) )?port (?P<port>\d+) "
    r"(?:\(.{0,20}\) )?==> (?P<netdev>\S+).*"
)


def decode_ibdev2netdev(data: bytes, context: Context) -> Decoded:
    rows: list[dict[str, object]] = []
    others = 0
    for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
        if match := _LINE.fullmatch(line.strip()):
            port = adapter_port(match["adapter"], match["port"])
            rows += [
                {"key": key, "value": match[key], "port": port, LINE: number}
                for key in ("netdev", "firmware")
                if match[key]
            ]
        elif line.strip():
            others += 1
    decoded = parse_dicts(SETTINGS, rows, context)
    decoded.understood = {"==>": "setting netdev", "fw": "setting firmware"}
    decoded.skip("a line that ties no adapter to an interface", others)
    return decoded


def _detect(head: bytes) -> bool:
    return b" ==> " in head[:4096] and any(map(_LINE.fullmatch, head[:4096].decode(errors="replace").splitlines()))


IBDEV2NETDEV = Format("ibdev2netdev", "the output of ibdev2netdev", _detect, decode_ibdev2netdev)
