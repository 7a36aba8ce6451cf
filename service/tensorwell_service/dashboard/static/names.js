// The names: as a tree of prefixes with their totals, or as a flat list of one kind or of matches.

import { $, element, get, row, withShare } from "./common.js";
import { bytes, count, plural, tuple } from "./format.js";
import { showCounts } from "./overview.js";
import { Panel } from "./panel.js";
import { bind, go, link, listing, opening, view } from "./view.js";

const PAGE_LENGTH = 15;
const TYPING_MS = 200;
const TABS = { "": "Tree", tensor: "Tensors", group: "Groups", table: "Tables" };

export const names = new Panel(async () => {
  const shown = view();
  const { kind, prefix, search, order } = shown;
  const page = Math.max(Number.parseInt(shown.page) || 1, 1);
  const query = { kind, prefix, search: search.trim(), order, page, limit: PAGE_LENGTH };
  try {
    return { ...(await get("v1/dashboard/names", query)), shown };
  } catch (error) {
    if (error.status !== 403) throw error;
    const total = { tensors: 0, entries: 0 };
    return { items: [], total, page: 1, prefix, shown, refusal: error.message };
  }
}, show);

function show({ items, total, page, prefix, counts, shown, refusal }) {
  if (counts) showCounts({ counts });
  const focused = $("listing").contains(document.activeElement) && document.activeElement;
  const isTree = !shown.kind && !shown.search.trim();
  showTabs(shown);
  showPath(isTree ? prefix : null);
  const amount = isTree
    ? total.tensors && plural(total.tensors, "tensor")
    : plural(total.entries, ...(shown.search ? ["match", "matches"] : [shown.kind]));
  $("total").textContent = amount ? `${amount} · ${size(total)}` : size(total);
  for (const [order, direction] of [
    ["name", "ascending"],
    ["size", "descending"],
  ]) {
    $(`by-${order}`).href = link({ order, page: 1 });
    $(`by-${order}`).parentElement.ariaSort = order === shown.order ? direction : null;
  }
  const hidden = isTree ? prefix.lastIndexOf("/") + 1 : 0;
  $("names").replaceChildren(...items.map((item) => line(item, hidden, total, shown)));
  const nothing = shown.search ? "No name has this in it." : `No ${shown.kind || "name"}s here.`;
  $("no-names").textContent = items.length ? "" : (refusal ?? nothing);
  showPager(page, Math.ceil(total.entries / PAGE_LENGTH));
  if (focused && !focused.isConnected) refocus(focused);
}

function showTabs({ kind: current, search }) {
  $("tabs").replaceChildren(
    ...Object.entries(TABS).map(([kind, title]) => {
      const href = link(listing({ kind, search: kind ? search : "" }));
      return element("a", { id: title.toLowerCase(), href, ariaCurrent: kind === current }, title);
    }),
  );
}

function showPath(prefix) {
  const parts = prefix?.match(/[^/]*\/|[^/]+/g) ?? [];
  const step = (text, depth) =>
    element("a", { href: link(listing({ prefix: parts.slice(0, depth).join("") })) }, text);
  $("path").replaceChildren(...(prefix === null ? [] : ["All names / ", ...parts].map(step)));
}

function line(item, hidden, total, shown) {
  const isBranch = ["prefix", "group"].includes(item.kind);
  const changes = {
    ...(isBranch && listing({ prefix: item.kind === "group" ? `${item.name}/` : item.name })),
    ...(item.kind !== "prefix" && opening(item.name)),
  };
  const className = isBranch ? "name branch" : "name";
  const anchor = element("a", { className, href: link(changes) }, item.name.slice(hidden));
  const limit = item.limit === null ? "" : ` · limit ${bytes(item.limit)}`;
  const node = row([anchor, contents(item) + limit, size(item)], 2);
  withShare(node, item.held / (total.held || 1));
  node.classList.toggle("selected", item.name === shown.name);
  node.onclick = ({ target }) => target === anchor || anchor.click();
  return node;
}

function contents({ kind, tensors, records, is_state: isState, length, shape, dtype }) {
  if (kind === "prefix") return tensors ? plural(tensors, "tensor") : "prefix";
  if (isState) return `state with ${plural(tensors, "array")}`;
  if (kind === "group") return `group of ${count(tensors + (records ?? 0))}`;
  if (length === undefined) return shape ? `${tuple(shape)} ${dtype}` : kind;
  return kind === "table" ? `table of ${plural(length, "row")}` : plural(length, "record");
}

function size({ held, disk, cluster }) {
  const parts = [held && bytes(held), disk && `${bytes(disk)} on disk`];
  parts.push(cluster && `${bytes(cluster)} in the cluster`);
  return parts.filter(Boolean).join(", ") || "0 B";
}

// Its links stay where they are even at an end, so that the keyboard keeps its place.
function showPager(page, pages) {
  $("pager").hidden = pages <= 1;
  for (const [id, target] of [
    ["previous", page - 1],
    ["next", page + 1],
  ]) {
    const exists = target >= 1 && target <= pages;
    Object.assign($(id), { href: link({ page: exists ? target : page }), ariaDisabled: !exists });
  }
  if (document.activeElement !== $("page")) $("page").value = page;
  $("page").max = pages;
  $("pages").textContent = `of ${count(pages)}`;
}

// The link that took its place, or else the first name.
function refocus(gone) {
  const links = [...$("listing").querySelectorAll("a")];
  const heir = links.find((anchor) => anchor.textContent === gone.textContent);
  (heir ?? $("names").querySelector("a"))?.focus({ preventScroll: true });
}

const search = bind($("search"), "search");
let typing;
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => search({ page: 1 }, { replace: Boolean(view().search) }), TYPING_MS);
};
$("pager").onsubmit = (event) => {
  event.preventDefault();
  go({ page: $("page").value });
};
