"""One host or port under several spellings is one thing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import polars as pl
from pydantic import Field, field_validator

from tailwatch_pipelines.fabric import spellings
from tailwatch_pipelines.options import Options
from tailwatch_pipelines.records import TEXT

# Where a spelling was met, best first: the best one becomes the name to use.
ALIAS, PLAN, DISCOVERY, PLACEMENT, SAMPLE, SETTING = range(6)
MENTIONS_SCHEMA = {"device": TEXT, "port": TEXT, "source": pl.Int8()}
PORTS_SCHEMA = {
    **dict.fromkeys(("sent_device", "sent_port", "device", "port"), TEXT),
    "precedence": pl.UInt32(),
    "is_netdev": pl.Boolean(),
}


class IdentityOptions(Options):
    devices: dict[str, str] = Field(default={})
    """Other names of a device, each mapped to the name to use: `"10.0.0.7" = "leaf7"`."""
    device_patterns: dict[str, str] = Field(default={})
    """Regular expressions that match a whole name, each mapped to the name to use: `'(.+)-mgmt' = '\\1'`."""
    ports: dict[str, dict[str, str]] = Field(default={})
    """For a device or a glob of devices, other names of its ports: `"gpu-*" = { "HCA-1" = "mlx5_0" }`."""
    ranks_in_gpu_order: bool = False
    """Whether a job's ranks on a host take its GPUs in order, as under torchrun. Off, because no record shows it,
    and a wrong GPU leads to the wrong NIC."""

    @field_validator("device_patterns")
    @classmethod
    def _patterns_compile(cls, patterns: dict[str, str]) -> dict[str, str]:
        for pattern, name in patterns.items():
            try:
                re.compile(pattern).sub(name, "")
            except (re.error, IndexError) as error:
                raise ValueError(f"{pattern!r} = {name!r} is not a valid rewrite: {error}") from error
        return patterns


@dataclass(frozen=True, eq=False)
class Identity:
    """The spellings that differ from the name to use. Both parts are empty where the spelling is consistent."""

    devices: Mapping[str, str]
    # Also lists a port that several spellings report. Of their samples, the lowest `precedence` is believed.
    ports: pl.DataFrame

    def renamed(self, frame: pl.DataFrame, device: str, port: str | None = None) -> pl.DataFrame:
        """Rewrite a column of devices and, if given, the column of their ports."""
        if port is not None and not self.ports.is_empty():
            names = self.ports.select(
                pl.col("sent_device").alias(device), pl.col("sent_port").alias(port), _port="port"
            )
            frame = frame.join(names, on=[device, port], how="left", maintain_order="left")
            frame = frame.with_columns(pl.coalesce("_port", port).alias(port)).drop("_port")
        return frame.with_columns(pl.col(device).replace(self.devices)) if self.devices else frame


def resolve(mentions: pl.DataFrame, guids: pl.DataFrame, netdevs: pl.DataFrame, options: IdentityOptions) -> Identity:
    """Work out which spellings are one thing.

    `mentions` has every (device, port, source) met. `guids` (guid, device, port) and `netdevs` (device, port, netdev)
    say what the hardware reported, oldest first; a switch's GUID has no port.
    """
    best = mentions.group_by("device").agg(pl.col("source").min())
    sources: dict[str, int] = dict(best.iter_rows())
    owners = _guid_owners(sources, guids)
    devices = _device_names(sources, {name: owner for name, (owner, _) in owners.items()}, mentions, options)
    adapters = {name: port for name, (_, port) in owners.items() if port is not None}
    return Identity(devices, _port_names(mentions, devices, adapters, netdevs, options))


def known_as(
    device: str, port: str | None, known: Iterable[tuple[str, str]], options: IdentityOptions
) -> tuple[str, str | None]:
    """A name that someone typed, as it is spelled among the `known` devices and ports."""
    mentions = pl.DataFrame(
        [(device, port, SETTING), *((*name, PLAN) for name in known)], MENTIONS_SCHEMA, orient="row"
    )
    guids, netdevs = (
        pl.DataFrame(schema=dict.fromkeys(columns, TEXT))
        for columns in (("guid", "device", "port"), ("device", "port", "netdev"))
    )
    named = resolve(mentions, guids, netdevs, options).renamed(mentions.head(1), "device", "port")
    return named["device"][0], named["port"][0]


def _guid_owners(sources: Mapping[str, int], guids: pl.DataFrame) -> dict[str, tuple[str, str | None]]:
    """For each device that is spelled as a GUID, the named device and NIC that last had it."""
    wanted = {name: key for name in sources if (key := spellings.guid_key(name))}
    if not wanted:
        return {}
    named = guids.filter(~pl.col("device").is_in(list(wanted))).unique(keep="last", maintain_order=True)
    owners = {spellings.guid_key(guid): (device, port) for guid, device, port in named.iter_rows()}
    return {name: owners[key] for name, key in wanted.items() if key in owners}


def _device_names(
    sources: Mapping[str, int], owners: Mapping[str, str], mentions: pl.DataFrame, options: IdentityOptions
) -> dict[str, str]:
    aliased = _aliased(sources, owners, options)
    keys = {name: spellings.device_key(aliased.get(name) or owners.get(name, name)) for name in sources}
    keys = _without_tcp_ports(keys, mentions)
    full = spellings.full_names(set(keys.values()))
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name, key in keys.items():
        groups[full.get(key, key)].append(name)

    def merit(name: str) -> tuple[bool, int, int, bool, str]:
        return name in owners, sources[name], len(name), name != name.lower(), name

    names: dict[str, str] = {}
    for group in groups.values():
        chosen = min((aliased[name] for name in group if name in aliased), default=None) or min(group, key=merit)
        names |= {name: chosen for name in group if name != chosen}
    return names


def _aliased(sources: Mapping[str, int], owners: Mapping[str, str], options: IdentityOptions) -> dict[str, str]:
    if not options.devices and not options.device_patterns:
        return {}
    aliases = {spellings.device_key(name): target for name, target in options.devices.items()}
    patterns = [(re.compile(pattern, re.IGNORECASE), target) for pattern, target in options.device_patterns.items()]

    def target_of(name: str) -> str | None:
        for spelling in (name, spellings.without_tcp_port(name)):
            if target := aliases.get(spellings.device_key(spelling)):
                return target
            for pattern, template in patterns:
                if found := pattern.fullmatch(spelling):
                    return found.expand(template)
        return None

    def last_target_of(name: str) -> str | None:
        chain = [name]
        while (target := target_of(chain[-1])) and target not in chain and len(chain) <= len(aliases) + 1:
            chain.append(target)
        return chain[-1] if len(chain) > 1 or target else None

    found = {name: last_target_of(name) or last_target_of(owners.get(name, name)) for name in sources}
    return {name: target for name, target in found.items() if target}


def _without_tcp_ports(keys: dict[str, str], mentions: pl.DataFrame) -> dict[str, str]:
    """Two exporters of one host differ in their TCP port, but so do two switches behind one proxy or tunnel."""
    hosts = {
        name: spellings.device_key(host)
        for name, key in keys.items()
        if (host := spellings.without_tcp_port(key)) != key
    }
    if not hosts:
        return keys
    ports = mentions.filter(pl.col("device").is_in(list(hosts)), pl.col("port").is_not_null()).select(
        "port", host=pl.col("device").replace(hosts), endpoint=pl.col("device").replace(keys)
    )
    clashes = ports.unique().filter(pl.len().over("host", "port") > 1).select("host", "port").unique()
    proxies = set(clashes["host"]) - {host for host, port in clashes.iter_rows() if spellings.is_rdma_nic(port)}
    apart = proxies | spellings.PLACEHOLDER_HOSTS
    return keys | {name: host for name, host in hosts.items() if host not in apart}


def _port_names(
    mentions: pl.DataFrame,
    devices: Mapping[str, str],
    adapters: Mapping[str, str],
    netdevs: pl.DataFrame,
    options: IdentityOptions,
) -> pl.DataFrame:
    targets = [target for aliases in options.ports.values() for target in aliases.values()]
    spelled = {*mentions["port"].drop_nulls().unique(), *netdevs["netdev"].unique(), *targets}
    keys = {port: spellings.port_key(port) for port in spelled}
    nics = spellings.nic_ports(keys.values())
    contested = len(set(keys.values())) < len(keys) or not set(nics.values()).isdisjoint(keys.values())
    if not (contested or devices or options.ports or netdevs.height):
        return pl.DataFrame(schema=PORTS_SCHEMA)
    ports = (
        mentions.drop_nulls("port")
        .group_by(sent_device="device", sent_port="port")
        .agg(pl.col("source").min(), sampled=(pl.col("source") == SAMPLE).any())
        .with_columns(device=pl.col("sent_device").replace(devices), spelling="sent_port")
    )
    ports = _with_aliases(_with_adapters(ports, adapters), keys, options)
    ports = ports.with_columns(key=pl.col("spelling").replace(keys))
    ports = _with_netdevs(ports, netdevs.with_columns(pl.col("device").replace(devices)), keys)
    return _choose_ports(_with_single_port_nics(ports, nics))


def _with_adapters(ports: pl.DataFrame, adapters: Mapping[str, str]) -> pl.DataFrame:
    """An adapter that is known by its GUID calls its port "1"; its host calls that port by the NIC's name."""
    if not adapters:
        return ports
    nic = pl.col("sent_device").replace_strict(adapters, default=None, return_dtype=TEXT)
    numbered = pl.col("sent_port").str.contains(r"^\d+$")
    only_port = (pl.col("sent_port") == "1") | (pl.len().over("sent_device") == 1)
    # Any other port keeps the GUID in its name, or port 2 of each of a host's adapters would become one port.
    other = pl.format("{}:{}", "sent_device", "sent_port")
    renamed = pl.when(nic.is_not_null() & numbered).then(pl.when(only_port).then(nic).otherwise(other))
    return ports.with_columns(spelling=pl.coalesce(renamed, "spelling"))


