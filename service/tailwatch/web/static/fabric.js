// The fabric as tiers of devices, with the way from an incident's origin to its victims.

import { h, svg } from "./dom.js";
import { listed } from "./format.js";

const TIER_NAMES = ["Hosts", "Leaves", "Spines"];
const CABLE_LAYERS = ["other", "on_path", "affected", "origin"];
const ROLE_LABELS = {
  origin: "Origin",
  suspect: "Suspect",
  victim: "Victim",
  slowed: "Runs a slowed job",
  affected: "Effects seen in counters",
  on_path: "Shortest paths to slowed hosts",
};
const [GUTTER, ROW_HEIGHT, BOX_HEIGHT, BOX_GAP, CHARACTER_WIDTH, LONGEST_LABEL] = [64, 96, 28, 10, 7.2, 16];

const tierName = (tier) => TIER_NAMES[tier] ?? `Tier ${tier}`;

/** Devices' names differ at the end, so a long one loses its domain and then its start. */
function shortName(name) {
  const own = name.length > LONGEST_LABEL ? name.replace(/(?<=[a-z].*)\.[a-z].*/i, "") : name;
  return own.length > LONGEST_LABEL ? `…${own.slice(1 - LONGEST_LABEL)}` : own;
}

function arranged(nodes) {
  const tiers = [...new Set(nodes.map((node) => node.tier))].sort((a, b) => b - a);
  const rows = tiers.map((tier) => {
    const members = nodes.filter((node) => node.tier === tier);
    const boxWidth = 16 + CHARACTER_WIDTH * Math.max(...members.map((node) => shortName(node.name).length));
    return { tier, members, boxWidth };
  });
  const width = Math.max(520, ...rows.map(({ members, boxWidth }) => members.length * (boxWidth + BOX_GAP)));
  const boxes = new Map();
  rows.forEach((row, level) => {
    row.y = BOX_HEIGHT / 2 + 6 + level * ROW_HEIGHT;
    row.members.forEach((node, index) => {
      boxes.set(node.name, {
        ...node,
        x: GUTTER + (width * (index + 0.5)) / row.members.length,
        y: row.y,
        width: row.boxWidth,
      });
    });
  });
  return { rows, boxes, width: GUTTER + width, height: rows.at(-1).y + BOX_HEIGHT / 2 + 10 };
}

function cableShape(cable, boxes) {
  const [from, to] = [boxes.get(cable.source), boxes.get(cable.target)];
  const edge = (Math.sign(to.y - from.y) * BOX_HEIGHT) / 2;
  const [x1, y1, x2, y2] = [from.x, from.y + edge, to.x, to.y - edge];
  const ends = `${cable.source} to ${cable.target}${cable.count > 1 ? `, ${cable.count} cables` : ""}`;
  const path = edge ? `M${x1} ${y1}L${x2} ${y2}` : `M${x1} ${y1}Q${(x1 + x2) / 2} ${y1 + 56} ${x2} ${y2}`;
  const line = svg("path", { class: `cable ${cable.role}`, d: path }, svg("title", {}, cable.ports.join("\n") || ends));
  if (!edge || !cable.ports.length) return line;
  const turn = (Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI;
  const transform = `translate(${x1 + 0.7 * (x2 - x1)} ${y1 + 0.7 * (y2 - y1)}) rotate(${turn})`;
  return [line, svg("path", { class: `arrow ${cable.role}`, d: "M-6 -6L7 0L-6 6Z", transform })];
}

function nodeShape({ name, role, x, y, width }) {
  return svg(
    "g",
    { class: `node ${role}` },
    svg("title", {}, name),
    svg("rect", { x: x - width / 2, y: y - BOX_HEIGHT / 2, width, height: BOX_HEIGHT, rx: 6 }),
    svg("text", { x, y }, shortName(name)),
  );
}

export function fabricDrawing({ nodes, cables, omitted }) {
  const { rows, boxes, width, height } = arranged(nodes);
  const named = (...roles) =>
    listed(
      nodes.filter((node) => roles.includes(node.role)).map((node) => node.name),
      8,
    ) || "none";
  const description = `The fabric. Origin: ${named("origin")}. Suspects: ${named("suspect")}. Victims: ${named("victim", "slowed")}.`;
  const style = { width: "100%", minWidth: `${0.8 * width}px`, maxWidth: `${1.15 * width}px` };
  const drawing = svg(
    "svg",
    { class: "fabric", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description, style },
    rows.map(({ tier, y }) => svg("text", { x: 0, y }, tierName(tier))),
    CABLE_LAYERS.map((role) => cables.filter((cable) => cable.role === role).map((cable) => cableShape(cable, boxes))),
    [...boxes.values()].map(nodeShape),
  );
  const frame = h("div.scroll", { tabindex: 0, role: "group", "aria-label": "Fabric" }, drawing);
  requestAnimationFrame(() => {
    const origin = [...boxes.values()].find((box) => box.role === "origin");
    if (origin) frame.scrollLeft = (frame.scrollWidth * origin.x) / width - frame.clientWidth / 2;
  });
  const used = new Set([
    ...nodes.map((node) => node.role).filter((role) => role !== "on_path"),
    ...cables.map((cable) => cable.role),
  ]);
  const keys = Object.entries(ROLE_LABELS).filter(([role]) => used.has(role));
  const leftOut = Object.entries(omitted).map(
    ([tier, count]) => `${tierName(tier).toLowerCase()}: ${count.toLocaleString("en-US")}`,
  );
  return [
    frame,
    h(
      "ul.legend",
      keys.map(([role, label]) => h("li", h(`span.swatch.${role}`), label)),
      leftOut.length > 0 && h("li", `Not drawn: ${leftOut.join(", ")}`),
    ),
  ];
}
