// The page: signing in, keeping its panels fresh, and saying so when they are not.

import { holders, limits } from "./accounts.js";
import { $, Refusal, token } from "./common.js";
import { entry } from "./entry.js";
import { names } from "./names.js";
import { overview } from "./overview.js";
import { view } from "./view.js";

const POLL_MS = 2000;

const troubles = new Map(); // by panel
let lastHeard;

async function refresh(panel) {
  const sent = token.get();
  try {
    await panel.refresh();
    if (sent !== token.get()) return;
    troubles.delete(panel);
    lastHeard = new Date();
    showSignedIn(true);
  } catch (error) {
    if (sent !== token.get()) return;
    if (error.status === 401) signOut(sent ? "The service does not know this token." : "");
    else troubles.set(panel, error instanceof Refusal ? error.message : outage());
  }
  $("trouble").textContent = troubles.get(overview) ?? [...troubles.values()][0] ?? "";
}

function outage() {
  const age = lastHeard ? ` What you see is from ${lastHeard.toLocaleTimeString()}.` : "";
  return `Cannot reach the service.${age}`;
}

function showSignedIn(isSignedIn) {
  $("store").hidden = !isSignedIn;
  $("sign-in").hidden = isSignedIn;
  $("sign-out").hidden = !(isSignedIn && token.get());
}

function signOut(reason) {
  token.set("");
  troubles.clear();
  $("refusal").textContent = reason;
  showSignedIn(false);
  $("token").focus();
}

// Each panel has its own pace, so a slow one cannot hide that the service has stopped answering.
async function poll(panel, isWanted) {
  const started = performance.now();
  if (!document.hidden && isWanted()) await refresh(panel);
  // An open tab must stay a small part of the service's work, however large the store.
  const rest = troubles.has(panel) ? 0 : 20 * (performance.now() - started);
  setTimeout(poll, Math.min(Math.max(POLL_MS, rest), 30 * POLL_MS), panel, isWanted);
}

const isOpen = () => !$("store").hidden;
const refreshAll = (...panels) => isOpen() && Promise.all(panels.map(refresh));

// The overview goes first and alone, so that a wrong token is refused once.
async function enter() {
  await refresh(overview);
  await refreshAll(names, entry, limits, holders);
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  token.set($("token").value);
  $("token").value = "";
  // What another token was shown must not stay on the page.
  if (lastHeard) location.reload();
  else enter();
};
$("sign-out").onclick = () => {
  token.set("");
  location.reload();
};
addEventListener("hashchange", () => refreshAll(names, entry));
addEventListener("visibilitychange", () => document.hidden || !isOpen() || enter());
enter();
setTimeout(() => {
  poll(overview, () => $("sign-in").hidden);
  for (const panel of [names, limits, holders]) poll(panel, isOpen);
  // Visiting every element of a large tensor holds up its writers, so that is never repeated.
  poll(entry, () => isOpen() && !view().exact);
}, POLL_MS);
