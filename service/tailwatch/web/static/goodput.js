// Where the allocated GPU time went, beside the period before.

import { get, orProblem } from "./api.js";
import { form, go, problemText, rangeChoices, rangeFields, rangeOf } from "./controls.js";
import {
  address,
  bar,
  card,
  emptyState,
  figures,
  h,
  heading,
  legend,
  linkedCard,
  listCard,
  table,
  ticked,
} from "./dom.js";
import { counted, gpuHours, number, period, words, worth } from "./format.js";
import { jobLink, placeLink } from "./links.js";
import { listView, pageFrom, passes } from "./lists.js";

const [FIRST_ROWS, EVERY_JOB, USUAL_PERIOD] = [10, 1_000_000, "Latest month"];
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

function causeTotals(causes, report) {
  const during = { from: report.start, to: report.end };
  const before = new Map(report.previous.by_cause.map((one) => [one.cause, one.lost_gpu_seconds]));
  return table(
    causes,
    ["Cause", ({ cause }) => h("a", { href: address("incidents", null, { cause, ...during }) }, words(cause)), "wide"],
    ["Incidents", (one) => number(one.incidents), "number"],
    ...lossColumns(report),
    report.previous.goodput != null && ["Before", (one) => gpuHours(before.get(one.cause) ?? 0), "number"],
  );
}

const partTotals = (parts, report) =>
  table(
    parts,
    ["Part", (one) => [placeLink(one, one.name), h("div.muted.small", one.causes.map(words).join(", "))], "wide"],
    ["Incidents", (one) => number(one.incidents), "number"],
    ...lossColumns(report),
  );

const jobTotals = (jobs, report) =>
  table(
    jobs,
    ["Job", (one) => jobLink(one.job), "wide"],
    ["Goodput", (one) => share(one.goodput), "number"],
    ["Allocated", (one) => gpuHours(one.allocated_gpu_seconds), "number"],
    ["Unobserved", (one) => gpuHours(one.unobserved_gpu_seconds), "number"],
    ...lossColumns(report),
  );

const most = (key) => (a, b) => b[key] - a[key];
const ORDERS = {
  incidents: most("incidents"),
  allocated: most("allocated_gpu_seconds"),
  unobserved: most("unobserved_gpu_seconds"),
  goodput: (a, b) => (a.goodput ?? 2) - (b.goodput ?? 2),
};
const BY_LOSS = { cost: "Most lost", incidents: "Most incidents" };
const BREAKDOWNS = {
  cause: {
    title: "Lost, by cause",
    filters: ["cause"],
    sorts: BY_LOSS,
    matches: (one, { cause }) => passes(cause, one.cause),
    draw: causeTotals,
  },
  part: {
    title: "Lost, by part",
    filters: ["device", "port", "cause"],
    sorts: BY_LOSS,
    matches: (one, { device, port, cause }) =>
      passes(device, one.device) && passes(port, one.port) && passes(cause, ...one.causes),
    draw: partTotals,
  },
  job: {
    title: "Goodput, by job",
    filters: ["job"],
    sorts: { cost: "Most lost", goodput: "Lowest goodput", allocated: "Most allocated", unobserved: "Most unobserved" },
    matches: (one, { job }) => passes(job, one.job),
    draw: jobTotals,
  },
};

const breakdownList = (by, { matches, draw, ...list }) =>
  listView({
    ...list,
    view: `goodput/${by}`,
    about: "Feedback on incidents is taken into account.",
    usual: USUAL_PERIOD,
    async fetch(query) {
      const report = await get("goodput", { ...rangeOf(query), limit: by === "job" ? EVERY_JOB : 1 });
      const wanted = report[`by_${by}`].filter((one) => matches(one, query));
      return {
        page: pageFrom(wanted, query, ORDERS[query.sort]),
        causes: report.by_cause.map((one) => one.cause),
        period: period(report.start, report.end),
        report,
      };
    },
    draw: ({ page, report }) => h("section.card", draw(page.items, report)),
    nothing: ({ report }) => emptyState(report.goodput == null ? "Cannot tell" : "None was lost"),
  });

/** By their addresses. */
export const goodputLists = Object.fromEntries(
  Object.entries(BREAKDOWNS).map(([by, list]) => [`goodput/${by}`, breakdownList(by, list)]),
);

function goodputCards(report, query) {
  function first(by) {
    const [{ title, draw }, rows] = [BREAKDOWNS[by], report[`by_${by}`].slice(0, FIRST_ROWS)];
    return rows.length > 0 && linkedCard(title, address(`goodput/${by}`, null, query), draw(rows, report));
  }
  return [
    goodputFigures(report),
    card(
      `${period(report.start, report.end)}, ${counted(report.jobs, "job")}`,
      bar(
        USES.map(([key, , colour]) => [report[key] / report.allocated_gpu_seconds, colour]),
        "tall",
      ),
      legend(USES.map(([key, label, colour]) => [`${label} ${gpuHours(report[key])}`, colour])),
    ),
    h("div.columns", first("cause"), first("part")),
    first("job"),
  ];
}

export const goodput = {
  title: "Goodput",
  load: (query) => orProblem(get("goodput", { ...rangeOf(query), limit: FIRST_ROWS })),
  /** The totals are the whole cluster's, so an address that names something leads to the list that has it. */
  settle(_, query) {
    const by = query.job ? "job" : query.device || query.port ? "part" : query.cause && "cause";
    return by && address(`goodput/${by}`, null, query);
  },
  render: (report, query) => [
    h(
      "div.row.spread",
      heading("Goodput", h("p.muted", "The share of the allocated GPU time that went into training or serving.")),
      rangeChoices("goodput", query, { usual: USUAL_PERIOD }),
    ),
    h(
      "section.card.filters",
      form(rangeFields(query), h("button.primary", "Apply"), (values) => go(address("goodput", null, values))),
      problemText(report.problem),
    ),
    !report.problem && [
      report.jobs ? goodputCards(report, query) : h("section.card", emptyState("No job had GPUs in this period")),
      listCard("Notes", report.notes.map(ticked)),
    ],
  ],
};
