// The name that is open: its facts, and then a part for whatever its kind has to show.

import { $, Refusal, asJson, define, get } from "./common.js";
import { bytes, tuple } from "./format.js";
import { Panel } from "./panel.js";
import { showValues } from "./values.js";
import { link, opening, view } from "./view.js";

export const entry = new Panel(load, show);

let counted; // the answer with exact figures, which is kept while only the listing changes

async function load() {
  const { name, index, exact } = view();
  $("close").href = link(opening(""));
  if (!name) return { name, note: "Choose a tensor to look inside it." };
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
  const { name, metadata, note = "" } = answer;
  const isAnother = name !== $("title").textContent;
  $("title").textContent = name;
  $("note").textContent = note;
  $("entry").classList.toggle("open", Boolean(name));
  define($("layout"), metadata ? facts(metadata) : {});
  showText($("attrs"), Object.keys(metadata?.attrs ?? {}).length && asJson(metadata.attrs, 2));
  showText($("first"), answer.first?.join("\n"));
  showValues(answer);
  // A group is opened to list its members, which a narrow screen must not scroll away from.
  if (name && isAnother && metadata?.role !== "group")
    $("title").scrollIntoView({ block: "nearest" });
}

function showText(section, text) {
  section.hidden = !text;
  section.querySelector("pre").textContent = text || "";
}

function facts(metadata) {
  const { role, device, version, seed, expires } = metadata;
  const layout = role !== "group" && {
    shape: tuple(metadata.shape),
    strides: tuple(metadata.strides),
    offset: metadata.offset,
    dtype: metadata.dtype,
    size: bytes(metadata.nbytes),
    state: metadata.state,
    dynamism: metadata.dynamism,
  };
  return {
    ...(role !== "tensor" && { role }),
    ...layout,
    storage: bytes(metadata.capacity),
    device,
    version,
    ...(seed !== null && { seed }),
    ...(expires && { expires: new Date(expires * 1000).toLocaleString() }),
  };
}
