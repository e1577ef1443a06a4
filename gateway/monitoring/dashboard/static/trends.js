// Throughput and latency: the last minute as a figure, and the window as a chart.

import { chart } from "./charts.js";
import { h, legend, workloadColour } from "./dom.js";
import { number, seconds, short, sum } from "./format.js";

const SMOOTHED = 10; // seconds. Tokens count when an answer ends, so a shorter mean jumps about.

export function trendsView(overview, history) {
  const { recent } = overview;
  // Whole replies from an engine that reports no timings show nothing but their duration.
  const timed = history.figures.token_time_p50?.some(Boolean) || !history.figures.duration_p50?.some(Boolean);
  return [
    throughput(overview, history),
    requests(overview, history),
    latency("Time to first token", "first_token_time", recent, history),
    timed
      ? latency("Time per output token", "token_time", recent, history)
      : latency("Request duration", "duration", recent, history),
  ];
}

function tile(title, figure, aside, history, series, options) {
  return h(
    "article.card.trend",
    h("h2", title),
    h("p", h("b.figure", figure), " ", h("span.quiet", aside)),
    chart(title, history, series, { empty: "No data", ...options }),
    legend(series),
  );
}

function smooth(values = [], step) {
  const reach = Math.ceil(SMOOTHED / step);
  return values.map((_, at) => {
    const latest = values.slice(Math.max(at + 1 - reach, 0), at + 1);
    return sum(latest) / latest.length;
  });
}

function throughput({ recent, workloads }, history) {
  const series = workloads
    .map((name, index) => ({ name, colour: workloadColour(index) }))
    .filter(({ name }) => Object.hasOwn(history.output_tokens_per_second, name))
    .map((each) => ({ ...each, values: smooth(history.output_tokens_per_second[each.name], history.step) }));
  const figure = number(recent.output_tokens_per_second);
  return tile("Throughput", figure, "tokens/s", history, series, { stacked: true, show: number, tick: short });
}

function requests({ recent, bypassed }, history) {
  const [all, refused, failed] = ["requests", "refusals", "failures"].map((name) =>
    smooth(history.figures[`${name}_per_second`], history.step),
  );
  const series = [
    { name: "served", colour: "var(--faint-line)", values: all.map((value, at) => Math.max(value - refused[at] - failed[at], 0)) },
    { name: "refused", colour: "var(--warn)", values: refused },
    { name: "failed", colour: "var(--bad)", values: failed },
  ];
  const failures = Math.round(recent.failures_per_second * recent.seconds);
  const aside = failures ? ["a second · ", h("b.bad", `${failures} failed`)] : `a second${bypassed ? "" : " · none failed"}`;
  return tile("Requests", number(recent.requests_per_second), aside, history, series, { stacked: true, show: number });
}

function latency(title, name, recent, history) {
  const series = [
    { name: "median", colour: "var(--accent)", values: history.figures[`${name}_p50`] ?? [] },
    { name: "95th percentile", colour: "var(--faint-line)", values: history.figures[`${name}_p95`] ?? [] },
  ];
  const slow = recent[`${name}_p95`];
  const aside = slow == null ? "" : `median · p95 ${seconds(slow)}`;
  return tile(title, seconds(recent[`${name}_p50`]), aside, history, series, { show: seconds });
}
