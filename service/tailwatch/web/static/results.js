// The service's incidents and verdicts: their lists, and one of each.

import { alertStrip } from "./alerts.js";
import { get } from "./api.js";
import { pager, rangeChoices, rangeOf } from "./controls.js";
import { emptyState, h, heading } from "./dom.js";
import { incidentTable, incidentView } from "./incident.js";
import { verdictTable, verdictView } from "./verdict.js";

export const noIncidents = () =>
  emptyState("No incidents", "One appears when a job's collectives or steps stay slower than their baseline.");

export const noVerdicts = () =>
  emptyState("No changes", "Record a rollout with `tailwatch change`, and it gets a verdict here.");

const resultList = (view, title, about, draw, nothing) => ({
  title,
  refreshes: () => true,
  load: (query) => get(view, { ...rangeOf(query), cursor: query.cursor, limit: 25 }),
  render: (page, query) => [
    h("div.row.spread", heading(title, h("p.muted", about)), rangeChoices(view, query)),
    h("section.card", page.items.length ? draw(page.items) : nothing(), pager(view, query, page)),
  ],
});

export const incidentList = resultList(
  "incidents",
  "Incidents",
  "Sustained slowdowns of jobs, each with its cause and cost.",
  incidentTable,
  noIncidents,
);

export const verdictList = resultList(
  "regressions",
  "Rollouts",
  "A verdict on each change, and on shifts that nobody announced.",
  verdictTable,
  noVerdicts,
);

/** A part that fails leaves the rest of the view standing. */
const optional = (answer) => answer.catch(() => null);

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
  refreshes: ({ incident }) => !incident.end,
  async load(query, id) {
    const path = `incidents/${encodeURIComponent(id)}`;
    const incident = await get(path);
    const during = { from: incident.start, to: incident.end };
    const [picture, runbook, events, alerts] = await Promise.all(
      [
        pictureOf(incident, path),
        get(`runbooks/${incident.cause}`),
        get("events", during),
        get("alerts", { ...during, incident_id: id }),
      ].map(optional),
    );
    return { incident, picture, runbook, events: events?.items ?? [], alert: alerts?.items[0] };
  },
  render: (data) => incidentView({ ...data, extra: alertStrip(data.alert) }),
};

export const oneVerdict = {
  title: "Verdict",
  refreshes: ({ verdict }) => !verdict.final,
  async load(query, id) {
    const verdict = await get(`regressions/${encodeURIComponent(id)}`);
    const alerts = await optional(get("alerts", { kind: "regression", from: verdict.time, to: verdict.time }));
    return { verdict, alert: alerts?.items.find((alert) => alert.regression_id === verdict.id) };
  },
  render: ({ verdict, alert }) => verdictView(verdict, alertStrip(alert)),
};
