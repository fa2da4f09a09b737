// One incident, and tables of incidents and events.

import { deathCard } from "./deaths.js";
import { address, badge, bullets, card, emptyState, figures, h, heading, listCard, table, ticked } from "./dom.js";
import { fabricDrawing } from "./fabric.js";
import {
  MISSING,
  capitalised,
  duration,
  gpuHours,
  listed,
  moment,
  percent,
  period,
  place,
  ratio,
  secondsBetween,
  withCauseInWords,
  words,
  worth,
} from "./format.js";
import { jobLink, linkList, placeLink } from "./links.js";
import { timelineCard } from "./timeline.js";

const EVIDENCE_AT_FIRST = 5;
const CULPRIT_TONES = { origin: "bad", suspect: "warn", victim: "" };

export function incidentTitle({ cause, culprits }) {
  const what =
    cause === "unexplained" ? "Unexplained slowdown" : cause === "change" ? "Slowdown after a change" : words(cause);
  const where = culprits.length && cause !== "change" ? place(culprits[0]) : "";
  return where ? `${what} at ${where}` : what;
}

const incidentBadge = (incident) => (incident.end ? badge("Ended") : badge("Ongoing", "bad"));

const lasted = ({ start, end, last_seen }) => duration((end ?? last_seen) && secondsBetween(start, end ?? last_seen));

/** A job of unknown size is counted as one GPU. */
function lostBy(incident, job) {
  const seconds = job ? (incident.lost_gpu_seconds_by_job[job] ?? 0) : incident.lost_gpu_seconds;
  const isLeast = incident.gpus_unknown.some((one) => !job || one === job);
  return { hours: `${isLeast ? "≥ " : ""}${gpuHours(seconds)}`, money: worth(seconds) };
}

const lostCell = ({ hours, money }) => [hours, h("div.muted.small", money)];

const slowdownOf = ({ cause, deaths, slowdown }) => (cause === "hang" || deaths.length ? "Stopped" : ratio(slowdown));

/** With a `job`, only its part of each cost. */
export const incidentTable = (incidents, job) =>
  table(
    incidents,
    [
      "Incident",
      (one) => [
        h("a", { href: address("incidents", one.id) }, incidentTitle(one)),
        h("div.muted.small", linkList(one.jobs, jobLink)),
      ],
      "wide",
    ],
    ["", incidentBadge],
    ["Began (UTC)", (one) => moment(one.start), "tight"],
    ["Lasted", lasted, "number"],
    ["Slowdown", slowdownOf, "number"],
    [job ? "Lost by this job" : "Lost", (one) => lostCell(lostBy(one, job)), "number"],
  );

export const eventTable = (events) =>
  table(
    events,
    ["Event", (event) => event.summary, "wide"],
    ["Where", (event) => placeLink(event), "tight"],
    ["", (event) => badge(words(event.kind), event.harmful ? "warn" : "")],
    ["Began (UTC)", (event) => moment(event.start), "tight"],
    ["Lasted", (event) => (event.end ? duration(secondsBetween(event.start, event.end)) : "ongoing"), "number"],
  );

function culpritCard(culprits) {
  if (!culprits.length) return card("Culprits", emptyState("Nothing is blamed", "The data points to no port or rank."));
  const peer = (one) =>
    one.peer_device && h("div.muted.small", "Cabled to ", placeLink({ device: one.peer_device, port: one.peer_port }));
  const details = (one) => [
    one.queue && `queue ${one.queue}`,
    one.port && one.host && one.gpu != null && `used by ${place({ device: one.host, gpu: one.gpu, rank: one.rank })}`,
  ];
  const rows = (some) =>
    table(
      some,
      [
        "Port or rank",
        (one) => [placeLink(one), peer(one), h("div.muted.small", details(one).filter(Boolean).join(", "))],
        "wide",
      ],
      ["", (one) => badge(capitalised(one.role), CULPRIT_TONES[one.role]), "number"],
    );
  const [first, rest] = [culprits.slice(0, 4), culprits.slice(4)];
  return card(
    "Culprits",
    rows(first),
    rest.length > 0 && h("details", h("summary", `${rest.length} more`), rows(rest)),
  );
}

