// The self-contained report: every view on one page, so that it can be searched and printed whole.

import { address, card, emptyState, fill, h, heading, table } from "./dom.js";
import { cost, counted, listed, moment, setPrice, words } from "./format.js";
import { eventTable, incidentTitle, incidentView } from "./incident.js";
import { jobView } from "./job.js";
import { verdictTitle, verdictView } from "./verdict.js";

const report = JSON.parse(document.getElementById("report").textContent);
setPrice(report.price);
const verdictAddress = (index) => address("regressions", index + 1);

function happenings() {
  const link = (href, text) => h("a", { href }, text);
  return [
    ...report.incidents.map((one) => ({
      ...one,
      what: "Incident",
      text: [
        link(address("incidents", one.id), incidentTitle(one)),
        `: ${listed(one.jobs)} lost ${cost(one.lost_gpu_seconds)}`,
      ],
    })),
    ...report.regressions.map((one, index) => ({
      start: one.time,
      end: one.time,
      what: "Change",
      text: [link(verdictAddress(index), verdictTitle(one)), `: ${words(one.verdict).toLowerCase()}`],
    })),
    ...report.events.filter((one) => one.harmful).map((one) => ({ ...one, what: "Event", text: one.summary })),
  ]
    .filter((one) => one.start)
    .sort((a, b) => new Date(a.start) - new Date(b.start));
}

function happeningsCard() {
  const rows = happenings();
  const ended = (one) => (one.what === "Change" ? "" : one.end ? moment(one.end) : "ongoing");
  return (
    rows.length > 0 &&
    card(
      "What happened, in order",
      table(
        rows,
        ["Began (UTC)", (one) => moment(one.start), "tight"],
        ["", (one) => one.what, "tight"],
        ["What", (one) => one.text, "wide"],
        ["Ended", ended, "number"],
      ),
    )
  );
}

function versionsCard() {
  const changes = report.regressions.map((verdict) => verdict.change).filter((change) => change?.to);
  const rows = [
    ...report.versions.map((one) => ({ ...one, where: listed(one.devices, 6) })),
    ...changes.map((change) => ({
      key: change.kind,
      value: change.from ? `${change.to} (was ${change.from})` : change.to,
      since: change.time,
      where: change.scope,
    })),
  ];
  // A verdict lists the versions that differ between its sides itself.
  if (!rows.length) return !report.regressions.length && h("p.muted", "No firmware, driver or NCCL version is known.");
  return card(
    "Versions",
    table(
      rows,
      ["What", (one) => words(one.key)],
      ["Version", (one) => one.value, "wide"],
      ["On", (one) => one.where],
      ["Since (UTC)", (one) => moment(one.since), "number"],
    ),
  );
}

const chapter = (href, view) => h("article.stack", { id: href.slice(1) }, view);

const counts = { incident: report.incidents.length, verdict: report.regressions.length, event: report.events.length };
const totals = Object.keys(counts)
  .filter((noun) => counts[noun])
  .map((noun) => counted(counts[noun], noun));
const written = `written ${moment(report.written)} UTC by Tailwatch ${report.tailwatch}`;
const caveats = report.unseen ? [`That is no all-clear: ${report.unseen}.`] : [];
const overviewCards = [
  heading("Tailwatch report", h("p.muted", [...totals, written].join(" · "))),
  !report.incidents.length &&
    !report.regressions.length &&
    h("section.card", emptyState("No incident and no change was found in this data", ...caveats)),
  happeningsCard(),
];
fill(
  document.getElementById("view"),
  report.job ? jobView(report.job, { note: written }) : overviewCards,
  versionsCard(),
  report.incidents.map((incident) =>
    chapter(
      address("incidents", incident.id),
      incidentView({
        incident,
        picture: report.pictures[incident.id],
        runbook: report.runbooks[incident.cause],
        events: [],
      }),
    ),
  ),
  report.regressions.map((verdict, index) => chapter(verdictAddress(index), verdictView(verdict))),
  report.events.length > 0 && h("article", card("All events on ports and GPUs", eventTable(report.events))),
);
