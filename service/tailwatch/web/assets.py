"""The page's files, and plotly.js from the installed Python package."""

import base64
import gzip
import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from importlib.resources.abc import Traversable

PLOTLY = "plotly.min.js"
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@dataclass(frozen=True)
class Asset:
    media_type: str
    content: bytes

    @cached_property
    def text(self) -> str:
        return self.content.decode()

    @cached_property
    def etag(self) -> str:
        return f'W/"{hashlib.sha256(self.content).hexdigest()[:16]}"'

    @cached_property
    def compressed(self) -> bytes:
        return gzip.compress(self.content, compresslevel=4)


@cache
def _places() -> dict[str, Traversable]:
    own = {file.name: file for file in files("tailwatch.web").joinpath("static").iterdir()}
    known = {name: file for name, file in own.items() if name.rpartition(".")[2] in MEDIA_TYPES}
    return known | {PLOTLY: files("plotly").joinpath("package_data", PLOTLY)}


def is_asset(name: str) -> bool:
    return name in _places()


@cache
def asset(name: str) -> Asset:
    return Asset(MEDIA_TYPES[name.rpartition(".")[2]], _places()[name].read_bytes())


def hash_source(text: str) -> str:
    """How a content security policy allows exactly one inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@cache
def _plotly_styles() -> str:
    """Plotly adds an empty style element, which it fills through the object model, and one for its maps."""
    return " ".join(map(hash_source, ["", *re.findall(r"textContent=`(\.maplibregl[^`]*)`", asset(PLOTLY).text)]))


def security_policy(scripts: str, styles: str, connections: str) -> str:
    return (
        f"default-src 'none'; script-src {scripts}; style-src {styles} {_plotly_styles()}; connect-src {connections}; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'"
    )
