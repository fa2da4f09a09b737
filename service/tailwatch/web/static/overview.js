// Is anything slow now, and what has it cost?

import { alertTable } from "./alerts.js";
import { get } from "./api.js";
import { rangeChoices, rangeOf } from "./controls.js";
import { address, bar, card, emptyState, figures, h, heading, linkedCard, listCard, ticked } from "./dom.js";
import { cost, counted, duration, gpuHours, number, words, worth } from "./format.js";
import { eventTable, incidentTable } from "./incident.js";
import { noIncidents, noVerdicts } from "./results.js";
import { verdictTable } from "./verdict.js";

const STALE_SECONDS = 300;
const MOST_ALERTS = 200;

/** Why finding nothing may mean nothing, or undefined. */
const unanalysed = ({ cannot_tell }) => cannot_tell.analysis_failing ?? cannot_tell.analysis_behind;

function noneLost(outlook) {
  if (unanalysed(outlook)) return emptyState("Cannot tell yet", "The analysis has not caught up.");
  if (outlook.job_data_age_seconds == null) return emptyState("Cannot tell", "Send collectives or step timings.");
  return emptyState(Object.keys(outlook.cannot_tell).length ? "None in the data that has arrived" : "None was lost");
}

function noEvents({ status, outlook }) {
  if (!status.rows.ports && !status.rows.gpus) return emptyState("Cannot tell", "Send port counters or GPU samples.");
  return emptyState(unanalysed(outlook) ? "Cannot tell yet" : "None");
}

function lostByCause(losses, outlook, query) {
  const byCause = new Map();
  for (const { cause, lost_gpu_seconds } of losses) byCause.set(cause, (byCause.get(cause) ?? 0) + lost_gpu_seconds);
  const ranked = [...byCause].sort((a, b) => b[1] - a[1]);
  const line = ([cause, lost]) =>
    h(
      "li",
      h(
        "div.row.spread",
        h("a", { href: address("incidents", null, { ...query, cause }) }, words(cause)),
        h("span.muted.small", cost(lost)),
      ),
      bar([[lost / ranked[0][1], "var(--series-0)"]]),
    );
  return ranked.length ? h("ul.plain", ranked.map(line)) : noneLost(outlook);
}

const welcome = () =>
  h(
    "section.card",
    h(
      "div.empty",
      h("h1", "Nothing has arrived yet"),
      h("p", "Load counters, collective traces or cabling. The format is detected."),
      h("pre", `tailwatch ingest PATH... --url ${location.origin}${location.pathname.replace(/\/$/, "")}`),
      h("p", ticked("Or run `tailwatch demo` to see a simulated cluster with faults.")),
    ),
  );

function overviewFigures({ status, outlook, losses, firing, open }) {
  const unhandled = firing.items.filter((alert) => !alert.acknowledged && !alert.silenced_by.length).length;
  const lost = losses.items.reduce((sum, loss) => sum + loss.lost_gpu_seconds, 0);
  const age = outlook.job_data_age_seconds;
  const measured = losses.items.length || (age != null && !unanalysed(outlook));
  return figures(
    {
      label: "Open incidents",
      value: number(open),
      note: h("a", { href: address("incidents", null, { state: "open" }) }, "not yet recovered"),
      tone: open ? "bad" : "",
    },
    {
      label: "GPU time lost",
      value: gpuHours(measured ? lost : null),
      note: (measured && worth(lost)) || "in this time range",
    },
    {
      label: "Alerts firing",
      value: number(firing.total),
      note: h(
        "a",
        { href: address("alerts", null, { state: "firing" }) },
        `${unhandled}${unhandled === MOST_ALERTS ? "+" : ""} not handled`,
      ),
      tone: unhandled ? "warn" : "",
    },
    {
      label: "Age of the jobs' data",
      value: h("span", { "data-age": age }, duration(age)),
      note: counted(status.source_count, "source"),
      tone: age == null || age > STALE_SECONDS ? "warn" : "",
    },
  );
}

function serviceProblems({ problems, transports }) {
  const failing = Object.entries(transports).map(([name, state]) => [name, state?.problem]);
  return [...new Map([...failing, ...Object.entries(problems)])]
    .filter(([, problem]) => problem)
    .map(([part, problem]) => `${part}: ${problem}`);
}

export const overview = {
  title: "Overview",
  async load(query) {
    const range = rangeOf(query);
    const [status, outlooks, open, incidents, verdicts, events, losses, firing] = await Promise.all([
      get("status"),
      get("series/outlook"),
      get("incidents", { state: "open", limit: 1, count: true }),
      get("incidents", { ...range, sort: "urgent", limit: 6 }),
      get("regressions", { ...range, limit: 4 }),
      get("events", { ...range, harmful: "true", limit: 6 }),
      get("idle", range),
      get("alerts", { state: "firing", sort: "urgent", limit: MOST_ALERTS, count: true }),
    ]);
    return { status, outlook: outlooks.rows[0], open: open.total, incidents, verdicts, events, losses, firing };
  },
  render(data, query) {
    const { status, outlook, incidents, verdicts, events, losses, firing } = data;
    const problems = listCard("Tailwatch itself needs attention", serviceProblems(status));
    if (!Object.values(status.rows).some(Boolean) && !incidents.items.length) return [problems, welcome()];
    const listed = new Set(incidents.items.map((incident) => incident.id));
    const others = firing.items.filter((alert) => !listed.has(alert.incident_id));
    return [
      h("div.row.spread", heading(outlook.headline, h("p.muted", outlook.detail)), rangeChoices("", query)),
      problems,
      overviewFigures(data),
      h(
        "div.columns.lopsided",
        linkedCard(
          "Incidents",
          address("incidents", null, query),
          incidents.items.length ? incidentTable(incidents.items) : noIncidents(),
        ),
        card("GPU time lost, by cause", lostByCause(losses.items, outlook, query)),
      ),
      others.length > 0 && linkedCard("Other alerts", address("alerts"), alertTable(others.slice(0, 5))),
      linkedCard(
        "Rollouts",
        address("regressions", null, query),
        verdicts.items.length ? verdictTable(verdicts.items) : noVerdicts(),
      ),
      linkedCard(
        "Harmful events on ports and GPUs",
        address("events", null, { ...query, state: "harmful" }),
        events.items.length ? eventTable(events.items) : noEvents(data),
      ),
    ];
  },
};
