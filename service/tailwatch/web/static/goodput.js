// Where the allocated GPU time went, beside the period before.

import { get, orProblem } from "./api.js";
import { form, go, problemText, rangeChoices, rangeFields, rangeOf } from "./controls.js";
import { address, bar, card, emptyState, figures, h, heading, legend, listCard, table, ticked } from "./dom.js";
import { counted, gpuHours, number, period, words, worth } from "./format.js";
import { jobLink, placeLink } from "./links.js";

const USES = [
  ["productive_gpu_seconds", "Productive", "var(--series-2)"],
  ["lost_gpu_seconds", "Lost", "var(--bad)"],
  ["unobserved_gpu_seconds", "Unobserved", "var(--series-7)"],
];

// Goodput moves by tenths of a percent, and only all of it is 100%.
const share = (value) => (value == null ? "Cannot tell" : `${(Math.floor(1000 * value + 1e-9) / 10).toFixed(1)}%`);

function goodputFigures(report) {
  const time = (label, key) => ({ label, value: gpuHours(report[key]), note: worth(report[key]) });
  return figures(
    {
      label: "Goodput",
      value: share(report.goodput),
      note: `the period before: ${share(report.previous.goodput).toLowerCase()}`,
    },
    time("Allocated", "allocated_gpu_seconds"),
    time("Lost", "lost_gpu_seconds"),
    time("Unobserved", "unobserved_gpu_seconds"),
  );
}

function lossColumns(report) {
  return [
    ["Lost", (one) => gpuHours(one.lost_gpu_seconds), "number"],
    report.gpu_hour_price != null && ["Cost", (one) => worth(one.lost_gpu_seconds), "number"],
  ];
}

function lossCards(report) {
  const during = { from: report.start, to: report.end };
  const before = new Map(report.previous.by_cause.map((one) => [one.cause, one.lost_gpu_seconds]));
  const causes = table(
    report.by_cause,
    ["Cause", ({ cause }) => h("a", { href: address("incidents", null, { cause, ...during }) }, words(cause)), "wide"],
    ["Incidents", (one) => number(one.incidents), "number"],
    ...lossColumns(report),
    report.previous.jobs > 0 && ["Before", (one) => gpuHours(before.get(one.cause) ?? 0), "number"],
  );
  const culprits = table(
    report.by_part,
    ["Part", (one) => [placeLink(one, one.name), h("div.muted.small", one.causes.map(words).join(", "))], "wide"],
    ...lossColumns(report),
  );
  return h("div.columns", card("Lost, by cause", causes), card("Lost, by part", culprits));
}

const jobTotals = (report) =>
  table(
    report.by_job,
    ["Job", (one) => jobLink(one.job), "wide"],
    ["Goodput", (one) => share(one.goodput), "number"],
    ["Allocated", (one) => gpuHours(one.allocated_gpu_seconds), "number"],
    ["Unobserved", (one) => gpuHours(one.unobserved_gpu_seconds), "number"],
    ...lossColumns(report),
  );

const goodputCards = (report) => [
  goodputFigures(report),
  card(
    `${period(report.start, report.end)}, ${counted(report.jobs, "job")}`,
    bar(
      USES.map(([key, , colour]) => [report[key] / report.allocated_gpu_seconds, colour]),
      "tall",
    ),
    legend(USES.map(([key, label, colour]) => [`${label} ${gpuHours(report[key])}`, colour])),
  ),
  report.by_cause.length > 0 && lossCards(report),
  card(
    report.by_job.length < report.jobs ? `The ${number(report.by_job.length)} jobs that lost most` : "By job",
    jobTotals(report),
  ),
];

export const goodput = {
  title: "Goodput",
  load: (query) => orProblem(get("goodput", rangeOf(query))),
  render: (report, query) => [
    h(
      "div.row.spread",
      heading("Goodput", h("p.muted", "The share of the allocated GPU time that went into training or serving.")),
      rangeChoices("goodput", query, { usual: "Latest month" }),
    ),
    h(
      "section.card.filters",
      form(rangeFields(query), h("button.primary", "Apply"), (values) => go(address("goodput", null, values))),
      problemText(report.problem),
    ),
    !report.problem && [
      report.jobs ? goodputCards(report) : h("section.card", emptyState("No job had GPUs in this period")),
      listCard("Notes", report.notes.map(ticked)),
    ],
  ],
};
