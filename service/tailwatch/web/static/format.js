// Numbers and times as people read them. A missing value is a dash, never zero.

export const MISSING = "–";

const known = (format) => (value) => (value == null ? MISSING : format(value));
const rounded = (value) =>
  value.toLocaleString(
    "en-US",
    Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 },
  );

function scaled(value, step, units) {
  let index = 0;
  while (index < units.length - 1 && value >= step ** (index + 1)) index += 1;
  return `${rounded(value / step ** index)}\u00a0${units[index]}`;
}

export const number = known(rounded);
export const ratio = known((value) => `${value.toFixed(2)}×`);
export const percent = known((share) => {
  if (share > 0 && share < 0.01) return "<1%";
  return share > 0.99 && share < 1 ? ">99%" : `${Math.round(100 * share)}%`;
});
export const size = known((bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]));
export const microseconds = known((value) => scaled(value, 1000, ["µs", "ms", "s"]));
export const gbps = known((value) => `${rounded(value)} Gb/s`);

// Costs read exactly as Python's wording.py writes them.
const halvesUp = (value, places) => Math.floor(value * 10 ** places + 0.5) / 10 ** places;

export const gpuHours = known((seconds) => {
  const hours = seconds / 3600;
  const shown = halvesUp(hours, hours >= 100 ? 0 : hours >= 10 ? 1 : 2);
  return `${hours > 0 && !shown ? "<0.01" : shown.toLocaleString("en-US")} GPU-hours`;
});

let price = {};
export const setPrice = (given) => (price = given);

/** GPU time as money. Empty without a price. */
export function worth(seconds) {
  if (price.gpu_hour_price == null || seconds == null) return "";
  const amount = halvesUp((seconds / 3600) * price.gpu_hour_price, 2);
  return `${amount.toLocaleString("en-US", { minimumFractionDigits: 2 })} ${price.currency}`;
}

export const cost = (seconds) => (worth(seconds) ? `${gpuHours(seconds)} (${worth(seconds)})` : gpuHours(seconds));

export const moment = known((time) => new Date(time).toISOString().slice(0, 19).replace("T", " "));

export const duration = known((seconds) => {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
});

export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;

export function period(start, end) {
  if (!end) return `Since ${moment(start)} UTC`;
  const [from, to] = [moment(start), moment(end)];
  return `${from} to ${from.slice(0, 10) === to.slice(0, 10) ? to.slice(11) : to} UTC`;
}

export const counted = (count, noun) => `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;

export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const words = (name) =>
  capitalised(
    name
      .replaceAll("_", " ")
      .replace(/\b(pfc|ecmp|ecn|gpu|mtu|xid|fec|nccl|nic|crc|ber|cnp|rx|tx)(?=s?\b)/g, (word) => word.toUpperCase()),
  );

/** Notes begin with a cause's id and a colon. */
export const withCauseInWords = (note) => capitalised(note.replace(/^\w+(?=:)/, words));

/** What inference servers' histograms measure. */
export const MEASURES = {
  inter_token: "time between tokens",
  per_token: "time per output token",
  first_token: "time to first token",
  request: "request time",
  queue: "time in the queue",
};

/** Never "and 1 more". */
export const listed = (names, most = 3) =>
  names.length > most + 1 ? `${names.slice(0, most).join(", ")} and ${names.length - most} more` : names.join(", ");

export function place({ device, port, gpu, rank }) {
  const parts = [
    device,
    port,
    ...(port ? [] : [gpu != null && `GPU\u00a0${gpu}`, rank != null && `rank\u00a0${rank}`]),
  ];
  return parts.filter(Boolean).join(" ");
}
