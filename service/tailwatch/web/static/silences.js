// Silences and maintenance windows: making, listing and ending them.

import { get, getAll, send } from "./api.js";
import { ask, field, remark, remarkFields } from "./controls.js";
import { address, badge, emptyState, fill, h, table } from "./dom.js";
import { counted, listed, moment, period, words } from "./format.js";
import { BY_TIME, listView, pageQuery } from "./lists.js";

const TYPING_PAUSE_MS = 300;

/** Those in force, and those that are planned. */
export const activeSilences = () => getAll("silences", { active: true });

const hoursField = () =>
  field("For how many hours", {
    name: "hours",
    type: "number",
    value: 4,
    min: 0.1,
    max: 8784,
    step: "any",
    required: true,
  });

const remarkOf = ({ by, comment }) => [by, comment].filter(Boolean).join(": ");

export const silenceAlert = (alert) =>
  ask("Silence this alert", "Silence", [hoursField(), remarkFields()], (values) =>
    send("POST", "silences", { alert_id: alert.id, hours: Number(values.hours), ...remark(values) }),
  );

function endButton({ id }) {
  const note = h("p.muted", "Alerts that still fire are sent, unless another silence covers them.");
  const onclick = () =>
    ask("End this silence", "End now", note, () => send("DELETE", `silences/${encodeURIComponent(id)}`));
  return h("button", { type: "button", onclick, "data-key": id }, "End");
}

const reachText = ({ names, unmatched, alerts }) => [
  names.length > 0 && h("p", `It matches ${counted(names.length, "device")}: ${listed(names, 12)}.`),
  unmatched.length > 0 && h("p.problem", `Nothing known matches ${listed(unmatched, 12)}.`),
  h(
    "p.muted",
    `It would silence ${counted(alerts.length, "firing alert")}`,
    alerts.length ? `: ${listed(alerts.map((alert) => alert.title))}` : ".",
  ),
];

function planMaintenance() {
  const reach = h("div.small", { role: "status" });
  let previewed, timer;
  const matchers = (text) => ({ devices: text.split(/\s+/).filter(Boolean) });
  async function preview(text) {
    const found = text.trim() && (await send("POST", "silences/preview", matchers(text)));
    if (text !== devices.control.value) return;
    fill(reach, found && reachText(found));
    previewed = text;
  }
  function oninput({ target }) {
    clearTimeout(timer);
    // What goes wrong here goes wrong again on saving, and is shown then.
    timer = setTimeout(() => preview(target.value).catch(() => fill(reach)), TYPING_PAUSE_MS);
  }
  const devices = field(
    "Devices",
    { name: "devices", required: true, placeholder: "leaf3 node[01-12]", autocomplete: "off", oninput },
    "Names, globs or Slurm host lists. Alerts about them and their links are not sent.",
  );
  const fields = [
    devices,
    reach,
    field("Start (UTC)", { name: "start", type: "datetime-local" }, "Leave it empty to start now."),
    hoursField(),
    remarkFields(),
  ];
  ask("Plan maintenance", "Add", fields, async (values) => {
    if (previewed !== values.devices) {
      await preview(values.devices);
      throw new Error("Check what it matches, then add it.");
    }
    const start = values.start ? new Date(`${values.start}Z`).toISOString() : null;
    await send("POST", "silences", {
      ...matchers(values.devices),
      start,
      hours: Number(values.hours),
      ...remark(values),
    });
  });
}

export const maintenanceButton = () => h("button", { type: "button", onclick: planMaintenance }, "Plan maintenance");

function matcherLines({ alert_id, alert_title, kinds, devices, jobs }) {
  const lines = {
    Alert: alert_id && h("a", { href: address("alerts", alert_id) }, alert_title ?? alert_id),
    Kinds: listed(kinds.map(words)),
    Devices: listed(devices, 8),
    Jobs: listed(jobs, 8),
  };
  return Object.entries(lines).map(([label, names]) => names && h("div", h("span.muted", `${label}: `), names));
}

/** A line for each silence that holds the alert, the longest first. */
export function holdingLines(alert, silences) {
  const holding = silences.filter((one) => alert.state === "firing" && alert.silenced_by.includes(one.id));
  const line = (one) => {
    const what = one.devices.length ? `maintenance on ${listed(one.devices)}` : one.id;
    const text = [`Silenced until ${moment(one.end)} UTC by ${what}`, remarkOf(one)].filter(Boolean).join(" · ");
    return h("div.row.holding", h("span.muted.small", text), endButton(one));
  };
  return holding.sort((a, b) => new Date(b.end) - new Date(a.end)).map(line);
}

export const silenceTable = (silences) =>
  table(
    silences,
    [
      "Covers",
      (one) => [matcherLines(one), h("div.muted.small", [one.id, remarkOf(one)].filter(Boolean).join(" · "))],
      "wide",
    ],
    ["", (one) => one.unmatched.length > 0 && h("span.problem", `Nothing matched ${listed(one.unmatched)}`)],
    ["", (one) => badge(words(one.state), one.state === "in_force" ? "warn" : "")],
    ["When", (one) => period(one.start, one.end)],
    ["", (one) => one.state !== "ended" && endButton(one), "number"],
  );

export const silenceList = listView({
  view: "silences",
  title: "Silences and maintenance",
  about: "What keeps alerts from being sent. The cause is that of a silenced alert, or a kind of alert.",
  states: ["in_force", "planned", "ended"],
  sorts: { urgent: "In force first", ...BY_TIME },
  fetch: async (query) => ({
    page: await get("silences", { ...pageQuery(query), cause: query.cause, state: query.state }),
  }),
  action: maintenanceButton,
  draw: ({ page }) => h("section.card", silenceTable(page.items)),
  nothing: () => emptyState("Nothing has been silenced"),
});
