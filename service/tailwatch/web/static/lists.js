// Lists that filter, sort and page. All of that is in the address, so a list can be shared as it stands.

import { get, orProblem } from "./api.js";
import { choice, field, form, go, problemText, rangeChoices, rangeFields, rangeOf } from "./controls.js";
import { address, emptyState, h, heading } from "./dom.js";
import { number, words } from "./format.js";

const PAGE_SIZE = 25;
const FILTERS = ["job", "device", "port", "cause", "state", "from", "to", "hours"];

export const BY_TIME = { newest: "Newest", oldest: "Oldest" };

export const inWords = (names) => Object.fromEntries(names.map((name) => [name, words(name)]));

export const knownCauses = async () => (await get("runbooks")).items.map((runbook) => runbook.cause);

/** What every sorted route takes. */
export const pageQuery = (query) => ({
  ...rangeOf(query),
  job: query.job,
  device: query.device,
  sort: query.sort,
  cursor: query.cursor,
  limit: PAGE_SIZE,
  count: true,
});

/** A page of a list that the service gives whole. `order` compares two items. */
export function pageFrom(items, { cursor }, order) {
  const [sorted, end] = [order ? items.toSorted(order) : items, (Number(cursor) || 0) + PAGE_SIZE];
  return { items: sorted.slice(end - PAGE_SIZE, end), next: end < items.length && end, total: items.length };
}

/** A filter that was left empty passes everything. Letter case does not matter. */
export const passes = (wanted, ...names) =>
  !wanted || names.some((name) => name?.toLowerCase() === wanted.toLowerCase());

function filterForm({ view, filters = ["job", "device", "cause"], states, sorts, isPresent }, causes, query) {
  const named = (name) =>
    name === "cause" && causes
      ? choice("Cause", name, { "": "Any", ...inWords(causes) }, query.cause)
      : field(words(name), { name, value: query[name], autocomplete: "off" });
  const fields = [
    filters.map(named),
    states && choice("State", "state", { "": "Any", ...inWords(states) }, query.state),
    !isPresent && rangeFields(query),
    Object.keys(sorts).length > 1 && choice("Sort by", "sort", sorts, query.sort),
  ];
  const buttons = [h("button.primary", "Apply"), isFiltered(query) && h("a", { href: address(view) }, "Clear")];
  return h(
    "details.filters",
    // On a phone the form would fill the screen, and push the list out of sight.
    { open: isFiltered(query) || matchMedia("(width > 40rem)").matches },
    h("summary", "Filter and sort"),
    form(fields, buttons, (values) => go(address(view, null, { ...values, hours: !values.from && query.hours }))),
  );
}

const isFiltered = (query) => FILTERS.some((name) => query[name]);

const pager = (view, query, page) =>
  h(
    "div.row.spread.pager",
    h("span.muted.small", page.total != null && `${number(page.items.length)} of ${number(page.total)}`),
    h(
      "div.row",
      query.cursor && h("a", { href: address(view, null, { ...query, cursor: null }) }, "First page"),
      page.next && h("a", { href: address(view, null, { ...query, cursor: page.next }) }, "Next page"),
    ),
  );

/** The form and rows of a report on the present. A row that names no device concerns them all. */
export function byDevice(view, rows, query, draw) {
  const devicesOf = (row) => [row.device, row.peer_device, ...(row.devices ?? [])].filter(Boolean);
  const wanted = rows.filter((row) => !devicesOf(row).length || passes(query.device, ...devicesOf(row)));
  return [
    h("section.card", filterForm({ view, filters: ["device"], sorts: {}, isPresent: true }, null, query)),
    wanted.length ? draw(wanted) : h("section.card", emptyState("Nothing matches", "Names must be whole.")),
  ];
}

/**
 * `fetch(query)` gives {page, causes, period, ...}, and `draw` and `beside` take that. Without `causes`, one is typed.
 * The first of `sorts` is the default. `usual` says what is shown without a period.
 */
export function listView(list) {
  const { view, title, about, sorts, fetch, draw, nothing, action, beside, usual } = list;
  function results(data, query) {
    if (data.page.items.length) return [draw(data), pager(view, query, data.page)];
    const isNarrowed = isFiltered(query) || query.cursor;
    return h("section.card", isNarrowed ? emptyState("Nothing matches", "Names must be whole.") : nothing(data));
  }
  return {
    title,
    load: (query) => orProblem(fetch({ ...query, sort: query.sort || Object.keys(sorts)[0] })),
    render: (data, query) => [
      h(
        "div.row.spread",
        heading(title, h("p.muted", about, data.period && ` ${data.period}.`)),
        h("div.row", rangeChoices(view, query, { usual }), action?.()),
      ),
      h("section.card", filterForm(list, data.causes, query), problemText(data.problem)),
      !data.problem && [results(data, query), beside?.(data)],
    ],
  };
}
