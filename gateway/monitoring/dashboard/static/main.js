// Keeps the page up to date, and moves it between its states: live, locked, closed, disconnected.

import { adviceView, copyChange, tunerView } from "./advice.js";
import { Failure, adminKey, get, remembered } from "./api.js";
import { followPointer } from "./charts.js";
import { controlsView, takeOrders } from "./controls.js";
import { update } from "./dom.js";
import { enginesView } from "./engines.js";
import { clock, times } from "./format.js";
import { drawRequests, forgetRequests, listenToRequests, requestsRoute } from "./requests.js";
import { flowsView, weightsView } from "./routing.js";
import { trendsView } from "./trends.js";
import { aboutView, noticesView, verdictView } from "./verdict.js";

const INTERVAL = 2000; // ms, as the gateway's history
const STATES = { live: "Live", locked: "Locked", closed: "Closed", disconnected: "Disconnected" };

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const theme = remembered("localStorage", "theme");

let round = 0; // a reply to an earlier round is dropped
let timer;
let heardAt = null;
let decisions = []; // all of them, which are asked for only when there is a new one

async function refresh() {
  const mine = ++round;
  clearTimeout(timer);
  try {
    const overview = await get("overview");
    const { decisions: latest, decision_count: count } = overview.tuning;
    const known = count === decisions.length && latest[0]?.time === decisions[0]?.time;
    const route = requestsRoute();
    const [history, { requests }, tuning] = await Promise.all([
      get(`history?window=${$("window").value}`),
      get(route),
      known ? { decisions } : get("tuning"),
    ]);
    if (mine !== round) return;
    decisions = tuning.decisions;
    draw(overview, history);
    drawRequests(route, requests, overview);
    enter("live");
  } catch (error) {
    if (mine !== round) return;
    if (!(error instanceof Failure)) throw error;
    if (error.status === 401) return lock(adminKey.get() && "The gateway refused this key.");
    if (error.status === 403) enter("closed", error.message);
    else enter("disconnected", lostContact(error));
  } finally {
    if (mine === round) timer = setTimeout(() => document.hidden || refresh(), INTERVAL);
  }
}

function lostContact(error) {
  return `${error.message} ${heardAt ? `These figures are from ${clock(heardAt)}. ` : ""}Trying again.`;
}

function draw(overview, history) {
  heardAt = Date.now() / 1000;
  const speedup = !overview.overall.stale && overview.overall.speedup;
  document.title = `${speedup ? `${times(speedup)} · ` : ""}draftgate${overview.simulated ? " (simulated)" : ""}`;
  update($("about"), aboutView(overview));
  update($("notices"), noticesView(overview));
  update($("verdict"), verdictView(overview));
  update($("advice"), adviceView(overview.advice));
  update($("trends"), trendsView(overview, history));
  update($("flows"), flowsView(overview));
  update($("weights"), weightsView(overview, history));
  update($("engines"), enginesView(overview, history));
  update($("tuner"), tunerView(overview.tuning, decisions));
  update($("controls"), controlsView(overview.tuning));
}

function enter(state, trouble = "") {
  if (state === "locked" || state === "closed") forgetFigures();
  document.body.dataset.state = state;
  update($("connection"), STATES[state]);
  update($("trouble"), trouble);
  $("trouble").hidden = !trouble;
  $("unlock").hidden = state !== "locked";
  $("lock").hidden = state === "locked" || !adminKey.get();
  $("window").hidden = main.hidden = !heardAt;
}

function forgetFigures() {
  heardAt = null;
  document.title = "draftgate";
  decisions = [];
  for (const part of [$("about"), ...main.children]) if (part.id !== "requests") update(part);
  forgetRequests();
}

function lock(refusal = "") {
  round++;
  clearTimeout(timer);
  adminKey.set("");
  enter("locked");
  update($("refusal"), refusal);
  $("key").focus();
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (!/^[!-~]+$/.test(key)) return lock("A key is printable ASCII, with no spaces.");
  adminKey.set(key);
  refresh();
});
$("lock").addEventListener("click", () => lock());
$("window").addEventListener("change", refresh);
$("theme").addEventListener("click", () => {
  const dark = theme.get() ? theme.get() === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  theme.set(dark ? "light" : "dark");
  document.documentElement.dataset.theme = theme.get();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && document.body.dataset.state !== "locked") refresh();
});

document.documentElement.dataset.theme = theme.get();
$("advice").addEventListener("click", copyChange);
listenToRequests(refresh);
takeOrders($("controls"), refresh);
followPointer(main, $("readout"));
refresh();
