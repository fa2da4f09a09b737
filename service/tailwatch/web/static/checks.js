// Coverage, the audit and each job's bottleneck.

import { get } from "./api.js";
import { rangeOf } from "./controls.js";
import { badge, bar, bullets, card, emptyState, figures, h, heading, legend, listCard, table, ticked } from "./dom.js";
import { MISSING, capitalised, counted, gbps, number, percent, period, ratio, words } from "./format.js";
import { deviceLink, jobLink } from "./links.js";
import { listView, pageFrom, passes, presentList, presentReport } from "./lists.js";

const SHARES = [
  ["compute", "Compute", "var(--series-0)"],
  ["communication", "Collectives across nodes", "var(--series-1)"],
  ["local_communication", "Collectives within a node", "var(--series-2)"],
  ["idle", "Idle", "var(--series-7)"],
];
const BOUNDS = {
  compute: "Compute",
  memory: "Memory bandwidth",
  input: "Input pipeline",
  communication: "Communication",
  unknown: "Cannot tell",
};

const withFix = ({ message, fix }) => [message, h("div.muted", h("strong", "Fix: "), ticked(fix))];
const subtitle = (text, { start, end }) => h("p.muted", text, start && ` · ${period(start, end)}`);
const seconds = (value) => (value == null ? MISSING : `${number(value)} s`);

const gapCard = (gaps) =>
  card("Gaps", table(gaps, ["", (gap) => badge(words(gap.kind), "warn")], ["What is missing", withFix, "wide"]));

export const coverage = {
  title: "Coverage",
  load: (query) => presentReport("coverage", query),
  render: (report, query) => [
    heading("Coverage", subtitle("What is and is not measured, mapped and in time", report)),
    figures(
      {
        label: "GPUs mapped to a port",
        value: report.gpus ? `${number(report.mapped_gpus)} of ${number(report.gpus)}` : MISSING,
        tone: report.mapped_gpus < report.gpus ? "warn" : "",
      },
      { label: "Devices", value: number(report.devices) },
      { label: "Gaps", value: number(report.gaps.length), tone: report.gaps.length ? "warn" : "" },
    ),
    presentList(
      {
        view: "coverage",
        rows: report.gaps,
        problem: report.problem,
        causeOf: (gap) => gap.kind,
        draw: gapCard,
        nothing: card("Gaps", emptyState("No gaps", "Everything that the analyses use is arriving.")),
      },
      query,
    ),
    h(
      "div.columns",
      report.sampling.length > 0 &&
        card(
          "Sampling",
          table(
            report.sampling,
            ["Signal", (one) => capitalised(one.signal), "wide"],
            ["Devices", (one) => number(one.devices), "number"],
            ["Sent every", (one) => seconds(one.interval_seconds), "number"],
            ["Renewed every", (one) => seconds(one.refresh_seconds), "number"],
          ),
        ),
      report.collectives.length > 0 &&
        card(
          "Collective records",
          table(
            report.collectives,
            ["Job", (one) => jobLink(one.job), "wide"],
            ["Received", (one) => number(one.records), "number"],
            ["Expected", (one) => number(one.expected), "number"],
            ["Share", (one) => percent(one.share), "number"],
          ),
        ),
    ),
  ],
};

function findingCards(shown, all) {
  const titleOf = (finding) => finding.title || words(finding.check);
  return [...new Set(shown.map(titleOf))].map((title) => {
    const [own, alike] = [shown, all].map((findings) => findings.filter((finding) => titleOf(finding) === title));
    const head = h(
      "div.row",
      h("h2", capitalised(title)),
      badge(words(own[0].check), "warn"),
      h("span.muted", own.length < alike.length && `${own.length} of `, counted(alike.length, "finding")),
    );
    return h("section.card.warn", { "data-key": title }, head, table(own, ["Finding and fix", withFix, "wide"]));
  });
}

function capacityTable(leaves) {
  const over = (value) => (value == null ? "no uplink" : `${number(value)} : 1`);
  return table(
    leaves,
    ["Leaf", (leaf) => deviceLink(leaf.device), "wide"],
    ["Host links", (leaf) => number(leaf.host_links), "number"],
    ["Uplinks", (leaf) => number(leaf.uplinks), "number"],
    ["Now", (leaf) => over(leaf.oversubscription), "number"],
    ["A link down", (leaf) => over(leaf.after_link_failure), "number"],
    ["A spine down", (leaf) => over(leaf.after_spine_failure), "number"],
    ["Worst spine", (leaf) => leaf.worst_spine ?? MISSING, "number"],
  );
}

