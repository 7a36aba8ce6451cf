// Numbers for people.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

// Rounded down, so that a store that is nearly full never reads as full.
export function bytes(amount) {
  const power = Math.max(Math.floor(Math.log2(Number(amount)) / 10), 0);
  return `${Math.floor((10 * Number(amount)) / 1024 ** power) / 10} ${UNITS[power]}`;
}

export const count = (amount) => amount.toLocaleString("en");

export const plural = (amount, noun, nouns = `${noun}s`) =>
  `${count(amount)} ${amount === 1 ? noun : nouns}`;

export const tuple = (sizes) => `(${sizes.join(", ")}${sizes.length === 1 ? "," : ""})`;

// What was rounded says so, and never gets zeros in place of whole digits. Integers are exact,
// and so are the strings "nan", "inf" and "-inf".
export function number(value, digits = 5) {
  if (value === null) return "–";
  if (typeof value !== "number" || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  const text =
    size >= 1e-4 && size < 1e15
      ? String(Number(value.toPrecision(Math.max(digits, Math.floor(Math.log10(size)) + 2))))
      : value.toExponential(digits - 1);
  return Number(text) === value ? text : `≈ ${text}`;
}

// Never rounded to none or all, which would mean something else.
export function share(part, whole) {
  const percent = (100 * part) / whole;
  if (percent > 0 && percent < 0.1) return "<0.1%";
  return percent > 99.9 && percent < 100 ? ">99.9%" : `${Number(percent.toFixed(1))}%`;
}