function evidenceCard({ evidence, correlation }) {
  const lines = evidence.map((one) => one.summary);
  if (!lines.length) return card("Evidence", emptyState("None was found"));
  if (correlation)
    lines.push(
      `Correlation of ${correlation.signal} with GPU idle time: ${correlation.coefficient.toFixed(2)}, at a lag of ${correlation.lag_seconds} s`,
    );
  const rest = lines.splice(EVIDENCE_AT_FIRST);
  return card(
    "Evidence",
    bullets(lines),
    rest.length > 0 && h("details", h("summary", `${rest.length} more`), bullets(rest)),
  );
}

function runbookCard(runbook) {
  const step = (name, text) => [h("strong", `${name}. `), ticked(text)];
  const steps = [
    ...runbook.check.map((text) => step("Check", text)),
    step("Drain", runbook.drain),
    step("Mend", runbook.replace),
    step("Verify", runbook.verify),
  ];
  return card("What to do", h("p.muted", runbook.meaning), bullets(steps));
}

function incidentFigures(incident) {
  const byJob = Object.entries(incident.lost_gpu_seconds_by_job ?? {}).sort((a, b) => b[1] - a[1]);
  return figures(
    {
      label: "Slowdown",
      value: slowdownOf(incident),
      note: linkList(incident.jobs, jobLink),
      tone: "bad",
    },
    {
      label: "Lost",
      value: lostBy(incident).hours,
      note:
        [
          worth(incident.lost_gpu_seconds),
          byJob.length > 1 && `${percent(byJob[0][1] / incident.lost_gpu_seconds)} of it by ${byJob[0][0]}`,
          incident.gpus_unknown.length > 0 && `the size of ${listed(incident.gpus_unknown)} is unknown`,
        ]
          .filter(Boolean)
          .join("; ") || "above the baseline",
    },
    {
      label: "Lasted",
      value: lasted(incident),
      note: incident.end
        ? `until it ${incident.deaths.length ? "was over" : "recovered"}`
        : `last seen ${moment(incident.last_seen)}`,
    },
    {
      label: "Confidence",
      value: incident.cause === "unexplained" ? MISSING : percent(incident.confidence),
      note: "in the cause",
    },
  );
}

/** `picture`, `runbook`, `alert` and `feedback` may be missing. */
export function incidentView({ incident, picture, runbook, events, alert, feedback }) {
  const { tail = [], fabric } = picture ?? {};
  const tails = tail.map((one) => ({ ...one, title: "Collective tail, p99" }));
  const series = [...tails, ...incident.evidence.flatMap((evidence) => evidence.series)];
  const drawing = fabric?.nodes.length
    ? fabricDrawing(fabric)
    : emptyState(
        "The cabling is not known",
        "Send LLDP, `ibnetdiscover` output or a `links` file to have the fabric drawn.",
      );
  return [
    heading(
      incidentTitle(incident),
      h("div.row", incidentBadge(incident), h("span.muted", period(incident.start, incident.end))),
      h("p", incident.summary),
    ),
    incidentFigures(incident),
    alert,
    incident.deaths.map((death) => deathCard(death, { whole: true })),
    h("div.columns.uneven", timelineCard(incident, series), evidenceCard(incident)),
    card(incident.path.length ? "From the origin to its victims" : "In the fabric", drawing),
    h("div.columns", culpritCard(incident.culprits), runbook && runbookCard(runbook)),
    feedback,
    incident.ruled_out.length + incident.not_checked.length > 0 &&
      h(
        "div.columns",
        listCard("Ruled out", incident.ruled_out.map(withCauseInWords)),
        listCard("Not checked", incident.not_checked.map(withCauseInWords)),
      ),
    events.length > 0 &&
      h("section.card", h("details", h("summary", "Events on ports and GPUs at the time"), eventTable(events))),
  ];
}
