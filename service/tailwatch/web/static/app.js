// Shows the view that the address names, and keeps it up to date.

import { acceptance } from "./acceptance.js";
import { alertList, oneAlert } from "./alerts.js";
import { forgetToken, keepToken, storedToken } from "./api.js";
import { discardCharts } from "./charts.js";
import { audit, bottleneck, coverage } from "./checks.js";
import { field, form, reload } from "./controls.js";
import { fill, h, ticked } from "./dom.js";
import { moment } from "./format.js";
import { overview } from "./overview.js";
import { incidentList, oneIncident, oneVerdict, verdictList } from "./results.js";

const REFRESH_MS = 10_000;
const FOCUSABLE = "a, button, summary, select, [tabindex]";
const LISTS = new Map(
  Object.entries({
    "": overview,
    incidents: incidentList,
    regressions: verdictList,
    alerts: alertList,
    coverage,
    audit,
    bottleneck,
    acceptance,
  }),
);
const DETAILS = new Map(Object.entries({ incidents: oneIncident, regressions: oneVerdict, alerts: oneAlert }));

const [main, notice, signOut] = ["view", "notice", "sign-out"].map((id) => document.getElementById(id));
let latestRequest = 0;
let timer;
// What is on the page, and when it was loaded.
let shown = {};

function route() {
  const [, name, id, search] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  return { name, id, view: (id ? DETAILS : LISTS).get(name), query: Object.fromEntries(new URLSearchParams(search)) };
}

const message = (title, ...body) => h("section.card.alone", h("h1", title), body);

function tokenForm() {
  const fields = [
    storedToken() && h("p.problem", { role: "alert" }, "That token was not accepted."),
    field("Token", { name: "token", type: "password", required: true, autocomplete: "current-password" }),
    h("label.inline", h("input", { name: "remember", type: "checkbox" }), "Remember it in this browser"),
  ];
  const hint = h(
    "p.muted",
    ticked("The read token shows everything. `TAILWATCH_TOKEN` may also acknowledge and silence."),
  );
  return message(
    "This Tailwatch needs a token",
    hint,
    form(fields, h("button.primary", "Open"), ({ token, remember }) => {
      keepToken(token.trim(), Boolean(remember));
      navigate();
    }),
  );
}

function failure(error) {
  if (error.status === 401 || (error.status === 403 && storedToken())) return tokenForm();
  if (error.status === 404)
    return message(
      "Not found",
      h("p.muted", "Later data may have withdrawn it, or joined it to another."),
      h("a", { href: "#/" }, "Go to the overview"),
    );
  return message(
    "This view could not be loaded",
    h("p.problem", error.message),
    h("div", h("button", { type: "button", onclick: reload }, "Try again")),
  );
}

function replaceView(content) {
  discardCharts(main);
  fill(main, content);
}

/** A refresh keeps the keyboard's place, and whatever was unfolded or chosen. */
function replaceInPlace(content) {
  const all = (selector) => [...main.querySelectorAll(selector)];
  const focused = all(FOCUSABLE).indexOf(document.activeElement);
  const [unfolded, chosen] = [all("details").map((one) => one.open), all("select").map((one) => one.value)];
  replaceView(content);
  all("details").forEach((one, index) => (one.open = unfolded[index] ?? false));
  all("select").forEach((one, index) => {
    if (![...one.options].some((option) => option.value === chosen[index])) return;
    one.value = chosen[index];
    one.dispatchEvent(new Event("change"));
  });
  all(FOCUSABLE)[focused]?.focus({ preventScroll: true });
}

async function show() {
  const request = ++latestRequest;
  const { view, id, query } = route();
  const again = shown.hash === location.hash;
  clearTimeout(timer);
  try {
    if (!view) throw Object.assign(new Error(), { status: 404 });
    const data = await view.load(query, decodeURIComponent(id));
    if (request !== latestRequest) return false;
    const gist = JSON.stringify(data);
    if (!again || gist !== shown.gist) (again ? replaceInPlace : replaceView)(view.render(data, query));
    shown = { hash: location.hash, gist, time: new Date() };
    notice.hidden = true;
    if (view.refreshes?.(data)) timer = setTimeout(refresh, REFRESH_MS);
  } catch (error) {
    if (request !== latestRequest) return false;
    const passing = error.status === 0 || error.status >= 500;
    notice.hidden = !(again && passing);
    if (notice.hidden) {
      shown = {};
      replaceView(failure(error));
    } else notice.textContent = `${error.message} This is how things stood at ${moment(shown.time)} UTC.`;
    if (passing) timer = setTimeout(refresh, REFRESH_MS);
  }
  main.removeAttribute("aria-busy");
  signOut.hidden = !storedToken();
  return true;
}

function refresh() {
  const inUse = document.querySelector("dialog, [data-expanded], [data-zoomed]") || !getSelection().isCollapsed;
  if (document.hidden || inUse) timer = setTimeout(refresh, 1000);
  else show();
}

async function navigate({ isFirst = false } = {}) {
  const { name, view } = route();
  document.title = view ? `${view.title} · Tailwatch` : "Tailwatch";
  for (const link of document.querySelectorAll("header nav a"))
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  main.setAttribute("aria-busy", "true");
  if (!(await show())) return;
  scrollTo(0, 0);
  (main.querySelector("input[type=password]") ?? (isFirst ? null : main))?.focus({ preventScroll: true });
}

signOut.addEventListener("click", () => {
  forgetToken();
  navigate();
});
document.getElementById("skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", () => navigate());
addEventListener("reload", show);
navigate({ isFirst: true });
