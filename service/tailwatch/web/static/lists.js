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

const noMatch = () => emptyState("Nothing matches", "Names must be whole.");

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

const devicesOf = (row) => [row.device, row.peer_device, ...(row.devices ?? [])].filter(Boolean);
const byDevice = (a, b) => (devicesOf(a)[0] ?? "").localeCompare(devicesOf(b)[0] ?? "", "en", { numeric: true });

/** A report on the present, narrowed to the address's job. One that is not known leaves it whole, and says so. */
export async function presentReport(view, { job }) {
  const report = await orProblem(get(view, { job }));
  return report.problem ? { ...(await get(view)), ...report } : report;
}

/** The form and rows of such a report. A row that names no device concerns them all. */
export function presentList({ view, rows, problem, causeOf, draw, nothing }, query) {
  if (!rows.length && !isFiltered(query)) return nothing;
  const wanted = rows.filter(
    (row) => passes(query.cause, causeOf(row)) && (!devicesOf(row).length || passes(query.device, ...devicesOf(row))),
  );
  const page = pageFrom(wanted, query, query.sort === "device" && byDevice);
  const list = { view, sorts: { cause: "Cause", device: "Device" }, isPresent: true };
  return [
    h("section.card", filterForm(list, [...new Set(rows.map(causeOf))], query), problemText(problem)),
    !problem && (page.items.length ? [draw(page.items), pager(view, query, page)] : h("section.card", noMatch())),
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
    return h("section.card", isNarrowed ? noMatch() : nothing(data));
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