def _with_aliases(ports: pl.DataFrame, keys: Mapping[str, str], options: IdentityOptions) -> pl.DataFrame:
    for glob, aliases in options.ports.items():
        matched = [name for name in ports["device"].unique() if fnmatchcase(name.lower(), glob.lower())]
        by_key = {spellings.port_key(name): target for name, target in aliases.items()}
        by_name = {name: by_key[key] for name, key in keys.items() if key in by_key}
        hit = pl.col("device").is_in(matched) & pl.col("spelling").is_in(list(by_name))
        ports = ports.with_columns(
            spelling=pl.when(hit).then(pl.col("spelling").replace(by_name)).otherwise("spelling"),
            source=pl.when(hit).then(pl.lit(ALIAS, pl.Int8)).otherwise("source"),
        )
    return ports


def _with_netdevs(ports: pl.DataFrame, netdevs: pl.DataFrame, keys: Mapping[str, str]) -> pl.DataFrame:
    latest = netdevs.select("device", key=pl.col("netdev").replace(keys), nic=pl.col("port").replace(keys))
    latest = latest.unique(["device", "nic"], keep="last")
    # A netdev over several NICs, such as a bond, is none of them.
    pairs = latest.filter(pl.col("nic").str.replace(":1$", "").n_unique().over("device", "key") == 1)
    return (
        ports.join(pairs.unique(["device", "key"]), on=["device", "key"], how="left")
        .with_columns(key=pl.coalesce("nic", "key"), is_netdev=pl.col("nic").is_not_null())
        .drop("nic")
    )


