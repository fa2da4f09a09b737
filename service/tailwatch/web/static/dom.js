// Building blocks. Everything is made from nodes and text, never from markup, so a name cannot become HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const ROWS_AT_FIRST = 25;

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

/** `h("p.muted", {title: "..."}, "text", node)`. The attributes may be left out, and so are empty children. */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return filled(document.createElement(tag), { class: classes.join(" ").trim() || null, ...attributes }, rest);
}

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);

export const fill = (element, ...children) => element.replaceChildren(...present(children));

export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);

export const heading = (title, ...below) => h("div.heading", h("h1", title), below);

export const card = (title, ...body) => h("section.card", h("h2", title), body);

export const linkedCard = (title, href, ...body) =>
  h(
    "section.card",
    h("div.row.spread", h("h2", title), h("a.small", { href, "aria-label": `See all: ${title}` }, "See all")),
    body,
  );

export const emptyState = (title, ...hints) =>
  h(
    "div.empty",
    h("strong", title),
    hints.map((hint) => h("p", ticked(hint))),
  );

/** Text of our own, whose `quoted` parts are commands. */
export const ticked = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

export const bullets = (lines) =>
  lines.length > 0 &&
  h(
    "ul",
    lines.map((line) => h("li", line)),
  );

export const listCard = (title, lines) => lines.length > 0 && card(title, bullets(lines));

/** A line would otherwise break inside "GPU-hours". */
const inWholeWords = (value) =>
  typeof value === "string" ? value.split(" ").map((word, index) => [index > 0 && " ", h("span.word", word)]) : value;

/** Each item is {label, value, note, tone}. */
export function figures(...items) {
  const figure = ({ label, value, note, tone = "" }) =>
    h("div.figure", h("dt", label), h(`dd.value.${tone}`, inWholeWords(value)), note && h("dd.note", note));
  return h("dl.figures", present(items).map(figure));
}

/** Each part is [share of the width, colour]. */
export function bar(parts, size = "") {
  const part = ([share, background]) => h("span", { style: { width: `${100 * share}%`, background } });
  return h(`div.bar.${size}`, { "aria-hidden": "true" }, parts.filter(([share]) => share > 0).map(part));
}

export const legend = (entries) =>
  h(
    "ul.legend",
    entries.map(([label, background]) => h("li", h("span.swatch", { style: { background } }), label)),
  );

/** Each column is [title, row => content, kind], where the kind is "number", "tight" or "wide". */
export function table(rows, ...wanted) {
  const columns = wanted.filter(Boolean);
  const cell = (row, [title, content, kind = ""]) =>
    h(`td.${kind}`, { "data-label": kind === "wide" ? null : title || null }, content(row));
  const lines = (some) =>
    some.map((row) =>
      h(
        "tr",
        columns.map((column) => cell(row, column)),
      ),
    );
  const head = h(
    "thead",
    h(
      "tr",
      columns.map(([title, , kind = ""]) => h(`th.${kind}`, { scope: "col" }, title)),
    ),
  );
  const body = h("tbody", lines(rows.slice(0, ROWS_AT_FIRST)));
  function showAll({ target }) {
    for (const line of lines(rows.slice(ROWS_AT_FIRST))) body.append(line);
    target.closest(".scroll").setAttribute("data-expanded", "");
    target.remove();
  }
  const more =
    rows.length > ROWS_AT_FIRST && h("button", { type: "button", onclick: showAll }, `Show all ${rows.length}`);
  return h("div.scroll", h("table.stacking", head, body), more);
}

/** The address of a view, or of one thing in it. */
export function address(view, id = null, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${view}${id == null ? "" : `/${encodeURIComponent(id)}`}${search && `?${search}`}`;
}
