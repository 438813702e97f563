const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const SIZES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export const number = (n) => plain.format(n);
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${Math.round(whole ? (100 * part) / whole : 0)}%`;

// As a shell would take it, so that one can tell where each argument ends.
export const command = (words) =>
  words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`)).join(" ");

export function amount(resource, n = 0) {
  if (resource !== "memory") return number(n);
  const power = Math.min(SIZES.length - 1, Math.floor(Math.log2(Math.max(1, n)) / 10));
  return `${number(Math.round((10 * n) / 1024 ** power) / 10)} ${SIZES[power]}`;
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const pair = (large, unit, small, next) => `${large} ${unit}` + (small ? ` ${small} ${next}` : "");
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return pair(Math.floor(whole / 60), "min", whole % 60, "s");
  if (whole < 86400) return pair(Math.floor(whole / 3600), "h", Math.floor(whole / 60) % 60, "min");
  return pair(Math.floor(whole / 86400), "d", Math.floor(whole / 3600) % 24, "h");
}

export const ago = (seconds) => (seconds < 0.5 ? "now" : `${duration(seconds)} ago`);
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + ".";
