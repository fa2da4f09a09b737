"""Replaces every name in a case's records. Text leaves only by a rule here, so a new column is left out."""

from collections.abc import Collection, Iterable, Mapping

import polars as pl

from tailwatch_pipelines.job_states import FINAL_STATES
from tailwatch_pipelines.records import OPERATIONS, TEXT, Records
from tailwatch_pipelines.signals.jobs import STEP
from tailwatch_pipelines.signals.pauses import PLANNED_PAUSES, is_pause
from tailwatch_pipelines.wording import natural

_DEVICE_OF_PORT = {"port": "device", "a_port": "a_device", "b_port": "b_device"}
_DEVICES = (*_DEVICE_OF_PORT.values(), "host")
# The other columns of text, each with the word that its new names begin with. A version is one name wherever it stands.
_WORDS = {
    **{name: name for name in ("job", "comm", "queue", "op", "name", "algo", "proto", "rail", "plane", "rack")},
    **{name: name for name in ("cable", "optic", "instance", "state", "origin", "a_kind", "b_kind")},
    **{name: name for name in ("server", "replica", "labels")},
    **dict.fromkeys(("kind", "key"), "setting"),
    **dict.fromkeys(("from", "to", "value"), "value"),
}
# Tailwatch's own vocabulary, which analyses go by and which says nothing of a site.
_KEPT = {
    "queue": r"(bin)?\d{1,2}",
    "op": "|".join(OPERATIONS),
    "name": "(?i)"
    + "|".join((STEP, *PLANNED_PAUSES, "request|queue|prefill|decode|(first|inter|per)_token|prompt_tokens")),
    "state": "|".join((*FINAL_STATES, "RUNNING")),
    "origin": "seen|planned",
    "a_kind": "host|switch",
    "b_kind": "host|switch",
    "setting": "firmware|driver|nccl|cuda|kernel|routing|config|mtu|gpu|pfc_priorities|ecn_kmin|ecn_kmax|ecn_pmax",
}


class Pseudonyms:
    """Names are numbered in their natural order. Nothing that leads back from a number is kept."""

    def __init__(self, records: Records, hosts: Collection[str], ports: Iterable[tuple[str, str | None]]) -> None:
        """`ports` are further ones to name, beside those in the records."""
        frames, self._hosts, extra = list(records.values()), hosts, set(ports)
        devices = _values(frames, _DEVICES) | {device for device, _ in extra}
        self.devices = _numbered("host", devices & set(hosts)) | _numbered("switch", devices - set(hosts))
        for port, device in _DEVICE_OF_PORT.items():
            extra.update(pair for rows in frames if port in rows for pair in rows.select(device, port).unique().rows())
        self._nics = _numbered("nic", {port for device, port in extra if port and device in hosts})
        self._ports = _numbered("port", {port for device, port in extra if port and device not in hosts})
        self._words: dict[str, dict[str, str]] = {}
        for word in set(_WORDS.values()):
            found = pl.Series(list(_values(frames, [name for name in _WORDS if _WORDS[name] == word])), dtype=TEXT)
            kept = set(found.filter(found.str.contains(f"^(?:{_KEPT[word]})$"))) if word in _KEPT else set()
            self._words[word] = _numbered(word, set(found) - kept) | {name: name for name in kept}
        self.jobs = self._words["job"]

    def port(self, device: str, port: str) -> str:
        return (self._nics if device in self._hosts else self._ports)[port]

    def replaced(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Without the text that has no rule."""
        columns = []
        for name, dtype in rows.schema.items():
            if dtype.is_numeric() or dtype.is_temporal():
                columns.append(pl.col(name))
            elif name in _DEVICE_OF_PORT:
                on_host = pl.col(_DEVICE_OF_PORT[name]).is_in(list(self._hosts))
                columns.append(pl.when(on_host).then(_by(name, self._nics)).otherwise(_by(name, self._ports)))
            elif name in _DEVICES:
                columns.append(_by(name, self.devices))
            elif name == "value":
                # This setting says which GPUs are nearest to a NIC.
                is_index = (pl.col("key") == "gpu") & pl.col(name).str.contains(r"^\d{1,2}([ ,]\d{1,2})*$")
                columns.append(pl.when(is_index).then(name).otherwise(_by(name, self._words[name])))
            elif name in _WORDS:
                columns.append(_by(name, self._words[_WORDS[name]]))
        return rows.select(columns)


def with_plain_pauses(timings: pl.DataFrame, pause_names: Collection[str]) -> pl.DataFrame:
    """A site's own word for a pause becomes one that every site knows."""
    is_own_word = is_pause(names=pause_names) & ~pl.col("name").str.to_lowercase().is_in(PLANNED_PAUSES)
    return timings.with_columns(name=pl.when(is_own_word).then(pl.lit("eval")).otherwise("name"))


def _values(frames: Iterable[pl.DataFrame], columns: Collection[str]) -> set[str]:
    return {value for rows in frames for name in columns if name in rows for value in rows[name].drop_nulls().unique()}


def _numbered(word: str, names: Collection[str]) -> dict[str, str]:
    return {name: f"{word}{number}" for number, name in enumerate(sorted(names, key=natural))}


def _by(column: str, names: Mapping[str, str]) -> pl.Expr:
    return pl.col(column).replace_strict(names, default=None, return_dtype=TEXT)
