// Panels over time, drawn from the routes under /series.

import { card, emptyState, h } from "./dom.js";
import { moment } from "./format.js";
import { panelChart } from "./timeline.js";

/** `lines` maps a column to its name in the legend, or to "" for its series' own. Empty lines are left out. */
export function panelOf(answer, title, unit, lines) {
  const rowsOf = Map.groupBy(answer?.rows ?? [], (row) => row.series);
  const scale = unit === "s" ? 1e-6 : 1;
  const series = [...rowsOf].flatMap(([label, rows]) =>
    Object.entries(lines).map(([column, name]) => ({
      name: !name ? label : rowsOf.size > 1 ? `${label}: ${name}` : name,
      times: rows.map((row) => row.time),
      values: rows.map((row) => (row[column] == null ? null : row[column] * scale)),
    })),
  );
  return { title, unit, series: series.filter((one) => one.values.some((value) => value != null)) };
}

/** `shaded` are incidents. `hint` says what to send where there is nothing to draw. The axis may go on `until` later. */
export function signalCard(title, panels, shaded, hint, until) {
  const drawable = panels.filter((panel) => panel.series.length);
  if (!drawable.length) return card(title, emptyState("Nothing was reported in this period", hint));
  return card(
    title,
    panelChart(drawable, shaded, { to: until && moment(until) }),
    h("p.muted.small", "Incidents are shaded. Times are UTC."),
  );
}
