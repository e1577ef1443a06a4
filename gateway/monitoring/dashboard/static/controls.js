// The operator's controls over the tuner: pause, pin, roll back, approve and reject.

import { adminKey } from "./api.js";
import { badge, h, heading, nothing } from "./dom.js";

const TIMEOUT = 30_000; // ms

let outcome = { text: "", tone: "" }; // of the last order

const button = (label, verb, { engine, all, ask, about = engine } = {}) =>
  h(
    "button",
    {
      type: "button",
      "aria-label": about ? `${label}: ${about}` : null,
      "data-order": JSON.stringify({ verb, engine, all, ask }),
    },
    label,
  );

export function controlsView({ paused, hold, trial, pools, targets, proposals }) {
  const changed = trial || targets.some((target) => target.changes.length);
  const pausing = "Engines restart, and the tuner pauses.";
  return [
    heading("Tuner controls", hold && badge(paused ? "paused" : "outside its windows", "warn", hold)),
    h(
      "p.orders",
      paused ? button("Resume", "resume") : button("Pause", "pause"),
      changed && [
        button("Roll back the last change", "rollback", { ask: `Roll back the last change? ${pausing}` }),
        button("Roll back all", "rollback", { all: true, ask: `Return every engine to what was written for it? ${pausing}` }),
      ],
    ),
    h(`p.${outcome.tone}`, { role: "status" }, outcome.text),
    h("ul", pools.map(({ name, waiting }) => waiting && h("li", h("b", name), `: ${waiting}`))),
    h("div", proposals.map(proposalView)),
    h("div", targets.length ? targets.map(targetView) : nothing("No engine is the tuner's to change.")),
  ];
}

function proposalView({ id, engine, from, to, reason, action, approved, command }) {
  const about = `${to} on ${engine}`;
  const isTrial = action === "try";
  return h(
    "div",
    h(
      "p.orders",
      isTrial && !approved && button("Approve", "approve", { engine: id, about }),
      button("Reject", "reject", { engine: id, about }),
      badge(isTrial ? (approved ? "approved" : "proposed") : "patch to apply", approved ? "good" : "warn"),
      h("span", h("b", engine), ` ${from} → ${to}: ${reason}`),
    ),
    command && h("pre.patch", command),
  );
}

function targetView({ name, setting, difference, pinned, obstacle }) {
  return h(
    "p.orders",
    button(pinned ? "Unpin" : "Pin", pinned ? "unpin" : "pin", { engine: name }),
    h("span", `${difference ?? `${name} runs ${setting}, as written`}.`),
    obstacle && h("span.quiet", `It is left alone: ${obstacle}.`),
  );
}

/** Sends the orders of the buttons in `section`, and calls `done` after each. */
export function takeOrders(section, done) {
  let sending = false; // a double click must not roll back twice
  section.addEventListener("click", async ({ target }) => {
    if (!target.dataset.order || sending) return;
    const { verb, ask, ...order } = JSON.parse(target.dataset.order);
    if (ask && !confirm(ask)) return;
    sending = true;
    const reply = await fetch(`admin/tuning/${verb}`, {
      method: "POST",
      headers: adminKey.get() ? { authorization: `Bearer ${adminKey.get()}` } : {},
      body: JSON.stringify(order),
      redirect: "error",
      signal: AbortSignal.timeout(TIMEOUT),
    }).catch(() => null);
    const body = await reply?.json().catch(() => null);
    const text = body?.message ?? body?.error?.message ?? "The gateway did not answer. The order may not have arrived.";
    outcome = { text, tone: body?.stored ? "" : "bad" };
    await done();
    sending = false;
  });
}
