// A period against limits that are typed or pasted in. They stay in the address, so a result can be shared.

import { get, orProblem } from "./api.js";
import { field, form, go, problemText, rangeOf } from "./controls.js";
import { address, badge, bullets, card, emptyState, h, heading, listCard, table } from "./dom.js";
import { MISSING, listed, microseconds, number, percent, period, size, words } from "./format.js";

const VERDICT_TONES = { fail: "bad", inconclusive: "warn", pass: "good" };
const EXAMPLE =
  '[[collectives]]\nop = "AllReduce"\nmax_p99_us = 500000\n\n[[budgets]]\nmax_drops_per_hour = 0\nmax_flaps_per_hour = 0\n';
// A larger grid cannot be read; the slow nodes and groups are listed all the same.
const MOST_HOSTS_IN_GRID = 64;

// By how a criterion's name ends: what to divide it by, and the unit that then goes with it.
const UNITS = [
  [/_us$/, (limit) => (limit >= 1e6 ? [1e6, "s"] : limit >= 1e3 ? [1e3, "ms"] : [1, "µs"])],
  [/_seconds$/, () => [1, "s"]],
  [/_gbs$/, () => [1, "GB/s"]],
  [/_per_hour$/, () => [1, "an hour"]],
  [/_(share|shortfall|efficiency|rebalanced)$/, () => [0.01, "%"]],
  [/_(jitter|slowdown)$/, () => [1, "×"]],
  [/_pairs$/, () => [1, "pairs"]],
];
const MOST_DIGITS = 15;

/** The limit as it was given, and the value with enough digits to show on which side of it it lies. */
function valueAndLimit({ section, criterion, value, limit, verdict }) {
  const [divisor, unit] = UNITS.find(([ending]) => ending.test(criterion))?.[1](limit) ?? [1, ""];
  const cut = (figure, digits) => Number((figure / divisor).toPrecision(digits));
  const text = (figure, digits) =>
    `${cut(figure, digits).toLocaleString("en-US", { maximumSignificantDigits: digits })} ${unit}`.replace(
      / (?=[%×]|$)/,
      "",
    );
  if (value == null) return [MISSING, text(limit, MOST_DIGITS)];
  // Of a histogram's percentile, only the bound that decides is known.
  const bound = section === "latencies" && /_p\d+_us$/.test(criterion) ? (verdict === "fail" ? "> " : "≤ ") : "";
  let digits = Math.max(4, Math.ceil(Math.log10(Math.abs(value / divisor) + 1)));
  const side = (length) => Math.sign(cut(value, length) - cut(limit, MOST_DIGITS));
  while (digits < MOST_DIGITS && side(digits) !== side(MOST_DIGITS)) digits += 1;
  return [bound + text(value, Math.min(digits, MOST_DIGITS)), text(limit, MOST_DIGITS)];
}

/** A report's end is left out of it, and `to` is included. A Date would drop the microseconds. */
function lastInstant(end) {
  const micros = Number((end.match(/\.(\d+)/)?.[1] ?? "").padEnd(6, "0"));
  const second = new Date(Date.parse(end.replace(/\.\d+/, "")) - (micros ? 0 : 1000)).toISOString().slice(0, 19);
  return `${second}.${String((micros || 1e6) - 1).padStart(6, "0")}Z`;
}

const verdictBadge = (verdict) => badge(words(verdict), VERDICT_TONES[verdict]);

function criteriaForm(query, problem) {
  const text = h("textarea", { name: "criteria", rows: 7, spellcheck: "false" }, query.criteria ?? EXAMPLE);
  const fields = [
    h("label", query.criteria ? "Limits, in TOML" : "Limits, in TOML (an example, not yet applied)", text),
    h(
      "div.columns",
      field("From", { name: "from", value: query.from, placeholder: "the latest data" }, "ISO 8601 or epoch time"),
      field("To", { name: "to", value: query.to }, "ISO 8601 or epoch time"),
    ),
    problemText(problem),
  ];
  const latest = address("acceptance", null, { criteria: query.criteria });
  const buttons = [h("button.primary", "Check"), query.to && h("a", { href: latest }, "Judge the latest data instead")];
  return h(
    "section.card",
    form(fields, buttons, (values) => go(address("acceptance", null, values))),
  );
}

function outcomeTable(outcomes) {
  const order = Object.keys(VERDICT_TONES);
  return table(
    [...outcomes].sort((a, b) => order.indexOf(a.verdict) - order.indexOf(b.verdict)),
    ["Subject", (one) => [one.subject, h("div.muted.small", one.detail)], "wide"],
    ["", (one) => verdictBadge(one.verdict)],
    ["Criterion", (one) => h("code", one.criterion), "tight"],
    ["Measured", (one) => valueAndLimit(one)[0], "number"],
    ["Limit", (one) => valueAndLimit(one)[1], "number"],
  );
}

