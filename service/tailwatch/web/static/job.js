// One job's report, on the page and in a saved file.

import { deathCard } from "./deaths.js";
import { address, badge, card, figures, h, heading, listCard, table, ticked } from "./dom.js";
import { capitalised, counted, duration, gpuHours, moment, number, withCauseInWords, words, worth } from "./format.js";
import { incidentTable } from "./incident.js";
import { deviceLink, linkList, linkTo, placeLink } from "./links.js";
import { outcomeBadge } from "./verdict.js";

const JOB_TONES = { healthy: "good", slow: "warn", hung: "bad", failed: "bad", unknown: "" };
// A job that was slow may have recovered since.
const JOB_WORDS = { slow: "Slowed", unknown: "Cannot tell" };
const NETWORK_ANSWERS = { yes: "Yes", no: "No", unknown: "Cannot tell" };
const MOST_HOSTS = 64;

export const jobBadge = (state) => badge(JOB_WORDS[state] ?? words(state), JOB_TONES[state]);

function jobFigures(job) {
  const lost = job.lost_gpu_seconds;
  return figures(
    {
      label: "Did the network cost it time?",
      value: NETWORK_ANSWERS[job.network],
      tone: job.network === "yes" ? "bad" : "",
    },
    job.gpus
      ? { label: "Lost", value: gpuHours(lost), note: worth(lost) }
      : { label: "Lost", value: duration(lost), note: "of the whole job, whose size is unknown" },
    job.culprit && { label: "Culprit", value: placeLink(job.culprit) },
    { label: "GPUs", value: number(job.gpus), note: job.hosts.length > 0 && `on ${counted(job.hosts.length, "host")}` },
  );
}

const jobTimeline = (entries) =>
  table(
    entries,
    ["Time (UTC)", (one) => moment(one.time), "tight"],
    ["", (one) => badge(words(one.kind), { failure: "bad", incident: "warn" }[one.kind])],
    ["What", (one) => one.summary, "wide"],
    ["Where", (one) => one.device && deviceLink(one.device)],
  );

const jobVerdicts = (verdicts) =>
  table(
    verdicts,
    ["Change", (one) => linkTo(address("regressions", one.id), capitalised(one.summary)), "wide"],
    ["", (one) => outcomeBadge(one.verdict)],
    ["Time (UTC)", (one) => moment(one.time), "number"],
  );

const restartLine = ({ stopped, seconds }) => `Stopped at ${moment(stopped)} UTC, for ${duration(seconds)}`;

/** `note` goes beside the description. `attempts` and `pace` may be missing. */
export const jobView = (job, { note, attempts, pace }) => [
  h(
    "div.row.spread",
    heading(
      `Job ${job.job}`,
      h("div.row", jobBadge(job.state), h("span.muted", [job.description, note].filter(Boolean).join(" · "))),
    ),
    attempts,
  ),
  h(
    `section.card.${JOB_TONES[job.state]}`,
    h("p", h("strong", job.summary)),
    job.next_step && h("p", h("strong", "Next: "), ticked(job.next_step)),
  ),
  jobFigures(job),
  pace,
  job.incidents.length > 0 && card("Incidents", incidentTable(job.incidents, job.job)),
  job.deaths.map((death) => deathCard(death)),
  card("What happened, in order", jobTimeline(job.timeline)),
  job.verdicts.length > 0 && card("Changes", jobVerdicts(job.verdicts)),
  h(
    "div.columns",
    listCard("Ruled out", job.ruled_out.map(withCauseInWords)),
    listCard(
      "Could not be seen",
      job.not_seen.map((gap) => [`${withCauseInWords(gap.message)}. `, ticked(gap.fix)]),
    ),
    listCard("Restarts", job.restarts.map(restartLine)),
    job.hosts.length > 0 && card("Hosts", h("p", linkList(job.hosts, deviceLink, MOST_HOSTS))),
  ),
];
