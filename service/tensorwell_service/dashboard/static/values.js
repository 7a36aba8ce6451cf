// A tensor's statistics, histogram and slice.

import { $, define, element } from "./common.js";
import { count, number, plural, share } from "./format.js";
import { drawPicture } from "./picture.js";
import { bind, go, view } from "./view.js";

export function showValues({ metadata, values, slice, countedAt }) {
  $("values").hidden = !values;
  if (!values) return;
  const { stats, exact, histogram, histogram_of: binned } = values;
  const remarks = [`${exact ? "of all" : "estimated from"} ${count(stats.numel)}`];
  if (countedAt) remarks.push(`as of ${countedAt.toLocaleTimeString()}`);
  if (metadata.dtype.startsWith("complex")) remarks.push("by magnitude");
  $("basis").textContent = remarks.join(", ");
  $("exact").hidden = !countedAt && (exact || !values.can_be_exact);
  $("exact").textContent = countedAt ? "Back to live estimates" : "Count exactly";
  define($("stats"), (exact ? exactFigures : estimates)(stats, fillName(metadata.dtype, values)));
  drawHistogram(histogram, binned < stats.numel ? `from a sample of ${count(binned)}` : "");

  $("bad-index").textContent = slice.error ?? "";
  $("picture").hidden = $("extent").hidden = Boolean(slice.error);
  if (!slice.error) drawPicture(slice, metadata.dtype);
}

// The fill of `empty` is also a common value of the smallest dtypes.
function fillName(dtype, { has_white: hasWhite }) {
  if (dtype === "bool" || hasWhite) return null;
  return (
    { uint8: "never written, or 255", int8: "never written, or 127" }[dtype] ?? "never written"
  );
}

const exactFigures = (stats, fill) => ({
  min: number(stats.min),
  max: number(stats.max),
  mean: number(stats.mean),
  NaN: count(stats.nans),
  ...(fill && { [fill]: count(stats.unwritten) }),
});

// A sample only bounds the extremes, and cannot show that something is absent.
function estimates(stats, fill) {
  const marked = (sign, value) =>
    value === null ? "none seen" : sign + number(value).replace("≈ ", "");
  const amount = (part) => (part ? `about ${share(part, stats.numel)}` : "none seen");
  return {
    min: marked("≤ ", stats.min),
    max: marked("≥ ", stats.max),
    mean: marked("about ", stats.mean),
    NaN: amount(stats.nans),
    ...(fill && { [fill]: amount(stats.unwritten) }),
  };
}

function drawHistogram(histogram, remark) {
  $("histogram").hidden = $("histogram-ends").hidden = !histogram;
  if (!histogram) return;
  const { low, high, step, counts } = histogram;
  const tallest = Math.max(...counts);
  $("histogram").replaceChildren(
    ...counts.map((amount, bin) => {
      const start = number(Number(low) + bin * Number(step));
      const bar = element("i", { title: `${plural(amount, "element")} from ${start}` });
      bar.style.height = amount ? `max(${(100 * amount) / tallest}%, 2px)` : 0;
      return bar;
    }),
  );
  $("histogram-ends").replaceChildren(
    ...[number(low), remark, number(high)].map((text) => element("span", {}, text)),
  );
}

const showSlice = bind($("index"), "index");
$("slicing").onsubmit = (event) => {
  event.preventDefault();
  showSlice();
};
$("exact").onclick = () => go({ exact: view().exact ? "" : 1 });
