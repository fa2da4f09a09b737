// Forms, dialogs and the choice of a time range.

import { address, h } from "./dom.js";

const RANGE_HOURS = { "24 h": 24, "7 days": 168, "30 days": 720 };
const NAME_KEY = "tailwatch-name";

export const field = (label, attributes, hint) =>
  h("label", label, h("input", attributes), hint && h("span.muted.small", hint));

/** `options` maps each value to its text. A value that is not among them is still shown. */
export function choice(label, name, options, chosen) {
  const all = chosen && !Object.hasOwn(options, chosen) ? { ...options, [chosen]: chosen } : options;
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("label", label, h("select", { name }, Object.entries(all).map(option)));
}

export const problemText = (problem) => problem && h("p.problem", { role: "alert" }, problem);

export const remarkFields = () => [
  field("Your name", { name: "by", value: localStorage.getItem(NAME_KEY), maxlength: 200, autocomplete: "name" }),
  field("Comment", { name: "comment", maxlength: 2000, autocomplete: "off" }),
];

export function remark({ by, comment }) {
  localStorage.setItem(NAME_KEY, by);
  return { by: by || null, comment: comment || null };
}

/** A line for a shell, with a button that copies it. */
export function copyable(line) {
  const text = h("pre", line);
  function onclick({ target }) {
    // The newer clipboard interface is missing on a page that is served over plain HTTP.
    getSelection().selectAllChildren(text);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    target.textContent = "Copied";
  }
  const onblur = ({ target }) => (target.textContent = "Copy");
  return h("div.copyable", text, h("button", { type: "button", onclick, onblur }, "Copy"));
}

/** Ask the page to load its view again. */
export const reload = () => window.dispatchEvent(new Event("reload"));

export function go(target) {
  if (location.hash === target) reload();
  else location.hash = target;
}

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
    const warnings = (await submit(values))?.warnings ?? [];
    const close = h("button.primary", { type: "button", onclick: () => dialog.close() }, "Close");
    const notes = warnings.map((text) => h("p", { role: "alert" }, text));
    if (warnings.length) body.replaceChildren(h("h2", title), ...notes, h("div.row", close));
    else dialog.close();
    close.focus();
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

export const rangeFields = (query) =>
  Object.entries({ from: "From (UTC)", to: "To (UTC)" }).map(([name, label]) =>
    field(label, { name, value: query[name], placeholder: "date or time", autocomplete: "off" }),
  );

/** The rest of the address is kept. `usual` says what the view shows without a range. */
export function rangeChoices(view, query, { id = null, usual = "All" } = {}) {
  const over = (hours) => address(view, id, { ...query, from: null, to: null, cursor: null, hours });
  return choices("Time range", [
    ...Object.entries(RANGE_HOURS).map(([text, hours]) => [text, over(hours), Number(query.hours) === hours]),
    [usual, over(null), !query.hours && !query.from && !query.to],
  ]);
}
