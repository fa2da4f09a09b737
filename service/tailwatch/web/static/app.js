// Shows the view that the address names, keeps it up to date, and says so when it cannot.

import { acceptance } from "./acceptance.js";
import { alertList, oneAlert } from "./alerts.js";
import { forgetToken, get, keepToken, storedToken } from "./api.js";
import { discardCharts } from "./charts.js";
import { audit, bottleneck, coverage } from "./checks.js";
import { field, form, go, reload } from "./controls.js";
import { oneDevice } from "./devices.js";
import { address, fill, h, ticked } from "./dom.js";
import { experiments } from "./experiments.js";
import { capitalised, duration, moment, setPrice } from "./format.js";
import { goodput, goodputLists } from "./goodput.js";
import { jobList, oneJob } from "./jobs.js";
import { isInUse, keepingPlace } from "./keeping.js";
import { overview } from "./overview.js";
import { parts } from "./parts.js";
import { eventList, incidentList, oneIncident, oneVerdict, verdictList } from "./results.js";
import { search } from "./search.js";
import { silenceList } from "./silences.js";

const REFRESH_MS = 10_000;
// A costly view rests this many times as long as it took to load.
const REST = 10;
// An answer is late after this long, or after three times as long as the last one took.
const PATIENCE_MS = 5_000;
const LISTS = new Map(
  Object.entries({
    "": overview,
    jobs: jobList,
    incidents: incidentList,
    regressions: verdictList,
    alerts: alertList,
    silences: silenceList,
    events: eventList,
    parts,
    goodput,
    ...goodputLists,
    experiments,
    coverage,
    audit,
    bottleneck,
    acceptance,
    search,
  }),
);
const DETAILS = new Map(
  Object.entries({
    jobs: oneJob,
    devices: oneDevice,
    incidents: oneIncident,
    regressions: oneVerdict,
    alerts: oneAlert,
  }),
);

const [main, notice, signOut] = ["view", "notice", "sign-out"].map((id) => document.getElementById(id));
const [noticeText, noticeAge] = notice.children;
// What is on the page: its address, its data as text, when that was last true, and how long it took to load.
let shown = {};
// The latest request. It has `ended`, and then a `problem`, or newer data that is `held` back, or neither.
let request = {};

function route() {
  const [, name, id, search] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  const view = id ? (LISTS.get(`${name}/${id}`) ?? DETAILS.get(name)) : LISTS.get(name);
  return { name, id, view, query: Object.fromEntries(new URLSearchParams(search)) };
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
    ticked("The read token shows everything. `TAILWATCH_TOKEN` may also acknowledge, silence and give feedback."),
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
      h("p.muted", ticked(capitalised(error.message))),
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

/** A view may `settle` on a more exact address than the one that was asked for. */
async function load(own) {
  const { view, id, query } = route();
  if (!view) throw Object.assign(new Error("The page has no such view."), { status: 404 });
  const [data, price] = await Promise.all([view.load(query, decodeURIComponent(id)), get("price")]);
  const exact = own === request && view.settle?.(data, query);
  if (exact) {
    history.replaceState(null, "", exact);
    markPlace();
    return load(own);
  }
  setPrice(price);
  return { gist: JSON.stringify([data, price]), render: () => view.render(data, query) };
}

function draw({ gist, render }, { began, ended, byTimer }) {
  const again = shown.hash === location.hash;
  if (!again) replaceView(render());
  else if (gist !== shown.gist) keepingPlace(main, () => replaceView(render()), { follow: !byTimer });
  shown = { hash: location.hash, gist, time: ended, took: ended - began };
}

/** False if a later request has taken over. */
async function show({ byTimer = false } = {}) {
  const own = (request = { began: Date.now(), byTimer });
  try {
    const loaded = await load(own);
    if (own !== request) return false;
    own.ended = Date.now();
    if (byTimer && loaded.gist !== shown.gist && isInUse(main)) own.held = loaded;
    else draw(loaded, own);
    own.next = own.ended + Math.max(REFRESH_MS, REST * (own.ended - own.began));
  } catch (error) {
    if (own !== request) return false;
    own.ended = Date.now();
    if (error.status === 0 || error.status >= 500) own.next = own.ended + REFRESH_MS;
    if (own.next && shown.hash === location.hash) own.problem = error.message;
    else {
      shown = {};
      replaceView(failure(error));
    }
  }
  main.removeAttribute("aria-busy");
  signOut.hidden = !storedToken();
  tellAge();
  return true;
}

function whyStale() {
  if (!request.ended && Date.now() - request.began > Math.max(PATIENCE_MS, 3 * (shown.took ?? 0)))
    return "Tailwatch has not answered yet.";
  // While it tries again, the last reason stands.
  if (!request.ended) return request.byTimer && shown.whyStale;
  return request.problem ?? (request.held && "Updates wait while you select, type or zoom.");
}

function tellAge() {
  const [why, seconds] = [whyStale(), (Date.now() - shown.time) / 1000];
  const text = why ? `${why}${shown.time ? ` This is how things stood at ${moment(shown.time)} UTC` : ""}` : "";
  shown.whyStale = why;
  notice.hidden = !why;
  // A screen reader says it again whenever it is set.
  if (noticeText.textContent !== text) noticeText.textContent = text;
  noticeAge.textContent = why && shown.time ? `, ${duration(seconds)} ago.` : "";
  for (const age of main.querySelectorAll("[data-age]")) age.textContent = duration(Number(age.dataset.age) + seconds);
}

function everySecond() {
  if (request.held && !isInUse(main)) {
    draw(request.held, request);
    request.held = null;
  }
  if (Date.now() >= request.next && !document.hidden) show({ byTimer: true });
  tellAge();
}

function markPlace() {
  const { name, view } = route();
  document.title = view ? `${view.title} · Tailwatch` : "Tailwatch";
  for (const link of document.querySelectorAll("header nav a"))
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
}

async function navigate({ isFirst = false } = {}) {
  markPlace();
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
document.querySelector("header").addEventListener("click", ({ target }) => {
  if (target.closest("a")?.hash === location.hash) reload();
});
document.getElementById("search").addEventListener("submit", (event) => {
  event.preventDefault();
  go(address("search", null, { q: event.target.elements.q.value.trim() }));
});
addEventListener("hashchange", () => navigate());
addEventListener("reload", () => show());
setInterval(everySecond, 1000);
navigate({ isFirst: true });