def _with_single_port_nics(ports: pl.DataFrame, nics: Mapping[str, str]) -> pl.DataFrame:
    """`mlx5_0` is `mlx5_0:1`, unless that NIC has another port too."""
    if not nics:
        return ports
    nic = pl.col("key").replace_strict(nics, default=None, return_dtype=TEXT)
    single = nic.is_not_null() & pl.col("key").str.ends_with(":1").all().over("device", nic)
    return ports.with_columns(key=pl.when(single).then(nic).otherwise("key"))


def _choose_ports(ports: pl.DataFrame) -> pl.DataFrame:
    port = ("device", "key")
    several = ports.filter((pl.len().over(port) > 1) | (pl.col("spelling") != pl.col("sent_port")))
    chosen = (
        several.sort("source", "is_netdev", -pl.col("spelling").str.len_bytes().cast(pl.Int32), "spelling")
        .with_columns(port=pl.col("spelling").first().over(port))
        .sort("is_netdev", pl.col("sent_port") != pl.col("port"), "sent_device", "sent_port")
    )
    shared = pl.col("sampled") & (pl.col("sampled").sum().over(port) > 1)
    return (
        chosen.with_columns(precedence=pl.when(shared).then(pl.col("sampled").cum_sum().over(port)))
        .filter((pl.col("sent_port") != pl.col("port")) | pl.col("precedence").is_not_null())
        .select(pl.col(name).cast(dtype) for name, dtype in PORTS_SCHEMA.items())
    )
