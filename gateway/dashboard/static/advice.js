// What to change, and what the tuner has done.

import { badge, h, heading, nothing } from "./dom.js";
import { clock, date, gain, plural } from "./format.js";

const OPEN_REASONS = 2;
const MOST_DECISIONS = 6;

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** `advice` is null until the first answer. */
export function adviceView(advice) {
  if (!advice?.summary) return [heading("What to change"), nothing(advice?.problem ?? "Asking the gateway")];
  const { summary, confident, expected_gain, reasons, change } = advice;
  const list = (texts) => h("ul", texts.map((text) => h("li", text)));
  const more = reasons.slice(OPEN_REASONS);
  return [
    heading(
      "What to change",
      expected_gain >= 0.005 && badge(`${gain(expected_gain)} predicted`, confident ? "good" : ""),
      " ",
      badge(confident ? "confident" : "not confident", confident ? "good" : "warn"),
    ),
    h("p.summary", summary),
    list(reasons.slice(0, OPEN_REASONS)),
    h("div", more.length > 0 && h("details", h("summary", plural(more.length, "more reason")), list(more))),
    change && h("details", h("summary", "The change to make"), h("pre", asText(change))),
  ];
}

const IDLE = {
  off: "Tuning is off.",
  advise: "It advises, and restarts nothing. With tuning.mode: auto it would act on its advice.",
  auto: "No decisions yet",
};

export function tunerView({ mode, activity, decisions, problem }) {
  if (problem) return [heading("Tuner"), nothing(problem)];
  const latest = decisions.toSorted((one, other) => other.time - one.time).slice(0, MOST_DECISIONS);
  return [
    heading("Tuner", badge(mode, mode === "auto" ? "good" : "")),
    h("p.activity", activity),
    latest.length ? latest.map(decision) : nothing(IDLE[mode]),
  ];
}

function decision({ time, engine, action, from, to, reason, evidence }) {
  return h(
    "details.decision",
    h(
      "summary",
      h("span", badge(action), " ", h("b", engine), ` ${from} → ${to}`),
      h("span.quiet.small", `${date(time)}, ${clock(time)} · ${reason}`),
    ),
    h("pre", asText(evidence)),
  );
}
