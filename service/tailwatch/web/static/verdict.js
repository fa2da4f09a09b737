// One verdict on a change, and the table of them.

import { axis, chart, choiceCard, colour, literal, seriesColour } from "./charts.js";
import { address, badge, card, emptyState, figures, h, heading, legend, listCard, table } from "./dom.js";
import {
  MEASURES,
  MISSING,
  capitalised,
  counted,
  listed,
  microseconds,
  moment,
  number,
  period,
  ratio,
  size,
  words,
} from "./format.js";
import { jobLink, linkList } from "./links.js";

const OUTCOME_TONES = { regression: "bad", improvement: "good", no_change: "", inconclusive: "warn" };
const OUTCOME_ORDER = ["regression", "improvement", "inconclusive", "no_change"];
const MOST_SIZE_TICKS = 7;
const PERCENTILES = ["p50", "p95", "p99"];

export const outcomeBadge = (outcome) => badge(words(outcome), OUTCOME_TONES[outcome]);

export function verdictTitle({ change, time }) {
  if (!change) return time ? "Unannounced shift" : "Before against after";
  return [words(change.kind), change.from && change.to && `${change.from} to`, change.to].filter(Boolean).join(" ");
}

export const verdictTable = (verdicts) =>
  table(
    verdicts,
    [
      "Change",
      (one) => [h("a", { href: address("regressions", one.id) }, verdictTitle(one)), h("div.muted.small", one.summary)],
      "wide",
    ],
    ["", (one) => outcomeBadge(one.verdict)],
    ["Time (UTC)", (one) => moment(one.time), "number"],
  );

function groupName(group) {
  const parts = [
    group.job,
    (group.histogram && MEASURES[group.op]) || group.op,
    group.bytes != null && size(group.bytes),
    group.nranks && `${group.nranks} ranks`,
  ];
  return [...parts, group.stratum, group.role === "control" && "untouched"].filter(Boolean).join(", ");
}

const familyName = (group) => groupName({ ...group, bytes: null });

const shift = (group) => {
  const ratios = [group.histogram?.mean_ratio, ...PERCENTILES.map((name) => group[`${name}_ratio`])];
  return Math.max(...ratios.map((value) => Math.abs(Math.log(value || 1))));
};

/** The median, and those of the tail that some group has. */
const measuredIn = (groups) =>
  PERCENTILES.filter((name) => name === "p50" || groups.some((group) => group[`${name}_ratio`] != null));

const mostTelling = (a, b) =>
  (a.role === "control") - (b.role === "control") ||
  OUTCOME_ORDER.indexOf(a.verdict) - OUTCOME_ORDER.indexOf(b.verdict) ||
  shift(b) - shift(a);

const sizesOf = (groups) => [...new Set(groups.map((group) => group.bytes))].sort((a, b) => a - b);

/** Sizes stand evenly apart, by their index: they may start at zero, which a logarithmic axis cannot show. */
function sizeAxis(sizes) {
  const every = Math.ceil(sizes.length / MOST_SIZE_TICKS);
  const tickvals = sizes.map((_, index) => index).filter((index) => index % every === 0);
  const ticktext = tickvals.map((index) => (sizes[index] == null ? "any size" : size(sizes[index])));
  return axis({ tickvals, ticktext, range: [-0.5, sizes.length - 0.5], showgrid: false, showline: true });
}

/** A benchmark run gives one duration a size, and no distribution. */
function mediansFigure(groups) {
  const [sizes, bySize] = [sizesOf(groups), [...groups].sort((a, b) => a.bytes - b.bytes)];
  const side = (name, key, color) => ({
    x: bySize.map((group) => sizes.indexOf(group.bytes)),
    y: bySize.map((group) => group[key].p50 / 1e6),
    text: bySize.map((group) => size(group.bytes)),
    hovertemplate: `${name}, %{text}: %{y:.3~s}s<extra></extra>`,
    mode: "lines+markers",
    line: { color, width: 2 },
  });
  return {
    traces: [side("Before", "before_us", colour("series-7")), side("After", "after_us", colour("series-3"))],
    layout: {
      xaxis: sizeAxis(sizes),
      yaxis: axis({ type: "log", tickformat: "~s", ticksuffix: "s", nticks: 5, minorloglabels: "complete" }),
    },
  };
}

