// Alerts, and acknowledging them.

import { get, send } from "./api.js";
import { ask, rangeOf, remark, remarkFields } from "./controls.js";
import { address, badge, bullets, card, emptyState, h, heading, linkedCard, table, ticked } from "./dom.js";
import { moment, number, period, words } from "./format.js";
import { eventTable } from "./incident.js";
import { deviceLink, jobLink, linkList } from "./links.js";
import { BY_TIME, listView, pageQuery } from "./lists.js";
import { activeSilences, holdingLines, maintenanceButton, silenceAlert, silenceTable } from "./silences.js";

const MOST_SILENCES = 5;

const alertPath = (alert) => `alerts/${encodeURIComponent(alert.id)}`;

const acknowledge = (alert) =>
  ask(
    "Acknowledge this alert",
    "Acknowledge",
    [h("p.muted", "It keeps firing until its cause is gone, but nobody is reminded of it."), remarkFields()],
    (values) => send("POST", `${alertPath(alert)}/acknowledge`, remark(values)),
  );

const unacknowledge = (alert) =>
  ask("Take the acknowledgement back", "Take back", h("p.muted", "Its notes go, and reminders start again."), () =>
    send("DELETE", `${alertPath(alert)}/acknowledge`),
  );

function alertAddress(alert) {
  if (alert.incident_id) return address("incidents", alert.incident_id);
  return alert.regression_id ? address("regressions", alert.regression_id) : address("alerts", alert.id);
}

const toneOf = (alert) => (alert.state === "resolved" ? "" : alert.severity === "critical" ? "bad" : "warn");

const alertBadges = (alert) => [
  badge(words(alert.state), toneOf(alert)),
  alert.acknowledged && badge("Acknowledged", "good"),
  alert.silenced_by.length > 0 && badge("Silenced"),
  !alert.live && badge("Not sent"),
];

function alertActions(alert) {
  const button = (text, action) => h("button", { type: "button", onclick: () => action(alert) }, text);
  return h(
    "div.row",
    alert.state === "firing" && [
      alert.acknowledged ? button("Unacknowledge", unacknowledge) : button("Acknowledge", acknowledge),
      button("Silence", silenceAlert),
    ],
    alert.dashboard && h("a", { href: alert.dashboard }, "Open in Grafana"),
  );
}

const noteLine = ({ by, time, comment }) =>
  h("p.muted.small", `Acknowledged by ${by ?? "someone"} at ${moment(time)} UTC${comment ? `: ${comment}` : ""}`);

const handling = (alert, silences) => [
  alert.acknowledged && [...alert.acknowledged.earlier, alert.acknowledged].map(noteLine),
  holdingLines(alert, silences),
];

function concerned({ jobs, places }) {
  // The scope of a change may be a job.
  const devices = [...new Set(places.flat())].filter((name) => !jobs.includes(name));
  return [
    jobs.length > 0 && h("span.muted.small", "Jobs: ", linkList(jobs, jobLink)),
    devices.length > 0 && h("span.muted.small", "Devices: ", linkList(devices, deviceLink)),
  ];
}

/** The alert of the incident or verdict that is being shown. */
export const alertStrip = (alert, silences) =>
  alert?.state === "firing" &&
  h(
    `section.card.${toneOf(alert)}`,
    { "data-key": alert.id },
    h("div.row.spread", h("div.row", h("h2", "Its alert"), alertBadges(alert)), alertActions(alert)),
    handling(alert, silences),
  );

function alertCard(alert, silences, whole = false) {
  const details = [
    bullets(alert.evidence),
    alert.runbook && h("p", h("strong", "Next: "), ticked(alert.runbook)),
    whole && alert.incident_id && h("a", { href: alertAddress(alert) }, "Open its incident"),
    whole && alert.regression_id && h("a", { href: alertAddress(alert) }, "Open its verdict"),
  ].filter(Boolean);
  return h(
    `section.card.${toneOf(alert)}`,
    { "data-key": alert.id },
    h(
      "div.heading",
      !whole && h("h3", h("a", { href: alertAddress(alert) }, alert.title)),
      h("div.row", alertBadges(alert), h("span.muted.small", period(alert.start, alert.end)), concerned(alert)),
    ),
    h("p", alert.summary),
    alert.resolution && h("p.muted", alert.resolution),
    whole
      ? details
      : details.length > 0 && h("details", h("summary", "Evidence and next step"), h("div.stack", details)),
    alertActions(alert),
    handling(alert, silences),
  );
}

export const alertTable = (alerts) =>
  table(
    alerts,
    ["Alert", (alert) => h("a", { href: alertAddress(alert) }, alert.title), "wide"],
    ["", (alert) => h("div.row", alertBadges(alert))],
    ["Began (UTC)", (alert) => moment(alert.start), "number"],
  );

/** Those that fire are cards, and each run of resolved ones between them is a table. */
function alertsInOrder(alerts, silences) {
  const runs = [];
  for (const alert of alerts) {
    if (alert.state === runs.at(-1)?.[0].state) runs.at(-1).push(alert);
    else runs.push([alert]);
  }
  return runs.map((run) =>
    run[0].state === "firing" ? run.map((alert) => alertCard(alert, silences)) : card("Resolved", alertTable(run)),
  );
}

export const alertList = listView({
  view: "alerts",
  title: "Alerts",
  about: "One for each cause. Those in old data are listed, but not sent.",
  states: ["firing", "resolved"],
  sorts: { urgent: "Most urgent", ...BY_TIME, cost: "Most lost" },
  async fetch(query) {
    const { cause, state } = query;
    const [page, silences] = await Promise.all([
      get("alerts", { ...pageQuery(query), cause, state }),
      activeSilences(),
    ]);
    return { page, silences };
  },
  action: maintenanceButton,
  draw: ({ page, silences }) => alertsInOrder(page.items, silences),
  nothing: () => emptyState("Nothing is firing"),
  beside: ({ silences }) =>
    h(
      "div",
      { "data-key": "silences" },
      linkedCard(
        `Silences and maintenance: ${silences.length ? number(silences.length) : "none"} in force or planned`,
        address("silences"),
        silences.length > 0 && silenceTable(silences.slice(0, MOST_SILENCES)),
      ),
    ),
});

export const oneAlert = {
  title: "Alert",
  async load(query, id) {
    const [alert, silences] = await Promise.all([get(alertPath({ id })), activeSilences()]);
    const range = query.from ? rangeOf(query) : { from: alert.start, to: alert.end };
    return { alert, silences, events: alert.kind === "port" ? (await get("events", range)).items : [] };
  },
  render: ({ alert, silences, events }) => [
    heading(alert.title),
    alertCard(alert, silences, true),
    events.length > 0 && card("Events at the time", eventTable(events)),
  ],
};
