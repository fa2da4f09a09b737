// An incident's series, in panels over one time axis.

import { axis, chart, colour, literal, seriesColour } from "./charts.js";
import { emptyState, h, legend } from "./dom.js";
import { moment } from "./format.js";

const PANEL_TITLES = { collectives: "Collectives", network: "Culprit's counters", gpu: "GPUs" };
const UNIT_STYLES = {
  s: { title: "Collective tail", note: "p99 duration", tickformat: "~s", hoverformat: ".3~s", ticksuffix: "s" },
  ratio: { note: "times the baseline", ticksuffix: "×", hoverformat: ".2f" },
  share: { note: "share of the time", tickformat: ".0%", hoverformat: ".1%" },
  up: { note: "1 is up", tickvals: [0, 1] },
};
const [PANEL_HEIGHT, TITLE_HEIGHT, AXIS_HEIGHT] = [96, 30, 40];

/** Series share a panel only where they share a unit. */
function panelsOf(series) {
  return Object.keys(PANEL_TITLES).flatMap((kind) => {
    const own = series.filter((one) => one.kind === kind);
    const units = [...new Set(own.map((one) => one.unit))];
    return units.map((unit) => ({ kind, unit, series: own.filter((one) => one.unit === unit) }));
  });
}

function timelineFigure(incident, panels, ordered) {
  const pitch = 1 / panels.length;
  const last = ordered.map((one) => moment(one.times.at(-1))).sort().at(-1);
  const [x0, x1] = [moment(incident.start), incident.end ? moment(incident.end) : last];
  const layout = {
    margin: { l: 8, r: 12, t: 0, b: AXIS_HEIGHT },
    hovermode: "x unified",
    hoversubplots: "axis",
    grid: { rows: panels.length, columns: 1, subplots: panels.map((_, index) => [`xy${index ? index + 1 : ""}`]) },
    xaxis: axis({ type: "date", showgrid: false, showline: true, ticks: "outside", tickcolor: colour("line"), anchor: `y${panels.length > 1 ? panels.length : ""}`, hoverformat: "%H:%M:%S UTC", spikecolor: colour("muted"), spikethickness: -1 }),
    shapes: [],
    annotations: [],
  };
  const traces = panels.flatMap((panel, index) => {
    const { title = PANEL_TITLES[panel.kind], note = panel.unit, ...ticks } = UNIT_STYLES[panel.unit] ?? { tickformat: ".3~s", hoverformat: ".3~s" };
    const [suffix, bottom] = [index ? index + 1 : "", Math.max(0, 1 - (index + 1) * pitch)];
    const top = bottom + (pitch * PANEL_HEIGHT) / (PANEL_HEIGHT + TITLE_HEIGHT);
    layout[`yaxis${suffix}`] = axis({ domain: [bottom, top], rangemode: "tozero", fixedrange: true, nticks: 4, ...ticks });
    layout.shapes.push({ type: "rect", layer: "below", yref: "paper", x0, x1, y0: bottom, y1: top, fillcolor: colour("bad"), opacity: 0.09, line: { width: 0 } });
    const text = `<b>${title}</b>  ${literal(note)}`;
    layout.annotations.push({ text, xref: "paper", yref: "paper", x: 0, y: top, xanchor: "left", yanchor: "bottom", showarrow: false });
    return panel.series.map((one) => ({
      name: literal(one.name),
      x: one.times.map(moment),
      y: one.values,
      yaxis: `y${suffix}`,
      mode: one.times.length < 3 ? "lines+markers" : "lines",
      line: { color: colour(seriesColour(ordered.indexOf(one))), width: 2, shape: one.unit === "up" ? "hv" : "linear" },
    }));
  });
  return { traces, layout };
}

export function timeline(incident, series) {
  const drawn = [...new Map(series.filter((one) => one.times.length).map((one) => [one.name, one])).values()];
  const panels = panelsOf(drawn);
  if (!panels.length) return emptyState("No series were kept with this incident");
  const ordered = panels.flatMap((panel) => panel.series);
  const description = `${ordered.map((one) => one.name).join("; ")}, over time. The evidence says the same in words.`;
  return [
    chart(description, panels.length * (PANEL_HEIGHT + TITLE_HEIGHT) + AXIS_HEIGHT, () => timelineFigure(incident, panels, ordered)),
    legend([...ordered.map((one, index) => [one.name, `var(--${seriesColour(index)})`]), ["The incident", "var(--bad-fill)"]]),
    !panels.some((panel) => panel.kind === "gpu") && h("p.muted.small", "No GPU activity was reported for these jobs."),
  ];
}
