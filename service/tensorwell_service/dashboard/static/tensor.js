// One tensor: its layout, statistics and histogram.

import { $, Refusal, element, get } from "./common.js";
import { bytes, count, number, plural, share, tuple } from "./format.js";
import { drawMap } from "./heatmap.js";
import { Panel } from "./panel.js";

export function tensorPanel(selected, reload) {
  let slice = { name: null, index: "" };
  const panel = new Panel(() => {
    if (slice.name !== selected()) {
      slice = { name: selected(), index: "" };
      $("index").value = "";
    }
    return load(slice);
  }, show);
  $("slicing").onsubmit = (event) => {
    event.preventDefault();
    slice = { ...slice, index: $("index").value };
    reload();
  };
  return panel;
}

async function load({ name, index }) {
  if (!name) return { note: "Choose a tensor to look inside it." };
  const found = { name };
  const path = encodeURIComponent(name);
  const preview = (query) => get(`v1/dashboard/preview/${path}`, query);
  try {
    found.tensor = await get(`v1/tensors/${path}`);
    found.preview = await preview({ index }).catch((error) => {
      if (!index || error.status !== 400) throw error;
      found.badIndex = error.message;
      return preview({});
    });
  } catch (error) {
    if (!(error instanceof Refusal) || error.status === 401) throw error;
    found.note = error.message;
  }
  return found;
}

function show({ name = "", tensor, preview, note = "", badIndex = "" }) {
  $("title").textContent = name;
  $("note").textContent = note;
  $("bad-index").textContent = badIndex;
  $("values").hidden = !preview?.stats.numel;
  define($("layout"), tensor ? layoutOf(tensor) : {});
  if ($("values").hidden) return;
  const { stats, sampled, histogram, map } = preview;
  const amount = (part) => (sampled ? share(part, stats.numel) : count(part));
  const remarks = [
    sampled ? `from a sample of ${count(stats.numel)}` : `of all ${count(stats.numel)}`,
  ];
  if (tensor.dtype.startsWith("complex")) remarks.push("by magnitude");
  $("basis").textContent = remarks.join(", ");
  define($("stats"), {
    min: number(stats.min),
    max: number(stats.max),
    mean: number(stats.mean),
    NaN: amount(stats.nans),
    "never written": tensor.dtype === "bool" ? "–" : amount(stats.unwritten),
  });
  drawHistogram(histogram);
  $("index").placeholder = map.index;
  drawMap(map);
}

function layoutOf(tensor) {
  const facts = {
    shape: tuple(tensor.shape),
    strides: tuple(tensor.strides),
    offset: tensor.offset,
    dtype: tensor.dtype,
    size: bytes(tensor.nbytes),
    storage: bytes(tensor.capacity),
    device: tensor.device,
    state: tensor.state,
    dynamism: tensor.dynamism,
    version: tensor.version,
  };
  if (tensor.role !== "tensor") facts.role = tensor.role;
  if (tensor.seed !== null) facts.seed = tensor.seed;
  if (tensor.expires) facts.expires = new Date(tensor.expires * 1000).toLocaleString();
  return facts;
}

function define(list, facts) {
  list.replaceChildren(
    ...Object.entries(facts).map(([term, value]) =>
      element("div", {}, element("dt", {}, term), element("dd", {}, String(value))),
    ),
  );
}

function drawHistogram(histogram) {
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
    ...[low, high].map((end) => element("span", {}, number(end))),
  );
}
