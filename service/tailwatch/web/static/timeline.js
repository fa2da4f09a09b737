// Series in panels over one time axis, and an incident's timeline.

import { SERIES_COLOURS, axis, chart, choiceCard, colour, literal, seriesColour } from "./charts.js";
import { card, emptyState, h, legend } from "./dom.js";
import { moment } from "./format.js";

const PANEL_TITLES = { collectives: "Duration", network: "Culprit's counters", gpu: "GPU time without work" };
const ABSENCES = { network: "No port's counters are part of the evidence.", gpu: "No GPU activity was reported." };
const OWN_TITLES = { "collectives s": "Latency", "collectives share": "Time lost, as a share" };
const UNIT_NOTES = {
  "1/s": "rate a second",
  ratio: "times the baseline",
  share: "as a share",
  up: "1 is up",
};
const UNIT_TICKS = {
  s: { tickformat: "~s", hoverformat: ".3~s", ticksuffix: "s" },
  ratio: { ticksuffix: "×", hoverformat: ".2f" },
  share: { tickformat: ".3~%", hoverformat: ".1%" },
  dBm: { tickformat: ".1~f", hoverformat: ".1f" },
  up: { tickvals: [0, 1] },
};
const [PANEL_HEIGHT, TITLE_HEIGHT, AXIS_HEIGHT] = [76, 30, 40];

const titleOf = ({ title, kind, unit }) =>
  title ?? OWN_TITLES[`${kind} ${unit}`] ?? `${PANEL_TITLES[kind]}, ${UNIT_NOTES[unit] ?? unit}`;

/** Series share a panel only where they share a title, and so a unit. */
const panelsOf = (series) =>
  Object.keys(PANEL_TITLES).flatMap((kind) => {
    const own = series.filter((one) => one.kind === kind);
    return [...Map.groupBy(own, titleOf)].map(([title, alike]) => ({
      kind,
      unit: alike[0].unit,
      title,
      series: alike,
    }));
  });

/** A point between two gaps has no line to show it. */
const hasLonePoint = (values) =>
  values.some((value, at) => value != null && values[at - 1] == null && values[at + 1] == null);

/** Past the last colour, lines are dotted. */
function swatchOf(index) {
  const own = `var(--${seriesColour(index)})`;
  return index < SERIES_COLOURS ? own : `repeating-linear-gradient(90deg, ${own} 0 2px, transparent 2px 4px)`;
}

function panelFigure(panels, ordered, shaded, { from, to }) {
  const pitch = 1 / panels.length;
  const times = ordered.flatMap((one) => [one.times[0], one.times.at(-1)].map(moment)).sort();
  const [first, last] = [from ?? times[0], to ?? times.at(-1)];
  const layout = {
    margin: { l: 8, r: 12, t: 0, b: AXIS_HEIGHT },
    hovermode: "x unified",
    hoversubplots: "axis",
    grid: { rows: panels.length, columns: 1, subplots: panels.map((_, index) => [`xy${index ? index + 1 : ""}`]) },
    xaxis: axis({
      type: "date",
      range: first < last ? [first, last] : undefined,
      showgrid: false,
      showline: true,
      ticks: "outside",
      tickcolor: colour("line"),
      anchor: `y${panels.length > 1 ? panels.length : ""}`,
      hoverformat: "%H:%M:%S UTC",
      spikecolor: colour("muted"),
      spikethickness: -1,
    }),
    shapes: [],
    annotations: [],
  };
  const traces = panels.flatMap((panel, index) => {
    const ticks = UNIT_TICKS[panel.unit] ?? { tickformat: ".3~s", hoverformat: ".3~s" };
    const [suffix, bottom] = [index ? index + 1 : "", Math.max(0, 1 - (index + 1) * pitch)];
    const top = bottom + (pitch * PANEL_HEIGHT) / (PANEL_HEIGHT + TITLE_HEIGHT);
    layout[`yaxis${suffix}`] = axis({
      domain: [bottom, top],
      rangemode: "tozero",
      fixedrange: true,
      nticks: 4,
      ...ticks,
      ...(!panel.series.some((one) => one.values.some(Boolean)) && { tickvals: [0] }),
    });
    for (const { start, end } of shaded)
      layout.shapes.push({
        type: "rect",
        layer: "below",
        yref: "paper",
        x0: moment(start),
        x1: end ? moment(end) : last,
        y0: bottom,
        y1: top,
        fillcolor: colour("bad"),
        opacity: 0.09,
        line: { width: 0 },
      });
    layout.annotations.push({
      text: literal(panel.title),
      font: { color: colour("text") },
      xref: "paper",
      yref: "paper",
      x: 0,
      y: top,
      xanchor: "left",
      yanchor: "bottom",
      showarrow: false,
    });
    return panel.series.map((one) => ({
      name: literal(one.name),
      x: one.times.map(moment),
      y: one.values,
      yaxis: `y${suffix}`,
      mode: hasLonePoint(one.values) ? "lines+markers" : "lines",
      marker: { size: 4 },
      line: {
        color: colour(seriesColour(ordered.indexOf(one))),
        width: 2,
        dash: ordered.indexOf(one) < SERIES_COLOURS ? "solid" : "dot",
        shape: panel.unit === "up" ? "hv" : "linear",
      },
    }));
  });
  return { traces, layout };
}

