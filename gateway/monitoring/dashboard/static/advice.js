// What to change, and what the tuner has done.

import { badge, h, heading, nothing } from "./dom.js";
import { clock, date, fixed, number, percent, plural, span } from "./format.js";

const OPEN_REASONS = 2;
const OPEN_DECISIONS = 6;
const TONES = { keep: "good", roll_back: "warn", reject: "warn" };
const IDLE = {
  off: "Tuning is off.",
  advise: "It only advises. With tuning.mode: auto, it would retune the engines by itself.",
};

const list = (texts) => h("ul", texts.map((text) => h("li", text)));
const change = (ratio) => `${ratio < 1 ? "−" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
const pairs = (figures, show) => Object.entries(figures).map(([name, value]) => show(name, value)).join(", ");

export function adviceView(advice) {
  const several = advice.models?.length > 1;
  return [
    heading("What to change", !several && trust(advice)),
    several ? advice.models.map((each) => [h("div.heading.model", h("h3", each.model), trust(each)), words(each)]) : words(advice),
    h("div.change", advice.change && [h("div.heading", h("h3", "The change to make"), h("button.copy", { type: "button" }, "Copy")), h("pre", advice.change)]),
  ];
}

const trust = ({ confident, engines_lacking }) =>
  engines_lacking ? badge("short of capacity", "bad") : badge(confident ? "confident" : "not confident", confident ? "good" : "warn");

function words({ summary, reasons }) {
  const more = reasons.slice(OPEN_REASONS);
  return [
    h("p.summary", summary),
    list(reasons.slice(0, OPEN_REASONS)),
    h("div", more.length > 0 && h("details", h("summary", plural(more.length, "more reason")), list(more))),
  ];
}

/** The clipboard is closed to a page that is served over plain HTTP, which can still copy a selection. */
export function copyChange({ target }) {
  if (!target.matches(".copy")) return;
  getSelection().selectAllChildren(target.closest(".change").querySelector("pre"));
  if (document.execCommand("copy")) target.textContent = "Copied";
}

/** `decisions` are all of them, newest first. */
export function tunerView({ mode, activity, waiting, trial, total_gain }, decisions) {
  const kept = decisions.filter(({ action }) => action === "keep").length;
  const earlier = decisions.slice(OPEN_DECISIONS);
  const total = kept > 0 && `${plural(kept, "change")} kept, for ${change(total_gain)} in all, as the trials measured it`;
  return [
    heading("Tuner", badge(mode, mode === "auto" ? "good" : "")),
    h("p.activity", (activity ?? waiting) && `Now: ${activity ?? waiting}`),
    h("div.trial", trial && progress(trial)),
    h("p.activity.total", total),
    h("div", decisions.length ? decisions.slice(0, OPEN_DECISIONS).map(decision) : nothing(IDLE[mode] ?? "No decisions yet")),
    earlier.length > 0 && h("details.earlier", h("summary", plural(earlier.length, "earlier decision")), h("div", earlier.map(decision))),
  ];
}

function progress({ engine, from, to, phase, requests, wanted_requests, seconds, timeout }) {
  const count = `${number(requests)} of ${number(wanted_requests)} requests · ${span(seconds)} of at most ${span(timeout)}`;
  return [
    h("p", h("b", engine), ` ${from} → ${to} `, badge(phase.replaceAll("_", " "))),
    h("progress", { max: wanted_requests, value: requests, "aria-label": "Requests of the trial" }),
    h("p.quiet.small", count),
  ];
}

function decision({ time, engine, action, from, to, reason, evidence }) {
  const said = inWords(evidence);
  return h(
    "details.decision",
    h(
      "summary",
      h("span", badge(action.replace("_", " "), TONES[action]), " ", h("b", engine), ` ${from} → ${to}`, evidence.gain != null && ` (${change(evidence.gain)})`),
      h("span.quiet.small", `${date(time)}, ${clock(time)} · ${reason}`),
    ),
    list(said.length ? said : ["No figures were taken."]),
  );
}

function inWords(evidence) {
  const { requests, load, gain, gain_range: range, expected_gain: expected, tokens_per_second: speed, mix, planned_pool: pool } = evidence;
  const { tokens_per_step: tokens, tokens_per_second_at_like_load: speeds } = evidence;
  return [
    requests != null && `The candidate answered ${plural(requests, "request")}.`,
    load != null && `The pool had about ${number(load)} requests at a time${speed ? `, and made ${number(speed)} tokens a second` : ""}.`,
    mix && `The traffic was ${pairs(mix, (name, share) => `${percent(share)} ${name}`)}.`,
    expected != null && `This one restart was expected to give ${change(expected)}.`,
    pool && `The plan was a pool of ${pool.join(", ")}.`,
    gain != null && `With it, the pool's throughput changes by ${change(gain)}${range ? ` (${range.map(change).join(" to ")})` : ""}.`,
    tokens && `It made these tokens a step: ${pairs(tokens, (name, value) => `${fixed(value)} on ${name}`)}.`,
    speeds && `At like load, one engine makes these tokens a second: ${pairs(speeds, (name, value) => `${number(value)} with ${name}`)}.`,
  ].filter(Boolean);
}
