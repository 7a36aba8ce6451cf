// The name that is open: its facts, and then a part for whatever its kind has to show.

import { $, Refusal, asJson, define, get, row, showRows, verbatim } from "./common.js";
import { bytes, count, tuple } from "./format.js";
import { Panel } from "./panel.js";
import { showValues } from "./values.js";
import { link, opening, view } from "./view.js";

export const entry = new Panel(load, show);

let counted; // the answer with exact figures, which is kept while only the listing changes

async function load() {
  const { name, index, exact } = view();
  $("close").href = link(opening(""));
  if (!name) return { name };
  const asked = JSON.stringify([name, index, exact]);
  if (exact && counted?.asked === asked) return counted;
  const path = `v1/dashboard/preview/${encodeURIComponent(name)}`;
  try {
    const answer = { name, ...(await get(path, { index, exact: Boolean(exact) })) };
    counted = exact ? { ...answer, asked, countedAt: new Date() } : undefined;
    return counted ?? answer;
  } catch (error) {
    if (!(error instanceof Refusal) || error.status === 401) throw error;
    return { name, note: error.message };
  }
}

function show(answer) {
  const { name, kind, metadata, note = "" } = answer;
  const isAnother = name !== $("title").textContent;
  $("entry").hidden = !name;
  $("title").textContent = name;
  $("note").textContent = note;
  define($("layout"), metadata ? facts(answer) : {});
  showText($("attrs"), Object.keys(metadata?.attrs ?? {}).length && asJson(metadata.attrs, 2));
  showText($("first"), answer.first?.join("\n"));
  $("first").firstChild.textContent = kind === "records" ? "First records" : "First elements";
  showGroup(answer);
  showTable(answer);
  showValues(answer);
  // A group is opened to list its members, which a narrow screen must not scroll away from.
  if (name && isAnother && metadata?.role !== "group")
    $("title").scrollIntoView({ block: "nearest" });
}

function showText(section, text) {
  section.hidden = !text;
  section.querySelector("pre").textContent = text || "";
}

function showGroup({ history = [], state = [] }) {
  const versions = history.map(({ version, attrs, size }) =>
    row([version, verbatim(attrs), bytes(size)], 2),
  );
  showRows($("history"), versions.length > 1 ? versions : []);
  showRows(
    $("state"),
    state.map((cells) => row(cells.map(verbatim))),
  );
}

function showTable({ fill, fields = [], readers = [] }) {
  const field = ([key, dtype, shape]) => row([verbatim(key), `${tuple(shape)} ${dtype}`]);
  const reader = ([name, ...rows]) => row([verbatim(name), ...rows.map(count)], 1);
  showRows($("fields"), fields.map(field));
  showRows($("readers"), readers.map(reader));
  $("fill").hidden = !fill;
  if (!fill) return;
  const { length, rows, added } = fill;
  const summary = `${count(length)} of ${count(rows)} held, ${count(added)} ever added`;
  $("fill").querySelector("small").textContent = summary;
  const bar = $("fill").querySelector("i");
  bar.hidden = !length;
  bar.style.width = `${(100 * length) / rows}%`;
}

function facts({ kind, metadata, length, when_full: whenFull }) {
  const { role, device, version, seed, expires } = metadata;
  const layout = kind === "tensor" && {
    ...(role !== "tensor" && { role }),
    shape: tuple(metadata.shape),
    strides: tuple(metadata.strides),
    offset: metadata.offset,
    dtype: metadata.dtype,
    size: bytes(metadata.nbytes),
    state: metadata.state,
    dynamism: metadata.dynamism,
  };
  return {
    ...(layout || { kind }),
    ...(length !== undefined && { length: count(length) }),
    ...(whenFull && { "when full": whenFull }),
    storage: bytes(metadata.capacity),
    device,
    version,
    ...(seed !== null && { seed }),
    ...(expires && { expires: new Date(expires * 1000).toLocaleString() }),
  };
}
