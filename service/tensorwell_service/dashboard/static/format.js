// Numbers for people.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

export function bytes(amount) {
  const power = Math.max(Math.floor(Math.log2(Number(amount)) / 10), 0);
  return `${Number((Number(amount) / 1024 ** power).toFixed(1))} ${UNITS[power]}`;
}

export const count = (amount) => amount.toLocaleString("en");

export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const tuple = (sizes) => `(${sizes.join(", ")}${sizes.length === 1 ? "," : ""})`;

// Integers are exact, and so are the strings "nan", "inf" and "-inf".
export function number(value, digits = 4) {
  if (value === null) return "–";
  if (typeof value !== "number" || Number.isSafeInteger(value)) return String(value);
  const isPlain = Math.abs(value) >= 1e-4 && Math.abs(value) < 1e9;
  return isPlain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 1);
}

// Never rounded to none or all, which would mean something else.
export function share(part, whole) {
  const percent = (100 * part) / whole;
  if (percent > 0 && percent < 0.1) return "<0.1%";
  return percent > 99.9 && percent < 100 ? ">99.9%" : `${Number(percent.toFixed(1))}%`;
}
