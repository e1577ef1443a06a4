// A card for each engine: its health, its costs, its draft length and load, and its acceptance by position.

import { chart } from "./charts.js";
import { badge, h, heading, nothing, swatch } from "./dom.js";
import { fixed, gain, gibibytes, number, payoff, percent, plural, seconds, times } from "./format.js";
import { apart, byModel } from "./routing.js";

const MOST_CARDS = 8; // the others are folded away
const MOST_POSITIONS = 32;
const NUMBERED = 8; // a longer draft's cells have no room for figures
const TONES = { up: "good", down: "bad", failing: "bad" };

const MODES = {
  live: ["good", "The plugin chooses the length for every step"],
  pinned: ["warn", "An operator has pinned the length"],
  fixed: ["quiet", "The length changes only with a restart"],
};

const tone = ({ status, warnings }) => (status === "up" && warnings.length ? "warn" : (TONES[status] ?? "warn"));

export function enginesView({ engines }, history) {
  const up = engines.filter(({ status }) => status === "up" || status === "busy").length;
  const title = heading("Engines", `${up} of ${engines.length} up · a cell is the % of drafts accepted up to that position`);
  if (!engines.length) return [title, nothing("No engine has been found yet")];
  return [title, apart(byModel(engines), (model) => pool(model, history))];
}

function pool({ engines, groups }, history) {
  const colours = new Map(groups.flatMap((group) => group.engines.map((engine) => [engine, group.colour])));
  const cards = (chosen) => h("div.cards", chosen.map((engine) => card(engine, colours.get(engine), history)));
  if (engines.length <= MOST_CARDS) return cards(engines);
  // Those that need attention, then one of each setting.
  const ordered = [
    ...new Set([...engines.filter((engine) => tone(engine) !== "good"), ...groups.map((group) => group.engines[0]), ...engines]),
  ];
  const rest = ordered.splice(MOST_CARDS);
  return [
    h("p.lights", engines.map((engine) => h(`i.${tone(engine)}`, { title: `${engine.name}: ${engine.status}` }))),
    cards(ordered),
    h("details", h("summary", plural(rest.length, "more engine")), cards(rest)),
  ];
}

function card(engine, colour, history) {
  const { name, url, setting, label, status, problem, warnings } = engine;
  return h(
    "article.card.engine",
    h(
      "div.heading",
      h("h3", { title: engine.model }, swatch(colour), name, " ", h("span.quiet", setting ?? `${label ?? "setting"}, not declared`)),
      badge(status, tone(engine)),
    ),
    h("code.quiet.address", url),
    [problem, ...warnings].filter(Boolean).map((text) => h(`p.small.${tone(engine)}`, sentence(text))),
    h("dl", figures(engine).map(([label, value, title]) => h("div", { title }, h("dt", label), h("dd", value)))),
    lengthAndLoad(engine, colour, history),
    setting === "plain" ? nothing("No drafts: one token a step") : [heatmap(engine), provenance(engine)],
  );
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

function figures({ in_flight, running, waiting, step_time, draft_cost, draft_latency, draft_latency_basis, kv_cache_usage, cache_hit_rate, gpu_memory }) {
  const memory = gpu_memory ? `${gibibytes(gpu_memory.used_bytes)}/${gibibytes(gpu_memory.total_bytes)} GiB` : "–";
  const held = Math.max(in_flight, running + waiting);
  return [
    ["In flight", waiting ? `${held} (${waiting} wait)` : held],
    ["Step time", seconds(step_time), "A decode step at the present load"],
    [
      draft_latency == null ? "Drafting" : `Drafting, ${draft_latency_basis}`,
      draft_latency == null ? "–" : `${seconds(draft_latency)} (${gain(draft_cost)})`,
      "Draft latency: what making and verifying drafts adds to a step",
    ],
    ["KV cache", percent(kv_cache_usage), "The share in use"],
    ["Prefix hits", percent(cache_hit_rate), "Prompt tokens found in the cache since the engine started"],
    ["GPU memory", memory, "Needs amd-smi, and the engine's GPUs on the gateway's host"],
  ];
}

function lengthAndLoad({ name, length: { mode, mean, longest }, running, in_flight }, colour, history) {
  const past = Object.hasOwn(history.engines, name) ? history.engines[name] : {};
  const [modeTone, meaning] = MODES[mode];
  const lengths = [{ name: "draft length", colour, values: past.draft_length ?? [] }];
  const loads = [{ name: "running", colour: "var(--faint-line)", values: past.load ?? [] }];
  return h(
    "div.pair",
    h(
      "div.length",
      h("p", h("span.quiet", "Draft length"), h("b", number(mean)), badge(mode, modeTone, meaning)),
      chart(`Draft length of ${name}`, history, lengths, { top: longest || undefined, show: number, empty: mean === 0 ? "None" : "No data" }),
    ),
    h(
      "div.load",
      h("p", h("span.quiet", "Running"), h("b", running ?? in_flight)),
      chart(`Load of ${name}`, history, loads, { stacked: true, show: number, empty: "Idle" }),
    ),
  );
}

function heatmap({ workloads }) {
  const rows = Object.entries(workloads).filter(([, each]) => each.requests || each.source);
  if (!rows.length) return nothing("No answers yet");
  const length = Math.min(Math.max(...rows.map(([, each]) => each.per_position.length)), MOST_POSITIONS);
  const positions = Array.from({ length }, (_, index) => index + 1);
  const label = (position) => (length <= NUMBERED || position === 1 || position % 5 === 0 ? position : "");
  return h(
    "table.heatmap",
    h(
      "tr",
      h("td.name"),
      positions.map((position) => h("th", { scope: "col" }, label(position))),
      h("th.total", { scope: "col", title: "Acceptance length: tokens made in a step" }, "tokens"),
      h("th.total.speed", { scope: "col", title: "Its speed over a plain engine's at the same load" }, "speed"),
    ),
    rows.map(([name, each]) =>
      h(
        "tr",
        h("th.name", { scope: "row", title: `${name}: ${plural(each.requests, "request")}` }, name),
        positions.map((position) => cell(each.per_position[position - 1], position, length <= NUMBERED)),
        h("td.total", fixed(each.tokens_per_step)),
        h(`td.total.speed.${payoff(each.speedup)}`, times(each.speedup)),
      ),
    ),
  );
}

function cell(share, position, numbered) {
  if (share == null) return h("td");
  const attributes = { style: { "--heat": percent(share).replace("<", "") }, title: `Position ${position}: ${percent(share)}` };
  return h(`td.heat.${share > 0.6 ? "hot" : ""}`, attributes, numbered && Math.round(share * 100));
}

const SOURCES = {
  stream_chunks: "Steps are counted from stream chunks, so positions are not known.",
  engine_metrics: "Positions are from its /metrics, all workloads together.",
  timings: "Only timings are known: its replies and /metrics count no drafts.",
};

function provenance({ speedup_basis, speedup_note, source }) {
  const note = speedup_basis === "unknown" ? `as ${speedup_note}` : speedup_note;
  return h("p.quiet.small", badge(speedup_basis, speedup_basis), ` ${note}. ${SOURCES[source] ?? ""}`);
}
