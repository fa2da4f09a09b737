// A host or switch, or one of its ports: counters, peers, jobs and past incidents.

import { ApiError, get } from "./api.js";
import { rangeChoices, rangeOf } from "./controls.js";
import { address, badge, card, emptyState, h, heading, linkedCard, table } from "./dom.js";
import { MISSING, gbps, number, percent, words } from "./format.js";
import { eventTable, incidentTable } from "./incident.js";
import { jobTable } from "./jobs.js";
import { deviceLink, placeLink } from "./links.js";
import { panelOf, signalCard } from "./signals.js";

const MOST_LISTED = 10;
const MOST_PORTS = 500;

const peerLink = (one) => (one.peer_device ? placeLink({ device: one.peer_device, port: one.peer_port }) : MISSING);

function counterCard({ port, counters, incidents }) {
  const worst = port ? "" : ", of the worst port";
  const panels = [
    panelOf(counters, "Traffic, in Gb/s", "Gb/s", { tx_gbps: "sent", rx_gbps: "received" }),
    !port && panelOf(counters, "Utilisation", "share", { utilisation: "busiest port", mean_utilisation: "mean port" }),
    panelOf(counters, `Time paused${worst}`, "share", { paused_share: "paused", pausing_share: "pausing its peer" }),
    panelOf(counters, `Peak queue, in bytes${worst}`, "bytes", { queue_peak_bytes: "queue" }),
    panelOf(counters, "Congestion, a second", "1/s", {
      ecn_per_second: "ECN marks",
      pause_frames_per_second: "pause frames",
      xmit_wait_per_second: "transmit waits",
    }),
    panelOf(counters, "Losses, a second", "1/s", {
      drops_per_second: "drops",
      errors_per_second: "errors",
      retransmits_per_second: "retransmissions",
    }),
    panelOf(counters, "Received light, in dBm", "dBm", { rx_power_dbm: "light" }),
    panelOf(counters, "FEC corrections, a second", "1/s", { corrections_per_second: "corrections" }),
  ];
  return signalCard("Counters", panels.filter(Boolean), incidents.items, "Send its port counters.");
}

function portTable({ device, ports }, means) {
  const byPort = new Map(means.rows.map((row) => [row.port, row]));
  const mean = (column, format) => (one) => format(byPort.get(one.port)?.[column]);
  return table(
    ports,
    ["Port", ({ port }) => placeLink({ device, port }, port), "wide"],
    ["Cabled to", peerLink, "wide"],
    ports.some((one) => one.gpus.length) && ["GPU", (one) => one.gpus.join(", ") || MISSING, "number"],
    ["Speed", (one) => gbps(one.speed_gbps), "number"],
    ["Sent", mean("tx_gbps", gbps), "number"],
    ["Paused", mean("paused_share", percent), "number"],
    ["Pausing its peer", mean("pausing_share", percent), "number"],
    ["Drops a second", mean("drops_per_second", number), "number"],
    ["Errors a second", mean("errors_per_second", number), "number"],
  );
}

function deviceHeading({ device, port }) {
  if (!port) return heading(device.device, h("div.row", badge(words(device.kind))));
  const facts = [
    h("span", "of ", deviceLink(device.device)),
    h("span", port.peer_device ? ["cabled to ", peerLink(port)] : "with no known cable"),
    port.speed_gbps && h("span", `at ${gbps(port.speed_gbps)}`),
    port.gpus.length > 0 && h("span", `for GPU ${port.gpus.join(", ")}`),
  ];
  return heading(`${device.device} ${port.port}`, h("div.row.muted", badge("Port"), facts));
}

export const oneDevice = {
  title: "Device",
  async load(query, name) {
    const device = await get(`devices/${encodeURIComponent(name)}`);
    const port = device.ports.find((one) => one.port === query.port);
    if (query.port && !port) throw new ApiError(404, `No port of ${device.device} is called ${query.port}.`);
    const [own, range] = [{ device: device.device, port: port?.port }, rangeOf(query)];
    const latest = { ...own, sort: "urgent", limit: MOST_LISTED };
    const [counters, means, events, jobs, incidents] = await Promise.all([
      get(port ? "series/port" : "series/fabric", { ...own, ...range }),
      !port && get("series/worst-ports", { ...own, ...range, worst_by: "utilisation", limit: MOST_PORTS }),
      get("series/events", { device: own.device, ...range }),
      get("jobs", latest),
      get("incidents", latest),
    ]);
    const ownEvents = events.rows.filter((event) => !port || event.port === port.port);
    return { device, port, own, counters, means, events: ownEvents, jobs, incidents };
  },
  render(data, query) {
    const { device, own, means, events, jobs, incidents } = data;
    const more = (view, text) => h("a", { href: address(view, null, { device: own.device }) }, text);
    return [
      h(
        "div.row.spread",
        deviceHeading(data),
        rangeChoices("devices", query, { id: own.device, usual: "Latest hour" }),
      ),
      h(
        "div.row.apart",
        more("alerts", "Its alerts"),
        more("parts", "Its parts to replace"),
        more("regressions", "Its rollouts"),
      ),
      counterCard(data),
      means && device.ports.length > 0 && card("Ports, with their means in this period", portTable(device, means)),
      linkedCard(
        "Incidents",
        address("incidents", null, own),
        incidents.items.length ? incidentTable(incidents.items) : emptyState("No incident names it"),
      ),
      linkedCard(
        "Jobs",
        address("jobs", null, own),
        jobs.items.length ? jobTable(jobs.items) : emptyState("None is known", "Placements say where jobs run."),
      ),
      events.length > 0 && linkedCard("Events in this period", address("events", null, own), eventTable(events)),
    ];
  },
};