function pairGrid(sweep) {
  const hosts = [...new Set([...sweep.groups.flat(), ...sweep.hosts])];
  const speeds = new Map(sweep.pairs.map((pair) => [JSON.stringify([...pair.hosts].sort()), pair.busbw_gbs]));
  function cell(a, b) {
    const speed = speeds.get(JSON.stringify([a, b].sort()));
    if (speed == null) return h("td");
    const shade = Math.min(55, Math.max(0, 150 * (1 - speed / sweep.healthy_busbw_gbs)));
    return h("td", { style: { background: `color-mix(in srgb, var(--bad) ${shade}%, var(--sunken))` } }, number(speed));
  }
  const head = h(
    "thead",
    h(
      "tr",
      h("td", "GB/s"),
      hosts.map((host) => h("th", { scope: "col" }, host)),
    ),
  );
  const body = h(
    "tbody",
    hosts.map((a) =>
      h(
        "tr",
        h("th", { scope: "row" }, a),
        hosts.map((b) => cell(a, b)),
      ),
    ),
  );
  return h(
    "div.scroll",
    { tabindex: 0, role: "group", "aria-label": "Bus bandwidth of each pair" },
    h("table.matrix", head, body),
  );
}

function sweepCard(sweep) {
  const facts = [
    `A healthy pair reaches ${number(sweep.healthy_busbw_gbs)} GB/s.`,
    ...sweep.slow_nodes.map((node) => `${node.hosts.join(" or ")} is ${percent(node.shortfall)} slow.`),
    sweep.groups.length > 0 &&
      `The nodes fall into ${sweep.groups.length} groups, with ${number(sweep.between_groups_busbw_gbs)} GB/s between them.`,
  ];
  return card(
    `Pairwise sweep: ${sweep.op}`,
    bullets(facts.filter(Boolean)),
    sweep.hosts.length <= MOST_HOSTS_IN_GRID && pairGrid(sweep),
  );
}

const collectiveName = ({ job, op, variant, nranks }) =>
  [job, op, variant, nranks && `${nranks} ranks`].filter(Boolean).join(", ");

const sizeTable = (sizes) =>
  table(
    sizes,
    ["Collective", collectiveName, "wide"],
    ["Size", (one) => size(one.bytes), "number"],
    ["Count", (one) => number(one.count), "number"],
    ["p50", (one) => microseconds(one.p50_us), "number"],
    ["p95", (one) => microseconds(one.p95_us), "number"],
    ["p99", (one) => microseconds(one.p99_us), "number"],
    ["Jitter", (one) => number(one.jitter), "number"],
    ["Bus GB/s", (one) => number(one.busbw_gbs), "number"],
  );

const resultCard = (report) =>
  report.outcomes.length
    ? h(
        "section.card",
        h(
          "div.row",
          h("h2", "Result"),
          verdictBadge(report.verdict),
          report.start && h("span.muted", period(report.start, report.end)),
        ),
        outcomeTable(report.outcomes),
      )
    : h(
        "section.card",
        emptyState("Nothing was judged", "Set limits below and press Check. Nothing passes on no data."),
      );

const reportCards = (report) => [
  report.sweeps.map(sweepCard),
  report.sizes.length > 0 && card("Measured", sizeTable(report.sizes)),
  h(
    "div.columns",
    report.versions.length > 0 &&
      card(
        "Versions",
        table(
          report.versions,
          ["What", (one) => one.key],
          ["Version", (one) => one.value],
          ["On", (one) => listed(one.devices), "wide"],
        ),
      ),
    report.placements.length > 0 &&
      card(
        "Placement",
        table(
          report.placements,
          ["Job", (one) => one.job, "wide"],
          ["Hosts", (one) => listed(one.hosts)],
          ["Leaves", (one) => listed(one.leaves)],
        ),
      ),
  ),
  report.outcomes.length > 0 && listCard("Notes", report.notes),
];

export const acceptance = {
  title: "Acceptance",
  load: (query) =>
    orProblem(get("accept", { ...rangeOf(query), criteria: query.criteria }).then((report) => ({ report }))),
  /** A period that was left open is fixed to the one that was judged, or more data would change a shared result. */
  settle({ report }, { criteria, from, to, hours }) {
    if (!report?.start || !report.outcomes.length || (from && to && !hours)) return null;
    return address("acceptance", null, { criteria, from: report.start, to: lastInstant(report.end) });
  },
  render: ({ report, problem }, query) => [
    heading("Acceptance", h("p.muted", "Does the cluster meet its limits over a period?")),
    report && resultCard(report),
    criteriaForm(query, problem),
    report && reportCards(report),
  ],
};