/** Each panel is {title, unit, series}, and each series {name, times, values}. `shaded` have a start and an end. */
export function panelChart(panels, shaded, range) {
  const ordered = panels.flatMap((panel) => panel.series);
  const description = `${ordered.map((one) => one.name).join("; ")}, over time.`;
  const height = panels.length * (PANEL_HEIGHT + TITLE_HEIGHT) + AXIS_HEIGHT;
  return [
    chart(description, height, () => panelFigure(panels, ordered, shaded, range)),
    legend(ordered.map((one, index) => [one.name, swatchOf(index)])),
  ];
}

function drawnTimeline(incident, series) {
  const panels = panelsOf(series);
  // From when every panel has data, if that is before the incident.
  const from = panels
    .map((panel) => moment(panel.series[0].times[0]))
    .filter((time) => time < moment(incident.start))
    .sort()
    .at(-1);
  // The tail may be read far beyond this job's evidence, which would then fill a part of its panels.
  const to = series
    .filter((one) => !one.title)
    .map((one) => moment(one.times.at(-1)))
    .filter((time) => incident.end && time > moment(incident.end))
    .sort()
    .at(-1);
  const missing = Object.keys(ABSENCES).filter((kind) => !panels.some((panel) => panel.kind === kind));
  return [
    panelChart(panels, [incident], { from, to }),
    h("p.muted.small", ["The incident is shaded. Times are UTC.", ...missing.map((kind) => ABSENCES[kind])].join(" ")),
  ];
}

/** One job at a time, the costliest first. A job's series are named "job: what". */
export function timelineCard(incident, series) {
  const drawable = [...new Map(series.filter((one) => one.times.length).map((one) => [one.name, one])).values()];
  if (!drawable.length) return card("Timeline", emptyState("No series were kept with this incident"));
  const lost = (job) => incident.lost_gpu_seconds_by_job[job] ?? 0;
  const jobOf = (one) => incident.jobs.find((job) => one.name.startsWith(`${job}: `));
  const jobs = [...new Set(drawable.map(jobOf))].filter(Boolean).sort((a, b) => lost(b) - lost(a));
  const seriesOf = (job) =>
    drawable
      .filter((one) => [job, undefined].includes(jobOf(one)))
      .map((one) => (jobOf(one) ? { ...one, name: one.name.slice(job.length + 2) } : one));
  const options = jobs.length ? jobs.map((job) => [job, seriesOf(job)]) : [["", drawable]];
  return choiceCard("Timeline", "Job", options, (own) => drawnTimeline(incident, own));
}
