// The store's memory, and the cluster's nodes.

import { $, element, get, row, verbatim } from "./common.js";
import { bytes, plural } from "./format.js";
import { Panel } from "./panel.js";

// A service that is frozen still takes connections.
const PATIENCE_MS = 4000;
const MEANINGS = {
  named: "Has a name",
  held: "Has no name, but a process or a lease holds it",
  pooled: "Free, and kept for reuse",
  free: "Can be allocated, the pool included",
};

export const overview = new Panel(
  () => get("v1/dashboard/overview", {}, AbortSignal.timeout(PATIENCE_MS)),
  ({ prefix, usage, cluster }) => {
    showMemory(usage, prefix);
    showCounts({ usage });
    $("cluster").hidden = !cluster;
    if (cluster) showCluster(cluster);
  },
);

function showMemory(usage, prefix) {
  const amount = `${bytes(usage.used)} of ${bytes(usage.capacity)} in use`;
  $("memory").replaceChildren(amount, ...(prefix ? [" by ", verbatim(prefix)] : []));
  for (const part of $("bar").children) {
    part.hidden = !usage[part.className];
    part.style.width = `${(100 * usage[part.className]) / usage.capacity}%`;
  }
  $("shares").replaceChildren(
    ...Object.entries(MEANINGS).map(([state, title]) => {
      const swatch = element("i", { className: state });
      return element("span", { title }, swatch, `${state} ${bytes(usage[state])}`);
    }),
  );
}

// Tables and the cluster's names are counted with the listing, which may be slow.
const known = {};

export const latestUsage = () => known.usage;

export function showCounts(news) {
  const { usage, counts = {} } = Object.assign(known, news);
  const parts = ["tensor", "group", "table"].map((kind) =>
    plural((usage[`${kind}s`] ?? 0) + (counts[`${kind}s`] ?? 0), kind),
  );
  if (usage.disk) parts.push(`${bytes(usage.disk)} on disk`);
  $("counts").textContent = parts.join(" · ");
}

function showCluster({ connected, underreplicated, members, silent }) {
  $("cluster-state").className = connected && !underreplicated && !silent.length ? "quiet" : "error";
  $("cluster-state").textContent = connected
    ? `${plural(members.length + silent.length, "node")} · ${plural(underreplicated, "version")} short of replicas`
    : "etcd is out of reach: only local names are listed, and the nodes as last heard";
  $("members").replaceChildren(
    ...members.map((node) => {
      const url = node.url + (node.is_self ? " (this node)" : "");
      return row([url, node.id, bytes(node.free), bytes(node.capacity)], 2);
    }),
    ...silent.map(({ url, id }) =>
      row([element("span", { className: "error" }, `${url} (silent)`), id, "–", "–"], 2),
    ),
  );
}
