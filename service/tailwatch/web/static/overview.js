// Is anything slow now, and what has it cost?

import { alertTable } from "./alerts.js";
import { get } from "./api.js";
import { rangeChoices, rangeOf } from "./controls.js";
import { address, bar, card, emptyState, figures, h, heading, listCard, ticked } from "./dom.js";
import { counted, duration, gpuTime, listed, moment, number, words } from "./format.js";
import { eventTable, incidentTable } from "./incident.js";
import { noIncidents, noVerdicts } from "./results.js";
import { verdictTable } from "./verdict.js";

const STALE_SECONDS = 300;
const MOST_ALERTS = 200;

const isStale = (status) => status.lag.data_seconds == null || status.lag.data_seconds > STALE_SECONDS;

/** All is called well only on current data from jobs. */
function headline(status, open) {
  const jobs = [...new Set(open.flatMap((alert) => alert.jobs))];
  if (!status.watermark)
    return ["No samples yet", "Cabling, placement or changes have arrived, but no counters or collectives."];
  if (isStale(status))
    return [
      "No current data",
      `The latest sample is from ${moment(status.watermark)} UTC. Below is what the data up to then shows.`,
    ];
  if (jobs.length)
    return [`${counted(jobs.length, "job")} ${jobs.length === 1 ? "is" : "are"} slow now`, listed(jobs, 6)];
  if (!status.rows.collectives && !status.rows.timings)
    return ["No data from jobs", "Send collectives or step timings to learn whether any is slow."];
  return ["No job is slow now", "The current data shows no sustained slowdown."];
}

function lostByCause(losses) {
  const byCause = new Map();
  for (const { cause, lost_gpu_seconds } of losses) byCause.set(cause, (byCause.get(cause) ?? 0) + lost_gpu_seconds);
  const ranked = [...byCause].sort((a, b) => b[1] - a[1]);
  const line = ([cause, lost]) =>
    h(
      "li",
      h("div.row.spread", words(cause), h("span.muted", gpuTime(lost))),
      bar([[lost / ranked[0][1], "var(--series-0)"]]),
    );
  return ranked.length ? h("ul.plain", ranked.map(line)) : emptyState("None was lost");
}

const linkedCard = (title, href, ...body) =>
  h(
    "section.card",
    h("div.row.spread", h("h2", title), h("a.small", { href, "aria-label": `See all: ${title}` }, "See all")),
    body,
  );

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

function overviewFigures({ status, losses, firing }, open) {
  const unhandled = firing.items.filter((alert) => !alert.acknowledged && !alert.silenced_by.length).length;
  const lost = losses.items.reduce((sum, loss) => sum + loss.lost_gpu_seconds, 0);
  const measured = status.rows.collectives || status.rows.timings || losses.items.length;
  return figures(
    { label: "Open incidents", value: number(open.length), note: "not yet recovered", tone: open.length ? "bad" : "" },
    { label: "GPU time lost", value: gpuTime(measured ? lost : null), note: "in this time range" },
    {
      label: "Alerts firing",
      value: `${firing.items.length}${firing.next ? "+" : ""}`,
      note: `${unhandled} not handled`,
      tone: unhandled ? "warn" : "",
    },
    {
      label: "Age of the data",
      value: duration(status.lag.data_seconds),
      note: counted(status.source_count, "source"),
      tone: isStale(status) ? "warn" : "",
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
  refreshes: () => true,
  async load(query) {
    const range = rangeOf(query);
    const [status, incidents, verdicts, events, losses, firing] = await Promise.all([
      get("status"),
      get("incidents", { ...range, limit: 6 }),
      get("regressions", { ...range, limit: 4 }),
      get("events", { ...range, harmful: "true", limit: 6 }),
      get("idle", range),
      get("alerts", { state: "firing", limit: MOST_ALERTS }),
    ]);
    return { status, incidents, verdicts, events, losses, firing };
  },
  render(data, query) {
    const { status, incidents, verdicts, events, losses, firing } = data;
    const problems = listCard("Tailwatch itself needs attention", serviceProblems(status));
    if (!Object.values(status.rows).some(Boolean) && !incidents.items.length) return [problems, welcome()];
    const open = firing.items.filter((alert) => alert.kind === "incident");
    const others = firing.items.filter((alert) => alert.kind !== "incident");
    const [title, detail] = headline(
      status,
      open.filter((alert) => alert.live),
    );
    return [
      h("div.row.spread", heading(title, h("p.muted", detail)), rangeChoices("", query)),
      problems,
      overviewFigures(data, open),
      h(
        "div.columns.lopsided",
        linkedCard(
          "Incidents",
          address("incidents", null, query),
          incidents.items.length ? incidentTable(incidents.items) : noIncidents(),
        ),
        card("GPU time lost, by cause", lostByCause(losses.items)),
      ),
      others.length > 0 && linkedCard("Other alerts", address("alerts"), alertTable(others.slice(0, 5))),
      linkedCard(
        "Rollouts",
        address("regressions", null, query),
        verdicts.items.length ? verdictTable(verdicts.items) : noVerdicts(),
      ),
      card("Harmful events on ports and GPUs", events.items.length ? eventTable(events.items) : emptyState("None")),
    ];
  },
};
