// Where each workload goes now, and how that has moved.

import { chart } from "./charts.js";
import { engineColour, h, heading, legend, nothing, workloadColour } from "./dom.js";
import { percent, plural, sum } from "./format.js";

const MOST_GROUPS = 8;
const ROW = 30; // px that a label needs
const FLOW = 150; // px of all traffic together

/** Engines one by one or, where they are many, by setting. */
export function groupEngines(engines) {
  let groups = engines.map((engine) => ({ name: engine.name, aside: engine.label, engines: [engine] }));
  if (groups.length > MOST_GROUPS) {
    const bySetting = [...Map.groupBy(engines, ({ label }) => label ?? "not known")];
    const rest = bySetting.length > MOST_GROUPS ? bySetting.splice(MOST_GROUPS - 1) : [];
    if (rest.length) bySetting.push(["other settings", rest.flatMap(([, members]) => members)]);
    groups = bySetting.map(([name, members]) => ({ name, aside: plural(members.length, "engine"), engines: members }));
  }
  return groups.map((group, index) => ({ ...group, colour: engineColour(index) }));
}

/** Each model's engines, in their groups. */
export function byModel(engines) {
  const groups = groupEngines(engines);
  return [...Map.groupBy(engines, ({ model }) => model)].map(([model, own]) => ({
    model: model ?? "Not yet answering",
    engines: own,
    groups: groups
      .map((group) => ({ ...group, engines: group.engines.filter((engine) => engine.model === model) }))
      .filter((group) => group.engines.length),
  }));
}

/** A view of each model that has one, under its name if there are several. */
export function apart(models, view) {
  const shown = models.map((each) => [each.model, view(each)]).filter(([, content]) => content);
  if (!shown.length) return nothing("No requests yet");
  return shown.map(([model, content]) => [models.length > 1 && h("h3.model", model), content]);
}

export const flowsView = ({ engines, workloads }) => [
  heading("Traffic", "share of recent requests"),
  apart(byModel(engines), (model) => flows(model, workloads)),
];

function flows({ engines, groups }, workloads) {
  const share = (name, some) => sum(some.map((engine) => engine.workloads[name].share));
  const whole = sum(workloads.map((name) => share(name, engines)));
  if (!whole) return null;
  const sources = workloads
    .map((name, index) => ({ name, colour: workloadColour(index), share: share(name, engines) / whole }))
    .filter(({ share }) => share);
  const flow = (source, group) => share(source.name, group.engines) / whole;
  const targets = groups.map((group) => ({ ...group, share: sum(sources.map((source) => flow(source, group))) }));
  const height = FLOW + Math.max(sources.length, targets.length, 3) * ROW * 0.8;
  const [left, right] = [sources, targets].map((nodes) => place(nodes, height));
  const ribbons = left.flatMap((source) => right.map((target) => ribbon(source, target, flow(source, target))));
  const picture = { viewBox: `0 0 100 ${height}`, preserveAspectRatio: "none", role: "img", "aria-label": "Traffic" };
  return h(
    "div.sankey",
    { style: { height: `${height}px` } },
    h("div.sources", left.map(node)),
    h("svg", picture, ribbons),
    h("div.targets", right.map(node)),
  );
}

/** Spreads nodes evenly down a side. `free` is where a node's next ribbon starts. */
function place(nodes, height) {
  const gap = (height - FLOW) / nodes.length;
  let top = gap / 2;
  return nodes.map((each) => {
    const placed = { ...each, top, free: top };
    top += each.share * FLOW + gap;
    return placed;
  });
}

function ribbon(source, target, share) {
  const [from, to, width] = [source.free, target.free, share * FLOW];
  source.free += width;
  target.free += width;
  const d = `M0,${from}C50,${from} 50,${to} 100,${to}v${width}C50,${to + width} 50,${from + width} 0,${from + width}Z`;
  return share > 0 && h("path", { d, style: { fill: source.colour } });
}

function node({ name, aside, colour, share, top }) {
  const style = { top: `${top}px`, height: `${Math.max(share * FLOW, 1)}px`, "border-color": colour };
  const details = [percent(share), aside].filter(Boolean).join(" · ");
  return h("div.node", { style, title: name }, h("b", h("bdi", name)), h("span.quiet", details));
}

export function weightsView({ engines, workloads }, history) {
  const models = byModel(engines);
  const present = new Set(engines.map(({ name }) => name));
  const named = new Set(Object.values(history.weights).flatMap(Object.keys));
  // An engine that has left can be put down to a model only if there is one.
  const gone = models.length > 1 ? [] : [...named].filter((name) => !present.has(name));
  const view = (model) => weights(model, gone, workloads, history);
  return [heading("Routing weights", "each workload's split between engines"), apart(models, view)];
}

function weights(model, gone, workloads, history) {
  const groups = model.groups.map(({ name, aside, colour, engines }) => ({
    name: [name, aside].filter(Boolean).join(" · "),
    colour,
    names: engines.map((engine) => engine.name),
  }));
  if (gone.length) groups.push({ name: "left the pool", colour: "var(--line)", names: gone });
  const served = (name) => groups.some(({ names }) => names.some((each) => Object.hasOwn(history.weights[name], each)));
  const shown = workloads.filter((name) => Object.hasOwn(history.weights, name) && served(name));
  return shown.length > 0 && [h("div.multiples", shown.map((name) => split(name, groups, history))), legend(groups)];
}

function split(workload, groups, history) {
  const columns = new Map(Object.entries(history.weights[workload]));
  const weightOf = (names, at) => sum(names.map((name) => columns.get(name)?.[at] ?? 0));
  const totals = history.times.map((_, at) => weightOf(groups.flatMap(({ names }) => names), at) || 1);
  const series = groups.map((group) => ({ ...group, values: totals.map((total, at) => weightOf(group.names, at) / total) }));
  const options = { stacked: true, top: 1, show: percent, tick: null, empty: "Too soon" };
  return h("div", h("h3", workload), chart(`Weights of ${workload}`, history, series, options));
}
