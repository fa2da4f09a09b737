// Forms, dialogs and the links that filter and page a list.

import { address, h } from "./dom.js";

const RANGE_HOURS = { "24 h": 24, "7 days": 168, "30 days": 720 };

export const field = (label, attributes, hint) =>
  h("label", label, h("input", attributes), hint && h("span.muted.small", hint));

/** Ask the page to load its view again. */
export const reload = () => window.dispatchEvent(new Event("reload"));

/** `submit` gets the fields' values. What it throws is shown in the form. */
export function form(fields, buttons, submit) {
  const problem = h("p.problem", { role: "alert" });
  let busy = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    busy = true;
    try {
      problem.textContent = "";
      await submit(Object.fromEntries(new FormData(event.target)));
    } catch (error) {
      problem.textContent = error.message;
    } finally {
      busy = false;
    }
  }
  return h("form", { onsubmit }, fields, problem, h("div.row", buttons));
}

export function ask(title, action, fields, submit) {
  const buttons = [
    h("button.primary", action),
    h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
  ];
  const body = form([h("h2", title), fields], buttons, async (values) => {
    await submit(values);
    dialog.close();
    reload();
  });
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, body);
  document.body.append(dialog);
  dialog.showModal();
}

export function choices(label, options) {
  const link = ([text, href, current]) => h("a", { href, "aria-current": current && "true" }, text);
  return h("div.row.choices", { role: "group", "aria-label": label }, options.map(link));
}

/** The `from` and `to` of a view's address. `hours` reaches back from now. */
export function rangeOf(query) {
  const back = Number(query.hours) > 0 && new Date(Date.now() - query.hours * 3600e3).toISOString();
  return { from: back || query.from, to: query.to };
}

export const rangeChoices = (view, query) =>
  choices("Time range", [
    ...Object.entries(RANGE_HOURS).map(([text, hours]) => [
      text,
      address(view, null, { hours }),
      Number(query.hours) === hours,
    ]),
    ["All", address(view), !query.hours && !query.from && !query.to],
  ]);

export const pager = (view, query, page) =>
  Boolean(page.next || query.cursor) &&
  h(
    "div.row.spread",
    query.cursor ? h("a", { href: address(view, null, { ...query, cursor: null }) }, "Newest") : h("span"),
    page.next && h("a", { href: address(view, null, { ...query, cursor: page.next }) }, "Older"),
  );
