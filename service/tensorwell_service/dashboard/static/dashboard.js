// The page: signing in, memory, the cluster and the list of names. tensor.js shows one tensor.

import { $, Refusal, element, get, token } from "./common.js";
import { bytes, plural, tuple } from "./format.js";
import { Panel } from "./panel.js";
import { tensorPanel } from "./tensor.js";

const PAGE_LENGTH = 15;
const POLL_MS = 2000;
const TYPING_MS = 150;

let kind = "tensor";
let cursors = [""]; // where each page so far starts
let nextCursor = null;

const selected = () => new URLSearchParams(location.hash.slice(1)).get("name");

const overview = new Panel(() => get("v1/dashboard/overview"), showOverview);
const names = new Panel(async () => {
  const search = $("search").value.trim();
  const query = { search, kind, cursor: cursors.at(-1), limit: PAGE_LENGTH };
  return { ...(await get("v1/dashboard/names", query)), query, selected: selected() };
}, showNames);
const tensor = tensorPanel(selected, () => refresh(tensor));

function showOverview({ usage, cluster }) {
  $("memory").textContent = `${bytes(usage.used)} of ${bytes(usage.capacity)} in use`;
  const counts = [plural(usage.tensors, "tensor"), plural(usage.groups, "group")];
  if (usage.disk) counts.push(`${bytes(usage.disk)} on disk`);
  $("counts").textContent = counts.join(" · ");
  for (const part of $("bar").children) {
    part.hidden = !usage[part.className];
    part.style.width = `${(100 * usage[part.className]) / usage.capacity}%`;
  }
  const meanings = {
    named: "Has a name",
    held: "Has no name, but a process or a lease holds it",
    pooled: "Free, and kept for reuse",
    free: "Can be allocated, the pool included",
  };
  $("shares").replaceChildren(
    ...Object.entries(meanings).map(([state, title]) =>
      element(
        "span",
        { title },
        element("i", { className: state }),
        `${state} ${bytes(usage[state])}`,
      ),
    ),
  );
  $("cluster").hidden = !cluster;
  if (cluster) showCluster(cluster);
}

function showCluster({ connected, underreplicated, members }) {
  $("cluster-state").className = connected && !underreplicated ? "quiet" : "error";
  $("cluster-state").textContent = connected
    ? `${plural(members.length, "node")} · ${plural(underreplicated, "version")} short of replicas`
    : "etcd is out of reach: only local names are listed, and the nodes as last heard";
  $("members").replaceChildren(
    ...members.map((node) =>
      row(
        "td",
        [
          node.url + (node.is_self ? " (this node)" : ""),
          node.id,
          bytes(node.free),
          bytes(node.capacity),
        ],
        2,
      ),
    ),
  );
}

// Cells from `firstNumber` on are set to the right.
function row(tag, cells, firstNumber) {
  const cell = (content, at) =>
    element(tag, { className: at >= firstNumber ? "number" : "" }, content);
  return element("tr", {}, ...cells.map(cell));
}

function showNames({ items, cursor, query, selected }) {
  const isGroups = query.kind === "group";
  const headings = isGroups ? ["Name", "Device", "Version"] : ["Name", "Shape", "Dtype"];
  const hadFocus =
    $("names").contains(document.activeElement) && document.activeElement.textContent;
  $("columns").replaceChildren(row("th", [...headings, "Size"], 3));
  $("names").replaceChildren(
    ...items.map((item) => {
      const button = element("button", { className: "name" }, item.name);
      const facts = isGroups
        ? [item.device, String(item.version)]
        : [tuple(item.shape), item.dtype];
      const line = row("td", [button, ...facts, bytes(item.nbytes)], 3);
      line.classList.toggle("selected", item.name === selected);
      line.onclick = () => (isGroups ? list("tensor", `${item.name}/`) : select(item.name));
      return line;
    }),
  );
  [...$("names").querySelectorAll("button")].find((to) => to.textContent === hadFocus)?.focus();
  const nothing = query.search
    ? `No ${query.kind} has this in its name.`
    : `No ${query.kind}s here.`;
  $("no-names").textContent = items.length ? "" : nothing;
  nextCursor = cursor;
  $("pager").hidden = cursors.length === 1 && !cursor;
  $("previous").disabled = cursors.length === 1;
  $("next").disabled = !cursor;
  $("page").textContent = `Page ${cursors.length}`;
}

function select(name) {
  location.hash = new URLSearchParams({ name });
  $("tensor").scrollIntoView({ block: "nearest" });
}

function list(wanted, search = $("search").value) {
  kind = wanted;
  $("search").value = search;
  $("tensors").ariaPressed = kind === "tensor";
  $("groups").ariaPressed = kind === "group";
  turnTo([""]);
}

function turnTo(starts) {
  cursors = starts;
  $("previous").disabled = $("next").disabled = true; // until the page has come
  names.forget();
  refresh(names);
}

async function refresh(...panels) {
  const sent = token.get();
  try {
    await Promise.all(panels.map((panel) => panel.refresh()));
    if (sent !== token.get()) return;
    $("trouble").textContent = "";
    showSignedIn(true);
  } catch (error) {
    if (sent !== token.get()) return;
    if (error.status === 401) {
      signOut(sent ? "The service does not know this token." : "");
    } else {
      $("trouble").textContent =
        error instanceof Refusal ? error.message : "Cannot reach the service.";
    }
  }
}

function showSignedIn(isSignedIn) {
  $("store").hidden = !isSignedIn;
  $("sign-in").hidden = isSignedIn;
  $("sign-out").hidden = !(isSignedIn && token.get());
}

function signOut(reason) {
  token.set("");
  $("refusal").textContent = reason;
  showSignedIn(false);
  $("token").focus();
}

// The overview goes first and alone, so that a wrong token is refused once.
async function refreshAll() {
  if ($("store").hidden) await refresh(overview);
  if (!$("store").hidden) await refresh(overview, names, tensor);
}

async function poll() {
  const started = performance.now();
  if (!document.hidden && $("sign-in").hidden) await refreshAll();
  // An open tab must stay a small part of the service's work, however large the store.
  setTimeout(poll, Math.min(Math.max(POLL_MS, 20 * (performance.now() - started)), 10 * POLL_MS));
}

let typing;
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => list(kind), TYPING_MS);
};
$("tensors").onclick = () => list("tensor");
$("groups").onclick = () => list("group");
$("next").onclick = () => turnTo([...cursors, nextCursor]);
$("previous").onclick = () => turnTo(cursors.slice(0, -1));
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  token.set($("token").value);
  $("token").value = "";
  refreshAll();
};
$("sign-out").onclick = () => {
  token.set("");
  location.reload();
};
addEventListener("hashchange", () => refresh(names, tensor));
poll();
