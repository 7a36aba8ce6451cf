// A slice as a heat map or an image. What is not an ordinary number gets a colour of its own.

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

const isFinite = (value) => value !== null && typeof value !== "string";

let drawn; // the slice on the canvas
let pointer; // where it is pointed at, in fractions of its size

export function drawPicture(slice, dtype) {
  const { shape, rows, columns, cells } = (drawn = slice);
  const isThinned = rows.length < shape[0] || columns.length < shape[1];
  const shown = isThinned ? `, of which ${rows.length} × ${columns.length} are shown` : "";
  $("extent").textContent = `${count(shape[0])} × ${count(shape[1])}${shown}`;
  $("index").placeholder = position(":", ":");

  const all = cells.flat(2);
  const finite = all.filter(isFinite);
  const low = finite.reduce((one, other) => (other < one ? other : one), finite[0]);
  const high = finite.reduce((one, other) => (other > one ? other : one), finite[0]);
  $("map").className = slice.is_image ? "image" : "";
  $("map").ariaLabel = slice.is_image ? "The slice as an image" : "Heat map of the slice";
  const keys = [];
  if (slice.is_image) {
    const [black, white] = dtype === "uint8" ? [0, 255] : floatRange(low, high);
    drawImage(cells, black, white);
    keys.push(key("brightness", number(black), number(white)));
  } else {
    drawMap(cells, low, high);
    if (finite.length) keys.push(key("scale", number(low), number(high)));
  }
  if (all.includes(null)) keys.push(key("unwritten", "never written"));
  if (all.some((value) => typeof value === "string"))
    keys.push(key("not-finite", "NaN or infinite"));
  $("scale").replaceChildren(...keys);
  const ramp = `linear-gradient(to right, ${SCALE.map((stop) => `rgb(${stop})`)})`;
  $("scale").querySelector(".scale")?.style.setProperty("background", ramp);
  showReadout();
}

const key = (className, ...around) =>
  element("span", {}, ...around.toSpliced(-1, 0, element("i", { className })));

// Floats are from 0 to 1 by convention. Others have been normalised, and are stretched to fit.
const floatRange = (low, high) => (low < 0 || high > 1 ? [low, high] : [0, 1]);

function drawMap(cells, low, high) {
  const canvas = $("map");
  const width = Math.floor(WIDTH / cells[0].length);
  const height = Math.min(Math.floor(MAX_HEIGHT / cells.length), MAX_CELL_HEIGHT);
  canvas.width = width * cells[0].length;
  canvas.height = height * cells.length;
  const context = canvas.getContext("2d");
  const unwritten = context.createPattern(stripes(), "repeat");
  const notFinite = style("--not-finite");
  cells.forEach((line, y) =>
    line.forEach((value, x) => {
      if (isFinite(value)) context.fillStyle = colour(value, low, high);
      else context.fillStyle = value === null ? unwritten : notFinite;
      context.fillRect(x * width, y * height, width, height);
    }),
  );
}

function drawImage(cells, black, white) {
  const canvas = $("map");
  const image = new ImageData(cells[0].length, cells.length);
  const [unwritten, notFinite] = ["--unwritten", "--not-finite"].map((name) =>
    style(name)
      .match(/\w\w/g)
      .map((pair) => Number.parseInt(pair, 16)),
  );
  cells.flat().forEach((cell, at) => {
    const channels = Array.isArray(cell) ? cell : [cell, cell, cell];
    const odd = channels.includes(null) ? unwritten : notFinite;
    const [red, green, blue, alpha = 255] = channels.every(isFinite)
      ? channels.map((value) => 255 * fraction(value, black, white))
      : odd;
    image.data.set([red, green, blue, alpha], 4 * at);
  });
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.style.setProperty("--aspect", image.width / image.height);
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// An index into the whole tensor.
function position(row, column) {
  const { axes, at } = drawn;
  const drawnDims = { [axes.rows]: row, [axes.columns]: column, [axes.channels]: ":" };
  return at.map((first, dim) => drawnDims[dim] ?? first).join(", ");
}

function showReadout() {
  $("cell").value = "";
  if (!pointer) return;
  const y = Math.floor(pointer.y * drawn.rows.length);
  const x = Math.floor(pointer.x * drawn.columns.length);
  const cell = drawn.cells[y]?.[x];
  if (cell === undefined) return;
  const values = [cell]
    .flat()
    .map((value) => (value === null ? "never written" : number(value, 7)));
  $("cell").value = `[${position(drawn.rows[y], drawn.columns[x])}] ${values.join(", ")}`;
}

// From 0 at `low` to 1 at `high`.
function fraction(value, low, high) {
  const half = (amount) => Number(amount) / 2; // a whole range may overflow
  const span = half(high) - half(low);
  return span ? (half(value) - half(low)) / span : 0.5;
}

function colour(value, low, high) {
  const place = fraction(value, low, high) * (SCALE.length - 1);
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

$("map").onpointermove = $("map").onpointerdown = ({ offsetX, offsetY, target }) => {
  pointer = { x: offsetX / target.clientWidth, y: offsetY / target.clientHeight };
  showReadout();
};
// A finger leaves as soon as it has tapped.
$("map").onpointerleave = ({ pointerType }) => {
  if (pointerType !== "touch") pointer = undefined;
  showReadout();
};
