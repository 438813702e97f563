// Signing in, and keeping the page up to date.

import { call, token } from "./api.js";
import { showChart } from "./chart.js";
import { $, say } from "./dom.js";
import { confirmDrain } from "./drain.js";
import { number, sentence } from "./format.js";
import { followLog } from "./log.js";
import { ROWS, showPanels } from "./panels.js";

const EVERY_MS = 2000;
const TYPING_MS = 200;
const NOTICE_MS = 10_000;

const main = document.querySelector("main");
let skip = 0, latest = 0, timer, noticeTimer, updatedAt;

// Any answer that is still on its way is for an older question, and is ignored.
function refreshIn(delayMs) {
  latest++;
  clearTimeout(timer);
  timer = setTimeout(refresh, delayMs);
}

async function refresh() {
  if (token.get() === null) return signOut("");
  if (document.hidden) return; // A tab that nobody sees costs the head nothing.
  const turn = latest, match = $("search").value.trim();
  try {
    const overview = await (await call(`overview?${new URLSearchParams({ rows: ROWS, match, skip })}`)).json();
    if (turn !== latest) return;
    if (skip && skip >= overview.counts.nodes) return turnTo(ROWS * Math.floor((overview.counts.nodes - 1) / ROWS));
    display(overview, match);
  } catch (error) {
    if (turn !== latest) return;
    if (error.status === 401) return signOut(sentence(error.message));
    const stale = main.hidden ? "" : ` What you see is from ${updatedAt.toLocaleTimeString()}.`;
    showConnection(`${sentence(error.message)}${stale} Trying again.`);
  }
  refreshIn(EVERY_MS);
}

function display(overview, match) {
  const total = overview.counts.nodes, last = skip + overview.nodes.length;
  updatedAt = new Date();
  main.hidden = false;
  showConnection("");
  const { user, role, virtual_cluster } = overview;
  say($("who"), (user === role ? user : `${user} (${role})`) + (virtual_cluster ? ` in ${virtual_cluster}` : ""));
  say($("page"), total ? `${number(skip + 1)}–${number(last)} of ${number(total)}` : "");
  $("previous").disabled = !skip;
  $("next").disabled = last >= total;
  showPanels(overview, match);
  showChart(overview);
}

function showConnection(trouble) {
  $("sign-in").hidden = true;
  $("connection").hidden = $("sign-out").hidden = false;
  $("trouble").hidden = !trouble;
  document.body.classList.toggle("stale", Boolean(trouble));
  say($("trouble"), trouble);
  say($("connection"), trouble ? "Disconnected" : "Live");
}

function signOut(reason) {
  latest++;
  clearTimeout(timer);
  token.forget();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const element of [main, $("connection"), $("sign-out"), $("trouble")]) element.hidden = true;
  $("who").textContent = "";
  $("sign-in-error").textContent = reason;
  $("sign-in").hidden = false;
  $("token").focus();
}

function turnTo(first, delayMs = 0) {
  skip = Math.max(0, first);
  refreshIn(delayMs);
}

function takeTokenFromLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given !== null) {
    token.set(given);
    history.replaceState(null, "", location.pathname);
  }
  turnTo(0);
}

function drainBegun(node) {
  say($("notice"), `The drain of ${node} has begun.`);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(say, NOTICE_MS, $("notice"), "");
  refreshIn(0);
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  token.set($("token").value);
  $("token").value = "";
  turnTo(0);
};
$("sign-out").onclick = () => {
  token.forget();
  location.reload(); // So that nothing of the cluster stays in the page.
};
$("search").oninput = () => turnTo(0, TYPING_MS);
$("previous").onclick = () => turnTo(skip - ROWS);
$("next").onclick = () => turnTo(skip + ROWS);
document.onclick = ({ target }) => {
  const { drain, log, close } = target.dataset;
  if (drain) confirmDrain(drain, () => drainBegun(drain));
  if (log) followLog(log);
  if (close !== undefined) target.closest("dialog").close();
};
document.onvisibilitychange = () => token.get() !== null && refreshIn(0);
window.onhashchange = takeTokenFromLink;
takeTokenFromLink();
