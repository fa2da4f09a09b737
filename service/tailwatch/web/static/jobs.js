// The service's jobs: their list, and one of them.

import { get, optional } from "./api.js";
import { choices } from "./controls.js";
import { address, badge, emptyState, h, table } from "./dom.js";
import {
  MEASURES,
  MISSING,
  capitalised,
  duration,
  gpuHours,
  listed,
  moment,
  secondsBetween,
  words,
  worth,
} from "./format.js";
import { jobBadge, jobView } from "./job.js";
import { BY_TIME, knownCauses, listView, pageQuery } from "./lists.js";
import { panelOf, signalCard } from "./signals.js";

/** A job of unknown size is counted as one GPU. */
const lostCell = ({ incidents, gpus_unknown, lost_gpu_seconds: lost }) =>
  incidents ? [gpus_unknown && "≥ ", gpuHours(lost), h("div.muted.small", worth(lost))] : MISSING;

const attemptAddress = ({ job, attempt }) => address("jobs", job, { attempt });

export const jobTable = (jobs) =>
  table(
    jobs,
    [
      "Job",
      (one) => [
        h("a", { href: attemptAddress(one) }, one.job),
        one.attempt > 1 && h("span.muted.small", ` attempt ${one.attempt}`),
        h("div.muted.small", listed(one.brief.causes.map(words))),
      ],
      "wide",
    ],
    ["", (one) => h("div.row", !one.end && badge("Running"), one.brief.trouble && jobBadge(one.brief.trouble))],
    ["Began (UTC)", (one) => moment(one.start), "tight"],
    ["Ran for", (one) => duration(one.end && secondsBetween(one.start, one.end)), "number"],
    ["Lost", (one) => lostCell(one.brief), "number"],
  );

export const jobList = listView({
  view: "jobs",
  title: "Jobs",
  about: "Each run of each job. Open one to see whether it was healthy, or only unobserved.",
  states: ["running", "ended", "slow", "hung", "failed"],
  sorts: { urgent: "Urgent first", ...BY_TIME, cost: "Most lost" },
  filters: ["job", "device", "port", "cause"],
  async fetch(query) {
    const { port, cause, state } = query;
    const [page, causes] = await Promise.all([get("jobs", { ...pageQuery(query), port, cause, state }), knownCauses()]);
    return { page, causes };
  },
  draw: ({ page }) => h("section.card", jobTable(page.items)),
  nothing: () => emptyState("No jobs", "Send placements such as `sacct` output, collectives or a job's log."),
});

/** A checkpoint takes far longer than a step, and would flatten its line. */
function timingPanels(job, timings) {
  const { steps, others } = Object.groupBy(timings?.rows ?? [], ({ series }) =>
    series === `${job} step` ? "steps" : "others",
  );
  return [
    panelOf({ rows: steps }, "Step time, median", "s", { p50_us: "step" }),
    panelOf({ rows: others }, "Other timings, median", "s", { p50_us: "" }),
  ];
}

const latencyPanel = ([name, answer]) =>
  panelOf(answer, capitalised(MEASURES[name]), "s", {
    mean_us: `${MEASURES[name]}, mean`,
    p99_high_us: `${MEASURES[name]}, p99 at most`,
  });

function paceCard({ job, timings, collectives, latencies, gpus }) {
  const panels = [
    ...timingPanels(job.job, timings),
    ...latencies.map(latencyPanel),
    panelOf(collectives, "Collective tail", "s", { p99_us: "collectives, p99" }),
    panelOf(gpus, "GPU activity", "share", { util: "GPU utilisation", tensor_active: "tensor cores active" }),
  ];
  return signalCard("Pace", panels, job.incidents, "Send its log, its step timings or its collectives.", job.end);
}

const attemptChoices = (job) =>
  job.attempts.length > 1 &&
  choices(
    "Attempts",
    job.attempts.map((one) => [`Attempt ${one.attempt}`, attemptAddress(one), one.attempt === job.attempt]),
  );

export const oneJob = {
  title: "Job",
  async load({ attempt }, id) {
    const job = await get(`jobs/${encodeURIComponent(id)}`, { attempt });
    const during = { job: id, from: job.start, to: job.end };
    const series = (name, query) => optional(get(`series/${name}`, { ...during, ...query }));
    const [timings, collectives, served, gpus] = await Promise.all(
      ["timings", "collectives", "latency-totals", "gpus"].map((name) => series(name)),
    );
    const measures = Object.keys(MEASURES).filter((name) => served?.rows.some((row) => row.name === name));
    const latencies = await Promise.all(measures.map(async (name) => [name, await series("latencies", { name })]));
    return { job, timings, collectives, latencies, gpus };
  },
  render: (data) => jobView(data.job, { attempts: attemptChoices(data.job), pace: paceCard(data) }),
};