export const audit = {
  title: "Audit",
  load: (query) => presentReport("audit", query),
  render: (report, query) => [
    heading("Audit", h("p.muted", "Is the fabric wired and set up as it was designed?")),
    report.links > 0 &&
      figures(
        { label: "Findings", value: number(report.findings.length), tone: report.findings.length ? "warn" : "" },
        { label: "Links", value: number(report.links) },
        { label: "Switches", value: number(report.switches) },
        { label: "Hosts", value: number(report.hosts) },
      ),
    presentList(
      {
        view: "audit",
        rows: report.findings,
        problem: report.problem,
        causeOf: (finding) => finding.check,
        draw: (shown) => findingCards(shown, report.findings),
        nothing: h(
          "section.card",
          report.links
            ? emptyState("No findings", "Every check that had its data passed.")
            : emptyState("The cabling is not known", "Send LLDP, `ibnetdiscover` output or a `links` file."),
        ),
      },
      query,
    ),
    report.leaves.length > 0 && card("Oversubscription", capacityTable(report.leaves)),
    listCard("Not checked", report.not_checked.map(capitalised)),
  ],
};

function jobCard(job, fasterNetwork) {
  const shares = SHARES.filter(([key]) => job.shares[key] != null);
  const about = [
    job.gpus && counted(job.gpus, "GPU"),
    job.nodes && counted(job.nodes, "node"),
    job.basis === "trace" ? "from a trace" : "estimated",
  ];
  const { traffic } = job;
  return h(
    "section.card",
    { "data-key": job.job },
    h(
      "div.row",
      h("h2", jobLink(job.job)),
      badge(BOUNDS[job.bound], job.bound === "communication" ? "warn" : ""),
      h("span.muted.small", about.filter(Boolean).join(", ")),
    ),
    h("p", job.summary),
    shares.length > 0 && [
      bar(
        shares.map(([key, , colour]) => [job.shares[key], colour]),
        "tall",
      ),
      legend(shares.map(([key, label, colour]) => [`${label} ${percent(job.shares[key])}`, colour])),
    ],
    figures(
      { label: `With a ${fasterNetwork}× network`, value: ratio(job.speedup_faster_network), note: "speed-up at most" },
      { label: "With a perfect network", value: ratio(job.speedup_perfect_network), note: "speed-up at most" },
      { label: "SM activity", value: percent(job.sm_active), note: `DRAM ${percent(job.dram_active)}` },
      traffic && {
        label: "Traffic for each GPU",
        value: gbps(traffic.mean_gbps),
        note: `peak ${gbps(traffic.peak_gbps)} of ${gbps(traffic.capacity_gbps)}`,
      },
      traffic?.checkpoint_peak_gbps != null && {
        label: "In checkpoints",
        value: gbps(traffic.checkpoint_mean_gbps),
        note: `peak ${gbps(traffic.checkpoint_peak_gbps)}`,
      },
    ),
    job.notes.length > 0 && h("div.muted.small", bullets(job.notes)),
  );
}

const gain = (job) => job.speedup_faster_network ?? 0;
const JOB_ORDERS = { gain: (a, b) => gain(b) - gain(a), size: (a, b) => (b.gpus ?? 0) - (a.gpus ?? 0) };

export const bottleneck = listView({
  view: "bottleneck",
  title: "Bottleneck",
  about: "What bounds each job, and what a faster network could gain.",
  usual: "Latest data",
  filters: ["job"],
  states: Object.keys(BOUNDS),
  sorts: { gain: "Most to gain", size: "Most GPUs" },
  async fetch(query) {
    const { jobs, start, end, faster_network } = await get("bottleneck", { ...rangeOf(query), job: query.job });
    const wanted = jobs.filter((job) => passes(query.state, job.bound));
    return {
      page: pageFrom(wanted, query, JOB_ORDERS[query.sort]),
      period: start && period(start, end),
      faster_network,
    };
  },
  draw: ({ page, faster_network }) => page.items.map((job) => jobCard(job, faster_network)),
  nothing: () => emptyState("No jobs in this period", "Send collectives, step timings or a profiler's trace."),
});
