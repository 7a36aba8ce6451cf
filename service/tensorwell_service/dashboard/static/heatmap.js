// A slice as colours. What is not an ordinary number gets a colour that the scale never has.

import { $, element } from "./common.js";
import { count, number } from "./format.js";

const SCALE = [
  [22, 36, 94],
  [37, 98, 190],
  [39, 168, 155],
  [150, 214, 110],
  [250, 240, 140],
];
const WIDTH = 1280;
const MAX_HEIGHT = 520;
const MAX_CELL_HEIGHT = 128;

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

export function drawMap({ shape, rows, columns, cells }) {
  const isThinned = rows.length < shape[0] || columns.length < shape[1];
  const shown = isThinned ? `, of which ${rows.length} × ${columns.length} are shown` : "";
  $("extent").textContent = `${count(shape[0])} × ${count(shape[1])}${shown}`;

  const all = cells.flat();
  const finite = all.filter((value) => value !== null && typeof value !== "string");
  const low = finite.reduce((one, other) => (other < one ? other : one), finite[0]);
  const high = finite.reduce((one, other) => (other > one ? other : one), finite[0]);

  const canvas = $("map");
  const width = Math.floor(WIDTH / (columns.length || 1));
  const height = Math.min(Math.floor(MAX_HEIGHT / (rows.length || 1)), MAX_CELL_HEIGHT);
  canvas.width = width * columns.length;
  canvas.height = height * rows.length;
  canvas.hidden = !all.length;
  const context = canvas.getContext("2d");
  const unwritten = context.createPattern(stripes(), "repeat");
  const notFinite = style("--not-finite");
  cells.forEach((line, y) =>
    line.forEach((value, x) => {
      if (value === null) context.fillStyle = unwritten;
      else context.fillStyle = typeof value === "string" ? notFinite : colour(value, low, high);
      context.fillRect(x * width, y * height, width, height);
    }),
  );

  const key = (className, ...around) =>
    element("span", {}, ...around.toSpliced(-1, 0, element("i", { className })));
  const keys = [];
  if (finite.length) keys.push(key("scale", number(low), number(high)));
  if (all.includes(null)) keys.push(key("unwritten", "never written"));
  if (all.some((value) => typeof value === "string"))
    keys.push(key("not-finite", "NaN or infinite"));
  $("scale").replaceChildren(...keys);
  const ramp = `linear-gradient(to right, ${SCALE.map((stop) => `rgb(${stop})`)})`;
  $("scale").querySelector(".scale")?.style.setProperty("background", ramp);

  canvas.onpointerleave = () => ($("cell").value = "");
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const y = Math.floor((offsetY / canvas.clientHeight) * rows.length);
    const x = Math.floor((offsetX / canvas.clientWidth) * columns.length);
    const value = cells[y]?.[x];
    if (value === undefined) return;
    $("cell").value =
      `[${rows[y]}, ${columns[x]}] ${value === null ? "never written" : number(value, 7)}`;
  };
}

function colour(value, low, high) {
  const half = (amount) => Number(amount) / 2; // a whole range may overflow
  const span = half(high) - half(low);
  const place = (span ? (half(value) - half(low)) / span : 0.5) * (SCALE.length - 1);
  const below = Math.min(Math.floor(place), SCALE.length - 2);
  const mixed = SCALE[below].map(
    (part, at) => part + (SCALE[below + 1][at] - part) * (place - below),
  );
  return `rgb(${mixed.map(Math.round)})`;
}

// Stripes as well as colour, for those who tell few colours apart.
function stripes() {
  const tile = element("canvas", { width: 16, height: 16 });
  const context = tile.getContext("2d");
  context.fillStyle = style("--unwritten");
  context.fillRect(0, 0, 16, 16);
  context.strokeStyle = style("--unwritten-stripe");
  context.lineWidth = 3;
  context.stroke(new Path2D("M-4 4 4-4M0 16 16 0M12 20 20 12"));
  return tile;
}
