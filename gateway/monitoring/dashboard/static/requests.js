// The latest requests: why each went where it did, what was expected of it, and what happened.

import { Failure, get } from "./api.js";
import { badge, h, nothing, swatch, update, workloadColour } from "./dom.js";
import { clock, gain, number, seconds } from "./format.js";

const SHOWN = 20;
const COSTS = { cost: "Cost", queue: "Queue", prefill: "Prefill", decode: "Decode", delay: "Delay to others" };
const TONES = { ok: "good", running: "quiet", refused: "warn", hung_up: "warn", failed: "bad", cut: "bad" };

const $ = (id) => document.getElementById(id);

let workloads = [];
let paused = false;
let drawn = null; // the route that the list was drawn from

export function requestsRoute() {
  const filters = [...new FormData($("filters"))].filter(([, value]) => value.trim());
  return `requests?${new URLSearchParams([["limit", SHOWN], ...filters.map(([name, value]) => [name, value.trim()])])}`;
}

/** Rows would move from under a reader, so the list stands still while one is in use. */
export function drawRequests(route, requests, overview) {
  workloads = overview.workloads;
  const chosen = $("filters").elements.model;
  const models = new Set([...overview.engines.flatMap(({ models }) => Object.keys(models)), chosen.value].filter(Boolean));
  const value = chosen.value;
  update(chosen, h("option", { value: "" }, "Any model"), [...models].map((name) => h("option", { value: name }, name)));
  chosen.value = value;
  const inUse = $("request-list").querySelector("details[open], details:hover, :focus-visible");
  const still = route === drawn && (paused || inUse);
  update($("held"), still && !paused && "held while you read");
  if (still) return;
  if (route !== drawn) update($("request-list"));
  drawn = route;
  const none = /&(?!result=ended)/.test(route) ? "No recent request matches" : "No requests yet";
  update($("request-list"), requests.length ? requests.map((request) => row(request)) : nothing(none));
}

export function forgetRequests() {
  drawn = null;
  for (const form of [$("find"), $("filters")]) form.reset();
  for (const part of [$("request-list"), $("found"), $("filters").elements.model]) update(part);
}

export function listenToRequests(refresh) {
  $("filters").addEventListener("input", refresh);
  $("filters").addEventListener("submit", (event) => event.preventDefault());
  $("pause").addEventListener("click", () => {
    paused = !paused;
    update($("pause"), paused ? "Resume" : "Pause");
    refresh();
  });
  $("find").addEventListener("submit", (event) => {
    event.preventDefault();
    find($("request-id").value.trim());
  });
}

async function find(id) {
  update($("found"));
  if (!id) return;
  try {
    const { requests } = await get(`requests?${new URLSearchParams({ id, limit: 1 })}`);
    const missing = "No recent request has this id. Another replica may have served it, and the request log keeps older ones.";
    update($("found"), requests.length ? row(requests[0], "") : h("p.warn", missing));
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    update($("found"), h("p.bad", error.message));
  }
}

function row(request, open = null) {
  const { id, time, workload, engine, model, key, traits, result, outcome } = request;
  const colour = workloadColour(Math.max(workloads.indexOf(workload), 0));
  const failure = outcome && result !== "ok" && [outcome.status || null, outcome.error].filter(Boolean).join(" ");
  const attempts = outcome?.attempts > 1 && `${outcome.attempts} attempts`;
  return h(
    "details.request",
    { open },
    h(
      "summary",
      h("span.quiet", clock(time)),
      h("code", id),
      h("span", workload ? [swatch(colour), workload] : "–"),
      h("b", { title: engine }, h("bdi", `→ ${engine ?? "none"}`)),
      h("span", badge(result.replace("_", " "), TONES[result])),
      h("span.took", seconds(outcome?.duration)),
      h(`span.${failure ? TONES[result] : "quiet"}`, failure || why(request)),
    ),
    h("p.quiet.small", h("code", id), ["", model, key && `key ${key}`, attempts, ...traits, why(request)].filter((each, at) => each || !at).join(" · ")),
    comparison(request),
    request.costs.length > 0 && prices(request),
  );
}

function why({ reason, engine, costs: [first, second] }) {
  if (!second || first.engine !== engine || !first.cost) return reason;
  return `${reason}: ${seconds(first.cost)}; next ${second.engine}, ${gain(second.cost / first.cost - 1)}`;
}

const line = (kind, tag, cells) => h(`tr.${kind}`, cells.map((cell) => h(tag, cell)));

function comparison({ engine, costs, prompt_tokens, expected_output_tokens, outcome }) {
  const price = costs.find((each) => each.engine === engine);
  const first = price && price.queue + price.prefill;
  const expected = [number(prompt_tokens), number(expected_output_tokens), seconds(first), seconds(price?.decode), seconds(price && first + price.decode)];
  const { duration, first_token_time: began } = outcome ?? {};
  const seen = [number(outcome?.prompt_tokens), number(outcome?.output_tokens), seconds(began), seconds(began && duration - began), seconds(duration)];
  const head = ["", "Tokens in", "Tokens out", "First token", "Decoding", "Whole"];
  return h("div.scrolls", h("table.prices.compared", line("", "th", head), line("", "td", ["Predicted", ...expected]), line("", "td", ["Happened", ...seen])));
}

function prices({ costs, engine }) {
  const rows = costs.map((price) =>
    line(price.engine === engine ? "chosen" : "", "td", [price.engine, number(price.running), ...Object.keys(COSTS).map((part) => seconds(price[part]))]),
  );
  return h("div.scrolls", h("table.prices", line("", "th", ["Engine", "Running", ...Object.values(COSTS)]), rows));
}
