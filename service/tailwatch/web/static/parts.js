// What to replace, reset or watch, with the lines that would drain it.

import { get } from "./api.js";
import { copyable, rangeOf } from "./controls.js";
import { address, badge, card, emptyState, h, listCard, table } from "./dom.js";
import { capitalised, cost, counted, moment, words } from "./format.js";
import { jobLink, linkList, placeLink } from "./links.js";
import { BY_TIME, listView, pageFrom, passes } from "./lists.js";

const ACTION_TONES = { replace: "bad", reset: "warn", watch: "" };
const REPAIR_TONES = { worked: "good", failed: "bad", unknown: "" };
const ORDERS = {
  newest: (a, b) => new Date(b.since) - new Date(a.since),
  oldest: (a, b) => new Date(a.since) - new Date(b.since),
  cost: (a, b) => b.lost_gpu_seconds - a.lost_gpu_seconds,
};

const partName = (part) => [
  placeLink(part),
  part.peer_device && [" to ", placeLink({ device: part.peer_device, port: part.peer_port })],
];

const matches = (part, { job, device, cause, state }) =>
  passes(job, ...part.jobs) &&
  passes(device, part.device, part.peer_device) &&
  passes(cause, ...part.signals) &&
  passes(state, part.action);

function partCard(part) {
  const { device, port, incidents } = part;
  const blamed = h("a", { href: address("incidents", null, { device, port }) }, counted(incidents.length, "incident"));
  return h(
    `section.card.${ACTION_TONES[part.action]}`,
    { "data-key": JSON.stringify([device, port, part.gpu]) },
    h(
      "div.row",
      badge(words(part.action), ACTION_TONES[part.action]),
      h("h2", `${words(part.kind)} at `, partName(part)),
      h("span.muted.small", `since ${moment(part.since)} UTC`, part.serial && ` · serial ${part.serial}`),
    ),
    h("p", capitalised(part.reason)),
    incidents.length > 0 &&
      h("p.muted", blamed, `, which lost ${cost(part.lost_gpu_seconds)}, with any lost work and restarts.`),
    h(
      "p.muted",
      "Draining it touches ",
      part.jobs.length ? linkList(part.jobs, jobLink, 8) : "no job that is known to run",
      `. What is left: ${part.capacity_left}.`,
    ),
    part.commands.map(copyable),
  );
}

const repairTable = (repairs) =>
  table(
    repairs,
    ["Part", (one) => [partName(one), h("div.muted.small", one.summary)], "wide"],
    ["", (one) => badge(words(one.outcome), REPAIR_TONES[one.outcome])],
    ["Replaced (UTC)", (one) => moment(one.replaced), "number"],
  );

const nothingListed = ({ report }) =>
  report.not_checked.length || report.seen.some((one) => one.seen < one.expected)
    ? emptyState("None among the parts that could be checked")
    : emptyState("No part needs attention");

export const parts = listView({
  view: "parts",
  title: "Parts",
  about: "What to replace, reset or watch. Tailwatch runs none of these lines.",
  states: Object.keys(ACTION_TONES),
  sorts: { urgent: "Worst first", ...BY_TIME, cost: "Most lost" },
  async fetch(query) {
    const { items, ...report } = await get("parts", rangeOf(query));
    const wanted = items.filter((part) => matches(part, query));
    return {
      page: pageFrom(wanted, query, ORDERS[query.sort]),
      causes: [...new Set(items.flatMap((part) => part.signals))].sort(),
      report,
    };
  },
  draw: ({ page }) => page.items.map(partCard),
  nothing: nothingListed,
  beside: ({ report }) => [
    report.capacity_left && h("p.muted", `With every part to replace or reset drained: ${report.capacity_left}.`),
    report.repairs.length > 0 && card("Did the repairs work?", repairTable(report.repairs)),
    listCard("Not checked", report.not_checked.map(capitalised)),
  ],
});
