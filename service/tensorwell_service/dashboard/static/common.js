// What both pages share. Text only ever enters them as text nodes, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function define(list, facts) {
  list.replaceChildren(
    ...Object.entries(facts).map(([term, value]) =>
      element("div", {}, element("dt", {}, term), element("dd", {}, String(value))),
    ),
  );
}

// Cells from `firstNumber` on are set to the right.
export function row(cells, firstNumber) {
  const cell = (content, at) =>
    element("td", { className: at >= firstNumber ? "number" : "" }, content);
  return element("tr", {}, ...cells.map(cell));
}

// The table in a part of the page, which is hidden while it has no rows.
export function showRows(part, rows) {
  part.hidden = !rows.length;
  part.querySelector("tbody").replaceChildren(...rows);
}

// A line under the row's last cell shows a fraction.
export function withShare(node, fraction) {
  node.lastChild.classList.add("share");
  node.lastChild.style.setProperty("--share", Math.min(fraction, 1));
  return node;
}

export const verbatim = (text) => element("span", { className: "name" }, text);

export const token = {
  get: () => sessionStorage.getItem("token") ?? "",
  // As it is pasted: perhaps with spaces around it, or with the header's first word.
  set: (text) => sessionStorage.setItem("token", text.trim().replace(/^bearer\s+/i, "")),
  headers: () => (token.get() ? { authorization: `Bearer ${printable(token.get())}` } : {}),
};

// A header cannot hold every character. No real token has these, so the service just refuses it.
const printable = (text) => text.replace(/[^!-~]/g, " ");

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// Paths are relative, so that the pages also work under a proxy's prefix.
export async function get(path, query = {}, signal = undefined) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, {
    headers: token.headers(),
    cache: "no-store",
    signal,
  });
  const text = await response.text();
  if (!response.headers.get("content-type")?.includes("json")) {
    throw new Error(`the answer was ${response.status}`);
  }
  const answer = JSON.parse(text, exactIntegers);
  if (!response.ok) throw new Refusal(response.status, answer.detail);
  return answer;
}

function exactIntegers(key, value, context) {
  const isLarge = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return isLarge && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

// Only a browser that can read large integers exactly has made any, and it can also write them.
export const asJson = (document, indent) =>
  JSON.stringify(
    document,
    (key, value) => (typeof value === "bigint" ? JSON.rawJSON(`${value}`) : value),
    indent,
  );
