// The arms of a tuning experiment, ranked. The question stays in the address, so the answer can be shared.

import { get, orProblem } from "./api.js";
import { field, form, go, problemText, rangeFields, rangeOf } from "./controls.js";
import { address, badge, card, emptyState, h, heading, listCard, table } from "./dom.js";
import { MISSING, microseconds, number, size, words } from "./format.js";
import { ratioWithin } from "./verdict.js";

const OUTCOME_TONES = { winner: "good", equal: "", trade_off: "warn", undecided: "warn" };
const STANDING_TONES = { fastest: "good", slower: "bad", equal: "", tied: "warn" };

function questionForm(query) {
  const text = (label, name, placeholder) => field(label, { name, value: query[name], placeholder });
  const periods = h("textarea", { name: "periods", rows: 2, spellcheck: "false" }, query.periods);
  const fields = [
    text("Setting or kind of change", "by", "ecn_kmin"),
    text("Job", "job"),
    text("Hosts", "hosts"),
    rangeFields(query),
    h("label.whole", "Or labelled periods, a run on each line: LABEL=START/END", periods),
  ];
  return form(fields, h("button.primary", "Rank"), (values) => go(address("experiments", null, values)));
}

const pairs = (values, format) => Object.entries(values).map(([name, value]) => h("div", `${name} ${format(value)}`));

const armTable = (arms) =>
  table(
    arms,
    ["Arm", (arm) => [arm.name, h("div.muted.small", pairs(arm.settings, String))], "wide"],
    ["Runs", (arm) => number(arm.runs), "number"],
    ["Failed runs", (arm) => number(arm.failed_runs), "number"],
    arms.some((arm) => Object.keys(arm.rates).length) && [
      "Per port and second",
      (arm) => pairs(arm.rates, number),
      "number",
    ],
  );

function rankingCard({ op, nranks, stratum, min_bytes: least, max_bytes: most, percentile, entries }) {
  const sizes = least != null && (least === most ? size(least) : `${size(least)} to ${size(most)}`);
  return card(
    [stratum, op, sizes, nranks && `${nranks} ranks`, percentile].filter(Boolean).join(", "),
    table(
      entries,
      ["Arm", (one) => `${one.rank}. ${one.arm}`, "wide"],
      ["", (one) => badge(words(one.standing), STANDING_TONES[one.standing])],
      ["Duration", (one) => microseconds(one.duration_us), "number"],
      ["Over the fastest", (one) => ratioWithin(one.ratio, one.interval), "number"],
      entries.some((one) => one.more_runs) && ["Runs to settle it", (one) => one.more_runs ?? MISSING, "number"],
    ),
  );
}

const experimentCards = (result) => [
  h(
    "section.card",
    h("div.row", h("h2", "Result"), badge(words(result.outcome), OUTCOME_TONES[result.outcome])),
    h("p", h("strong", result.summary)),
    armTable(result.arms),
  ),
  h("div.columns", result.rankings.map(rankingCard)),
  listCard("Notes", result.notes),
];

const unasked = () =>
  h(
    "section.card",
    emptyState("Name a setting", "Each value that it has had is an arm, and each stretch of time a run."),
  );

export const experiments = {
  title: "Experiments",
  async load(query) {
    const { by, job, hosts } = query;
    const period = (query.periods ?? "").split("\n").map((line) => line.trim());
    return by || period.some(Boolean)
      ? orProblem(get("experiment", { by, period, job, hosts, ...rangeOf(query) }))
      : {};
  },
  render: (result, query) => [
    heading("Experiments", h("p.muted", "Which value of a setting is fastest, at the median and in the tail?")),
    h("section.card.filters", questionForm(query), problemText(result.problem)),
    !result.problem && (result.arms ? experimentCards(result) : unasked()),
  ],
};