function ratioFigure(groups) {
  const [sizes, percentiles] = [sizesOf(groups), measuredIn(groups)];
  const traces = percentiles.map((percentile, index) => {
    const own = groups.filter((group) => group[`${percentile}_ratio`] != null).sort((a, b) => a.bytes - b.bytes);
    const y = own.map((group) => group[`${percentile}_ratio`]);
    const reach = (side) =>
      own.map((group, at) => Math.abs((group[`${percentile}_interval`]?.[side] ?? y[at]) - y[at]));
    const color = colour(seriesColour(index));
    return {
      name: percentile,
      x: own.map((group) => sizes.indexOf(group.bytes) + 0.1 * (index - (percentiles.length - 1) / 2)),
      y,
      text: own.map((group) => literal(groupName(group))),
      hovertemplate: `%{text}<br>${percentile} %{y:.2f}×<extra></extra>`,
      mode: "lines+markers",
      line: { color, width: 1.5 },
      marker: { color, size: 8 },
      error_y: { type: "data", arrayminus: reach(0), array: reach(1), color, thickness: 1.2, width: 3 },
    };
  });
  const unchanged = {
    type: "line",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: 1,
    y1: 1,
    layer: "below",
    line: { color: colour("muted"), width: 1, dash: "dash" },
  };
  return {
    traces,
    layout: {
      xaxis: sizeAxis(sizes),
      yaxis: axis({
        ticksuffix: "×",
        autorangeoptions: { include: [0.9, 1.1] },
        title: { text: "Duration, after over before" },
      }),
      shapes: [unchanged],
    },
  };
}

function distributionFigure(group) {
  const longest = Math.max(...Object.values(group.before_us), ...Object.values(group.after_us));
  const [unit, divisor] = longest >= 2e6 ? ["s", 1e6] : longest >= 2e3 ? ["ms", 1e3] : ["µs", 1];
  const side = (name, percentiles, color) => {
    const points = Object.entries(percentiles)
      .map(([key, us]) => [Number(key.slice(1)), us / divisor])
      .sort((a, b) => a[0] - b[0]);
    const hovertemplate = `${name} p%{y}: %{x:.4~r} ${unit}<extra></extra>`;
    return {
      name,
      x: points.map((point) => point[1]),
      y: points.map((point) => point[0]),
      mode: "lines+markers",
      line: { color, width: 2, shape: group.histogram ? "hv" : "linear" },
      hovertemplate,
    };
  };
  return {
    traces: [side("Before", group.before_us, colour("series-7")), side("After", group.after_us, colour("series-3"))],
    layout: {
      xaxis: axis({ ticksuffix: ` ${unit}`, showline: true, nticks: 6 }),
      yaxis: axis({ range: [0, 104], tickvals: [25, 50, 75, 99], tickprefix: "p", title: { text: "Percentile" } }),
    },
  };
}

function verdictCharts(ranked) {
  const timed = ranked.filter((group) => !group.histogram);
  const families = [...Map.groupBy(timed, familyName)];
  const drawable = ranked.filter(
    (group) => Object.keys(group.before_us).length > 1 && Object.keys(group.after_us).length > 1,
  );
  const medians = (groups) => [
    chart("Median durations by message size, before and after.", 280, () => mediansFigure(groups)),
    legend([
      ["Before", "var(--series-7)"],
      ["After", "var(--series-3)"],
    ]),
  ];
  const ratios = (groups) => [
    chart("The ratio of durations by message size. The table below has the same figures.", 280, () =>
      ratioFigure(groups),
    ),
    legend(measuredIn(groups).map((name, index) => [name, `var(--${seriesColour(index)})`])),
    groups.some((group) => group.p50_interval) && h("p.muted.small", "Whiskers are the intervals."),
  ];
  const distributions = (group) => [
    chart("Percentiles of the duration, before and after.", 280, () => distributionFigure(group)),
    legend([
      [`Before (${counted(group.n_before, "sample")})`, "var(--series-7)"],
      [`After (${number(group.n_after)})`, "var(--series-3)"],
    ]),
    group.histogram &&
      h("p.muted.small", "Each point is a bucket's bound. A move within a bucket shows only in the mean."),
  ];
  return h(
    "div.columns",
    timed.length > 0 && choiceCard("Ratio by size", "Job and operation", families, ratios),
    !drawable.length &&
      timed.some((group) => group.before_us.p50) &&
      choiceCard("Duration by size", "Operation", families, medians),
    drawable.length > 0 &&
      choiceCard(
        "Both distributions",
        "Group",
        drawable.map((group) => [groupName(group), group]),
        distributions,
      ),
  );
}

export const ratioWithin = (value, interval) => [
  ratio(value),
  interval && h("span.muted.small", ` ${interval.map((end) => end.toFixed(2)).join("–")}`),
];

const samples = (group) => `${number(group.n_before)} / ${number(group.n_after)}`;

const provedTail = ({ proved }) => (proved.p99 ? `≥ ${ratio(proved.p99)}` : "Not proved");

const latencyTable = (groups) =>
  table(
    groups,
    ["Model and measure", (group) => [groupName(group), h("div.muted.small", group.histogram.summary)], "wide"],
    ["", (group) => outcomeBadge(group.verdict)],
    ["Mean", ({ histogram }) => ratioWithin(histogram.mean_ratio, histogram.mean_interval), "number"],
    ["Slower tail", ({ histogram }) => provedTail(histogram), "number"],
    ["Load", ({ histogram }) => ratio(histogram.load_ratio), "number"],
    ["Samples", samples, "number"],
  );

