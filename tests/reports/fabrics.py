"""A rail-optimised fabric to plant faults in."""

from tests.reports.rows import link

NICS = ("mlx5_0", "mlx5_3", "mlx5_5", "mlx5_8")


def fabric(units=2, hosts=4, spines=4, nics=NICS, declared=False, speed_gbps=400.0):
    """Hosts gpu-U-H on leaves leaf-U-R, which each have one link to each spine."""
    links = []
    for unit in range(units):
        for rail, nic in enumerate(nics):
            leaf = f"leaf-{unit}-{rail}"
            more = {"rail": str(rail), "gpu": rail} if declared else {}
            links += [link(f"gpu-{unit}-{h}", nic, leaf, f"swp{h}", **more) for h in range(hosts)]
            links += [link(leaf, f"swp{50 + s}", f"spine-{s}", f"swp{unit * len(nics) + rail}") for s in range(spines)]
    return [row | {"speed_gbps": speed_gbps} for row in links]


def cable(links, device, port):
    return next(row for row in links if (row["a_device"], row["a_port"]) == (device, port))


def swap(links, one, other, columns=("b_device", "b_port")):
    one, other = cable(links, *one), cable(links, *other)
    for column in columns:
        one[column], other[column] = other[column], one[column]
    return links


def without(links, *ports):
    return [row for row in links if (row["a_device"], row["a_port"]) not in ports]


def ports_of(links):
    return [(row[f"{end}_device"], row[f"{end}_port"]) for row in links for end in "ab"]


def devices_of(links):
    return sorted({device for device, _ in ports_of(links)})
