// The service's incidents, verdicts and events: their lists, and one incident or verdict.

import { alertStrip } from "./alerts.js";
import { get, optional } from "./api.js";
import { emptyState, h } from "./dom.js";
import { feedbackCard } from "./feedback.js";
import { eventTable, incidentTable, incidentView } from "./incident.js";
import { BY_TIME, knownCauses, listView, pageQuery } from "./lists.js";
import { activeSilences } from "./silences.js";
import { verdictTable, verdictView } from "./verdict.js";

export const noIncidents = () =>
  emptyState("No incidents", "One appears when a job's collectives or steps stay slower than their baseline.");

export const noVerdicts = () =>
  emptyState("No changes", "Record a rollout with `tailwatch change`, and it gets a verdict here.");

export const incidentList = listView({
  view: "incidents",
  title: "Incidents",
  about: "Sustained slowdowns and deaths of jobs, each with its cause and cost.",
  states: ["open", "ended"],
  sorts: { urgent: "Open first", ...BY_TIME, cost: "Most lost" },
  filters: ["job", "device", "port", "cause"],
  async fetch(query) {
    const { port, cause, state } = query;
    const [page, causes] = await Promise.all([
      get("incidents", { ...pageQuery(query), port, cause, state }),
      knownCauses(),
    ]);
    return { page, causes };
  },
  draw: ({ page }) => h("section.card", incidentTable(page.items)),
  nothing: noIncidents,
});

export const verdictList = listView({
  view: "regressions",
  title: "Rollouts",
  about: "A verdict on each change, and on shifts that nobody announced. The cause is the kind of change.",
  states: ["regression", "improvement", "no_change", "inconclusive"],
  sorts: { ...BY_TIME, urgent: "Worst first" },
  fetch: async (query) => ({
    page: await get("regressions", { ...pageQuery(query), kind: query.cause, verdict: query.state }),
  }),
  draw: ({ page }) => h("section.card", verdictTable(page.items)),
  nothing: noVerdicts,
});

export const eventList = listView({
  view: "events",
  title: "Events",
  about: "Conditions on ports and GPUs, whether or not a job suffers. The cause is the kind of event.",
  filters: ["job", "device", "port", "cause"],
  states: ["open", "ended", "harmful"],
  sorts: { ...BY_TIME, urgent: "Open first" },
  async fetch(query) {
    const { port, cause, state } = query;
    const kind = cause?.toLowerCase().replaceAll(" ", "_");
    const only = state === "harmful" ? { harmful: true } : { state };
    return { page: await get("events", { ...pageQuery(query), port, kind, ...only, strict: true }) };
  },
  draw: ({ page }) => h("section.card", eventTable(page.items)),
  nothing: () => emptyState("No events", "They come from port counters and GPU samples."),
});

// A large fabric's picture takes seconds to make, so a refresh reuses it for this many times as long as it took.
const PICTURE_REST = 30;
let lastPicture = {};

async function pictureOf({ id, cause, path: hops, end }, path) {
  const [key, began] = [JSON.stringify([id, cause, hops, end]), performance.now()];
  if (key !== lastPicture.key || began > lastPicture.until) {
    const picture = await get(`${path}/picture`);
    lastPicture = { key, picture, until: began + PICTURE_REST * (performance.now() - began) };
  }
  return lastPicture.picture;
}

export const oneIncident = {
  title: "Incident",
  async load(query, id) {
    const path = `incidents/${encodeURIComponent(id)}`;
    const [incident, feedback, causes, silences] = await Promise.all([
      get(path),
      get(`${path}/feedback`),
      knownCauses(),
      activeSilences(),
    ]);
    const during = { from: incident.start, to: incident.end };
    const [picture, runbook, events, alerts] = await Promise.all(
      [
        pictureOf(incident, path),
        get(`runbooks/${incident.cause}`),
        get("events", during),
        get("alerts", { ...during, incident_id: id }),
      ].map(optional),
    );
    return {
      incident,
      feedback,
      causes,
      silences,
      picture,
      runbook,
      events: events?.items ?? [],
      alert: alerts?.items[0],
    };
  },
  render: (data) =>
    incidentView({
      ...data,
      alert: alertStrip(data.alert, data.silences),
      feedback: feedbackCard(data.incident, data.feedback.items, data.causes),
    }),
};

export const oneVerdict = {
  title: "Verdict",
  async load(query, id) {
    const verdict = await get(`regressions/${encodeURIComponent(id)}`);
    const alerts = await optional(get("alerts", { kind: "regression", from: verdict.time, to: verdict.time }));
    return {
      verdict,
      silences: await activeSilences(),
      alert: alerts?.items.find((alert) => alert.regression_id === verdict.id),
    };
  },
  render: ({ verdict, alert, silences }) => verdictView(verdict, alertStrip(alert, silences)),
};
