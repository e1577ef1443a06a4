// The top of the page: what is wrong, and whether speculation pays.

import { badge, h, swatch, workloadColour } from "./dom.js";
import { percent, plural, span, times } from "./format.js";

const MOST_NOTICES = 4;

export function aboutView({ engines, policy, objective, version, uptime }) {
  const models = [...new Set(engines.map(({ model }) => model).filter(Boolean))];
  const served = models.length > 2 ? plural(models.length, "model") : models.join(", ");
  const routing = policy === "adaptive" ? `adaptive routing for ${objective}` : `${policy} routing`;
  return [served, routing, `v${version}`, `up ${span(uptime)}`].filter(Boolean).join(" · ");
}

export function noticesView({ simulated, bypassed, warnings, engines, queued, slos }) {
  const notices = [
    ...engines.filter(({ status }) => status === "down" || status === "failing").map(ailing),
    ...warnings.map((text) => h("p.notice.warn", text)),
    ...engines.flatMap(({ name, warnings }) => warnings.map((text) => h("p.notice.warn", h("b", name), `: ${text}.`))),
  ];
  if (queued) notices.unshift(h("p.notice.warn", `Every engine is full: ${plural(queued, "request")} in the gateway's queue.`));
  const more = notices.splice(MOST_NOTICES);
  return [
    simulated &&
      h("p.notice.simulated", h("b", "SIMULATED"), " No GPU or model is running. These speeds come from a simulator."),
    bypassed &&
      h("p.notice.quiet", "Requests reach the engines without passing this gateway. The figures are from the engines' /metrics, which can't tell workloads apart."),
    slos.filter(({ requests }) => requests).map(goodput),
    notices,
    more.length > 0 && h("details", h("summary", plural(more.length, "more warning")), more),
  ];
}

const goodput = ({ name, goodput, requests, percentile }) =>
  h(
    `p.notice.slo.${100 * goodput < percentile ? "warn" : "quiet"}`,
    h("b", `SLO ${name}`),
    `: ${(100 * goodput).toFixed(1)}% of the last minute's ${plural(requests, "request")} met it. The target is ${percentile}%.`,
  );

const ailing = ({ name, status, problem }) =>
  h("p.notice.bad", h("b", name), ` is ${status}: ${problem ?? "its latest requests ended in errors"}.`);

export function verdictView(overview) {
  const models = Object.entries(overview.by_model);
  if (models.length < 2) return h("div.judged", judged(overview, overview.workloads));
  return models.map(([model, each]) => h("div.judged.model", h("h3", model), judged(each, overview.workloads)));
}

function judged({ verdict, overall, by_workload }, workloads) {
  const rows = workloads
    .map((name, index) => ({ name, colour: workloadColour(index), ...by_workload[name] }))
    .filter(({ share }) => share);
  const scale = Math.max(1.25, ...rows.map(({ speedup }) => speedup ?? 0));
  return [
    h(
      "div.answer",
      h(`h2.${verdict.payoff}`, verdict.headline),
      overall.speedup != null && [
        h(`p.speedup.${verdict.payoff}`, times(overall.speedup)),
        h("p", `${overall.stale ? "was " : ""}the capacity of plain engines `, badge(overall.basis, overall.basis)),
        h("p.quiet.small.interval", `${times(overall.low)} to ${times(overall.high)}, prefill included`),
      ],
      h("p", verdict.detail),
      h("p.quiet.small", verdict.source),
    ),
    rows.length > 0 &&
      h(`div.workloads.${overall.stale ? "stale" : ""}`, rows.map((row) => workloadRow(row, scale, overall.basis)), plainMark(scale)),
  ];
}

function workloadRow({ name, colour, speedup, payoff, basis, share, most_on, best_engine }, scale, usualBasis) {
  const marked = speedup != null && basis !== usualBasis ? ` · ${basis}` : "";
  const best = best_engine ? ` · best on ${best_engine}` : "";
  const style = { "--length": (speedup ?? 0) / scale, "--plain": 1 / scale, "--colour": colour };
  return h(
    "div.workload",
    h("p", h("b", swatch(colour), name), h("span.quiet.small", `${percent(share)} of requests · most on ${most_on}${best}${marked}`)),
    h("div.bar", { style }),
    h(`b.${payoff}`, times(speedup)),
  );
}

const plainMark = (scale) => h("p.plain.quiet.small", { style: { "--plain": 1 / scale } }, h("span", "plain"));