function groupTable(groups) {
  const estimate = (percentile) => (group) =>
    ratioWithin(group[`${percentile}_ratio`], group[`${percentile}_interval`]);
  const againstControl = ({ control }) =>
    control
      ? Object.entries(control.adjusted_ratios).map(([name, value]) => h("div", `${name} ${ratio(value)}`))
      : MISSING;
  return table(
    groups,
    ["Group", groupName, "wide"],
    ["", (group) => outcomeBadge(group.verdict)],
    ["p50 before", (group) => microseconds(group.before_us.p50), "number"],
    ...measuredIn(groups).map((name) => [name, estimate(name), "number"]),
    groups.some((group) => group.control) && ["Against untouched", againstControl, "number"],
    ["Detectable", (group) => ratio(group.detectable?.p50), "number"],
    ["Samples", samples, "number"],
  );
}

/** Buckets are too coarse for a percentile's ratio, so a verdict on them rests on these. */
function latencyFigures(groups) {
  const highest = (of) =>
    groups.filter((one) => of(one.histogram)).sort((a, b) => of(b.histogram) - of(a.histogram))[0];
  const [mean, tail, load] = [(one) => one.mean_ratio, (one) => one.proved.p99, (one) => one.load_ratio].map(highest);
  return [
    {
      label: "Highest ratio of means",
      value: ratio(mean?.histogram.mean_ratio),
      note: mean ? groupName(mean) : "not measured",
      tone: mean?.verdict === "regression" && mean.histogram.proved.p50 ? "bad" : "",
    },
    {
      label: "Slower tail",
      value: provedTail((tail ?? groups[0]).histogram),
      note: tail ? groupName(tail) : "by the histograms' buckets",
      tone: tail?.verdict === "regression" ? "bad" : "",
    },
    { label: "Load", value: ratio(load?.histogram.load_ratio), note: "after over before" },
  ];
}

const byKind = (groups) => Object.groupBy(groups, (group) => (group.histogram ? "served" : "timed"));

function groupCards(ranked) {
  const { timed, served } = byKind(ranked);
  return [timed && card("Groups", groupTable(timed)), served && card("Latencies", latencyTable(served))];
}

function verdictFigures(verdict) {
  const changed = verdict.groups.filter((group) => group.role !== "control");
  const { timed, served } = byKind(changed);
  const worst = (percentile) => {
    const [group] = timed
      .filter((one) => one[`${percentile}_ratio`] != null)
      .sort((a, b) => b[`${percentile}_ratio`] - a[`${percentile}_ratio`]);
    const tone = group?.verdict === "regression" && group.moved.includes(percentile) ? "bad" : "";
    return {
      label: `Highest ${percentile} ratio`,
      value: ratio(group?.[`${percentile}_ratio`]),
      note: group ? groupName(group) : "not measured",
      tone,
    };
  };
  const slower = changed.filter((group) => group.verdict === "regression").length;
  return figures(timed && PERCENTILES.map(worst), served && latencyFigures(served), {
    label: "Groups slower",
    value: `${slower} of ${changed.length}`,
    note: verdict.replicated ? "like compared with like" : "a side is a single run",
  });
}

export function verdictView(verdict, extra) {
  const { change, groups } = verdict;
  const ranked = [...groups].sort(mostTelling);
  const about = [
    verdict.time && `${moment(verdict.time)} UTC`,
    change && `scope ${listed(change.scope.split(" "), 6)}`,
    change?.note,
    verdict.final === false && "still being measured",
  ];
  const notes = [
    verdict.rollback?.summary,
    ...verdict.notes.filter((note) => !verdict.summary.includes(note)),
    ...(verdict.confounders ?? []).map((confounder) => confounder.summary),
    ...(verdict.nearby_changes ?? []).map(
      (near) => `Recorded nearby: ${verdictTitle({ change: near })} at ${moment(near.time)} UTC`,
    ),
    ...["before", "after"].map(
      (side) => verdict[side] && `${capitalised(side)}: ${period(verdict[side].start, verdict[side].end)}`,
    ),
  ];
  const differences = table(
    verdict.differences,
    ["What", (one) => one.what, "wide"],
    ["Before", (one) => one.before],
    ["After", (one) => one.after],
  );
  return [
    heading(
      verdictTitle(verdict),
      h("div.row", outcomeBadge(verdict.verdict), h("span.muted", about.filter(Boolean).join(" · "))),
      h("p", verdict.summary),
      verdict.jobs?.length > 0 && h("p.muted.small", "Jobs: ", linkList(verdict.jobs, jobLink, 8)),
    ),
    groups.length
      ? [verdictFigures(verdict), extra, verdictCharts(ranked), groupCards(ranked)]
      : h(
          "section.card",
          emptyState(
            "Nothing to compare yet",
            "The same job, operation and size must run on both sides of the change.",
          ),
        ),
    h(
      "div.columns",
      listCard("Notes", [...new Set(notes.filter(Boolean))]),
      verdict.differences.length > 0 && card("What else differed", differences),
    ),
  ];
}
