"""The sweep's report: one HTML file with no script, which asks for nothing from outside."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from math import ceil, floor
from operator import attrgetter

from engines.sweep import summary
from engines.sweep.journal import Journal
from engines.sweep.results import SweepResult

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_TERMS = {
    "tokens/s, speedup": "Output tokens over a round's time, and that over the plain engine's on "
    "the same prompts. ± and the bars are one standard deviation between repeats.",
    "tie": "It is within one standard deviation of the fastest setting, or within 1%.",
    "TTFT, TPOT": "The median time to the first token, and for each token after it.",
    "accepted": "The acceptance length: 1 plus the draft tokens accepted in a step. Steps "
    "that had no draft count too.",
    "rate": "The share of drafted tokens that were accepted.",
    "draft ms": "How much longer a step takes than a plain one, for drafting and verifying.",
    "greedy": "Greedy answers equal to the baseline's, of those compared. Rounding moves a few "
    "apart; the plain row shows how many batching alone does.",
    "position": "The percentage of all steps that accepted the draft up to that position.",
}
_WIDTH, _HEIGHT = 400, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 14, 12, 42
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def to_html(journal: Journal, results: Sequence[SweepResult]) -> str:
    target, cells = escape(journal.conditions.target), summary.by_cell(results)
    simulated = any(each.engine.simulated for each in results)
    parts = [
        page_head(f"Sweep of {journal.conditions.target}"),
        f"<h1>Sweep of {target}</h1>",
        f'<p class="muted">{escape(_conditions(journal, results))}</p>',
        f'<p class="notice">{summary.SIMULATED}</p>' if simulated else "",
        _fastest(cells),
        _problems(journal, results),
        *(_workload(name, results) for name in dict.fromkeys(name for name, _ in cells)),
        _settings(journal),
        "<h2>Terms</h2><dl>",
        *(f"<dt>{term}</dt><dd>{meaning}</dd>" for term, meaning in _TERMS.items()),
        "</dl></body></html>",
    ]
    return "\n".join(parts) + "\n"


def page_head(title: str) -> str:
    """All of a page that comes before its contents."""
    style = files("engines.sweep").joinpath("report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{style}</style>\n'
        "</head><body>"
    )


def _conditions(journal: Journal, results: Sequence[SweepResult]) -> str:
    conditions = journal.conditions
    hardware = ", ".join(sorted({each.engine.hardware for each in results}))
    temperature = "each prompt's own" if conditions.temperature is None else conditions.temperature
    return (
        f"Hardware: {hardware} · repeats: {conditions.repeats} · answers: up to "
        f"{conditions.max_tokens} tokens · temperature: {temperature}"
    )


def html_table(
    head: Iterable[str], rows: Iterable[Iterable[str]], kind: str, best: Container[int] = ()
) -> str:
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in head) + "</tr>"]
    for at, row in enumerate(rows):
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        lines.append(f'<tr class="best">{cells}</tr>' if at in best else f"<tr>{cells}</tr>")
    return f'<div class="scroll"><table class="{kind}">{"".join(lines)}</table></div>'


def _fastest(cells: Mapping[tuple[str, int], Sequence[SweepResult]]) -> str:
    loads = sorted({concurrency for _, concurrency in cells})
    rows = [
        [name, *(summary.verdict(cells[name, at]) if (name, at) in cells else "-" for at in loads)]
        for name in dict.fromkeys(name for name, _ in cells)
    ]
    head = ["workload", *(f"concurrency {each}" for each in loads)]
    return "<h2>Fastest setting</h2>" + html_table(head, rows, "words")


def _problems(journal: Journal, results: Sequence[SweepResult]) -> str:
    items = [f"<li>{escape(words)}</li>" for words in summary.warnings(journal, results)]
    for name, reason in journal.failures.items():
        first, _, log = reason.partition("\n")
        more = f"<details><summary>Log</summary><pre>{escape(log)}</pre></details>" if log else ""
        items.append(f"<li><b>{escape(name)} failed:</b> {escape(first)}{more}</li>")
    return f'<h2>Warnings</h2><ul class="notice">{"".join(items)}</ul>' if items else ""


def _workload(name: str, results: Sequence[SweepResult]) -> str:
    own = [each for each in results if each.workload == name]
    palette, ticks = _colours(results), _ticks(own)
    columns = summary.columns(results)
    parts = [f'<h2>{escape(name)} <span class="muted">from {escape(own[0].dataset)}</span></h2>']
    for (_, concurrency), cell in summary.by_cell(own).items():
        plain, drafting = cell[0], cell[1:]
        parts.append(
            f'<section><h3>Concurrency {concurrency} <span class="muted">{plain.requests} requests'
            f" a setting, averaging {plain.prompt_tokens:,.0f} tokens in and "
            f"{plain.output_tokens:,.0f} out</span></h3>"
        )
        if fixed := [each for each in drafting if not each.engine.setting.live]:
            parts.append(
                '<div class="figures"><figure><figcaption>Speedup by length</figcaption>'
                f"{_curves(fixed, palette, ticks)}{_legend(palette)}</figure>"
                '<figure class="scroll"><figcaption>Acceptance by position, % of steps</figcaption>'
                f"{_heatmap(drafting)}</figure></div>"
            )
        rows = [[shown(each) for shown in columns.values()] for each in cell]
        best = [cell.index(each) for each in summary.leaders(cell)]
        for at in best if len(best) > 1 else ():
            rows[at][0] += " (tie)"
        parts.append(html_table(columns, rows, "numbers", best) + "</section>")
    return "\n".join(parts)


def _settings(journal: Journal) -> str:
    rows = [
        [
            engine.name,
            engine.url or "launched by the sweep",
            f"{engine.kv_cache_tokens:,}" if engine.kv_cache_tokens else "-",
            engine.length_mode + (f", of up to {engine.longest}" if engine.longest else ""),
            json.dumps(engine.speculative) if engine.speculative else "none",
        ]
        for engine in journal.engines.values()
    ]
    head = ["setting", "engine", "KV cache tokens", "length", "speculative config"]
    return "<h2>Settings</h2>" + html_table(head, rows, "words")


def _series(result: SweepResult) -> str:
    """The curve that a result lies on: its method, with the suffix of a second config."""
    return result.engine.setting.method + "".join(result.engine.name.partition(".")[1:])


def _colours(results: Sequence[SweepResult]) -> dict[str, str]:
    names = sorted({_series(each) for each in results if each.engine.setting.speculates})
    return {name: _COLOURS[at % len(_COLOURS)] for at, name in enumerate(names)}


def _legend(palette: Mapping[str, str]) -> str:
    keys = "".join(
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in palette.items()
    )
    return f'<p class="legend">{keys}<span><i class="plain"></i>plain</span></p>'


def _ticks(results: Sequence[SweepResult]) -> list[float]:
    """Round values that span the results, their spread and 1, so that charts can share an axis."""
    ends = [1.0] + [r.speedup + side * (r.speedup_sd or 0) for r in results for side in (-1, 1)]
    low, high = max(min(ends) - 0.02, 0), max(ends) + 0.02
    step = next((s for s in (0.05, 0.1, 0.25, 0.5, 1, 2) if (high - low) / s <= 6), ceil(high / 5))
    return [at * step for at in range(floor(low / step), ceil(high / step) + 1)]


def _curves(
    results: Sequence[SweepResult], palette: Mapping[str, str], ticks: Sequence[float]
) -> str:
    """Speedup by length, a curve for each method. Bars reach one standard deviation."""
    lengths = sorted({each.length for each in results})
    first, last = lengths[0] - 0.6, lengths[-1] + 0.6

    def x(length: float) -> float:
        return round(_LEFT + (length - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(speedup: float) -> float:
        share = (max(speedup, ticks[0]) - ticks[0]) / (ticks[-1] - ticks[0])
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>'
        f'<text x="{_LEFT - 7}" y="{y(tick) + 4}" text-anchor="end">{tick:.3g}×</text>'
        for tick in ticks
    ]
    parts += [f'<text x="{x(each)}" y="{_HEIGHT - 25}">{each}</text>' for each in lengths]
    parts.append(f'<text x="{x((first + last) / 2)}" y="{_HEIGHT - 6}">draft length</text>')
    parts.append(f'<path class="baseline" d="M{_LEFT} {y(1)}H{_WIDTH - _RIGHT}"/>')
    for name, colour in palette.items():
        points = sorted(
            (each for each in results if _series(each) == name), key=attrgetter("length")
        )
        line = " ".join(f"{x(each.length)},{y(each.speedup)}" for each in points)
        parts.append(f'<g stroke="{colour}" fill="{colour}"><polyline points="{line}"/>')
        for each in points:
            at, value, spread = x(each.length), each.speedup, each.speedup_sd or 0
            parts.append(
                f'<path d="M{at - 3} {y(value - spread)}h6m-3 0V{y(value + spread)}m-3 0h6"/>'
                f'<circle cx="{at}" cy="{y(value)}" r="3.5">'
                f"<title>{escape(each.engine.name)}: {value:.2f}×</title></circle>"
            )
        parts.append("</g>")
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" text-anchor="middle" '
        f'aria-label="Speedup by draft length">{"".join(parts)}</svg>'
    )


def _heatmap(results: Sequence[SweepResult]) -> str:
    """A row for each setting, and a column for each position in its draft."""
    rows = [each for each in results if each.decoding.per_position]
    if not rows:
        return '<p class="muted">The engines reported no acceptance by position.</p>'
    width = max(len(each.decoding.per_position) for each in rows)
    head = "".join(f"<th>{position}</th>" for position in range(1, width + 1))
    body = "".join(
        f"<tr><th>{escape(each.engine.name)}</th>"
        + "".join(map(_cell, each.decoding.per_position))
        + "</tr>"
        for each in rows
    )
    return f'<table class="heat"><tr><th>position</th>{head}</tr>{body}</table>'


def _cell(share: float) -> str:
    ink = "#fff" if share > 0.55 else "#10202e"
    shade = f"hsl(207 75% {97 - 68 * min(share, 1):.0f}%)"
    return f'<td style="background:{shade};color:{ink}">{share * 100:.0f}</td>'
