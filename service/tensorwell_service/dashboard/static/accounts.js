// Who may take the memory, and who keeps the part of it that has no name.

import { $, element, get, row, showRows, verbatim, withShare } from "./common.js";
import { bytes, count, plural } from "./format.js";
import { latestUsage } from "./overview.js";
import { Panel } from "./panel.js";
import { go, listing } from "./view.js";

// To find the holders, the service reads all of /proc.
const REST_MS = { changed: 10_000, unchanged: 60_000 };
const MOST_HOLDERS = 10;
const OTHERS = {
  transit: "Pickled handles that nobody has taken up yet",
  cluster: "This node's copies of the cluster's names",
  unseen: "Processes or clients that are out of sight",
};

export const limits = new Panel(
  () => get("v1/limits"),
  ({ items }) => showRows($("limits"), items.map(limitRow)),
);

function limitRow({ prefix, size, evict, used, evictions }) {
  const whenFull = evict ? `evict (${count(evictions)} so far)` : "refuse";
  const open = element("button", { className: "name link" }, prefix || "All names");
  open.onclick = () => go(listing({ prefix }));
  const node = row([open, whenFull, `${bytes(used)} of ${bytes(size)}`], 2);
  return withShare(node, size ? used / Number(size) : 1);
}

export const holders = new Panel(loadHolders, showHolders);

let asked;

async function loadHolders() {
  const { held } = latestUsage();
  if (!held) return { items: [] };
  const rest = REST_MS[held === asked?.held ? "unchanged" : "changed"];
  if (!asked || Date.now() - asked.at > rest) {
    asked = { held, at: new Date(), answer: get("v1/holders") };
    asked.answer.catch(() => (asked = undefined));
  }
  const { at, answer } = asked;
  return { at, items: (await answer).items.filter((holder) => holder.unnamed) };
}

function showHolders({ items, at }) {
  const rest = items.length - MOST_HOLDERS;
  const rows = items.slice(0, MOST_HOLDERS).map((it) => row([who(it), bytes(it.unnamed)], 1));
  if (rest > 0) rows.push(row([`and ${plural(rest, "more holder")}`, ""], 1));
  showRows($("holders").querySelector("table"), rows);
  $("holders").querySelector("p").textContent = at ? `as of ${at.toLocaleTimeString()}` : "None";
}

function who({ kind, pid, command, lease, prefix }) {
  if (kind === "process") return element("span", {}, `Process ${pid} `, verbatim(command));
  const name = kind === "lease" ? ["Client ", verbatim(lease)] : [OTHERS[kind]];
  return element("span", {}, ...name, ...(prefix ? [" of ", verbatim(prefix)] : []));
}
