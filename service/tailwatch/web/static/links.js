// Names that lead to their own view. A saved report has no service behind it, so there they are plain text.

import { address, h } from "./dom.js";
import { place } from "./format.js";

const isSaved = Boolean(document.getElementById("report"));

export const linkTo = (href, text) => (isSaved ? text : h("a", { href }, text));

export const jobLink = (job) => linkTo(address("jobs", job), job);

export const placeLink = (one, text = place(one)) =>
  one.device ? linkTo(address("devices", one.device, { port: one.port }), text) : text;

export const deviceLink = (device) => placeLink({ device });

export function linkList(names, link, most = 3) {
  const shown = names.length > most + 1 ? most : names.length;
  const links = names.slice(0, shown).map((name, index) => [index > 0 && ", ", link(name)]);
  return [links, names.length > shown && ` and ${names.length - shown} more`];
}
