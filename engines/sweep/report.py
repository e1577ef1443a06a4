"""The sweep's report: one HTML file with no script, which asks for nothing from outside."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files

from engines.sweep import charts, summary
from engines.sweep.journal import Journal
from engines.sweep.results import Result

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_TERMS = {
    "tokens/s, speedup": "Output tokens over a round's time, and that over the plain engine's on "
    "the same prompts. ± and the bars are one standard deviation between repeats.",
    "TTFT, TPOT": "The median time to the first token, and for each token after it.",
    "accepted": "The mean accepted length: 1 plus the draft tokens accepted in a step. Steps "
    "that had no draft count too.",
    "rate": "The share of drafted tokens that were accepted.",
    "draft ms": "How much longer a step takes than a plain one, for drafting and verifying.",
    "greedy": "Greedy answers equal to the baseline's, of those compared. Rounding moves a few "
    "apart; the plain row shows how many batching alone does.",
    "position": "The percentage of all steps that accepted the draft up to that position.",
}


def to_html(journal: Journal, results: Sequence[Result]) -> str:
    target, cells = escape(journal.conditions.target), summary.by_cell(results)
    style = files("engines.sweep").joinpath("report.css").read_text(encoding="utf-8")
    simulated = any(each.engine.simulated for each in results)
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>Sweep of {target}</title><style>{style}</style>',
        f"</head><body><h1>Sweep of {target}</h1>",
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


def _conditions(journal: Journal, results: Sequence[Result]) -> str:
    conditions = journal.conditions
    hardware = ", ".join(sorted({each.engine.hardware for each in results}))
    temperature = "each prompt's own" if conditions.temperature is None else conditions.temperature
    return (
        f"Hardware: {hardware} · repeats: {conditions.repeats} · answers: up to "
        f"{conditions.max_tokens} tokens · temperature: {temperature}"
    )


def _table(head: Iterable[str], rows: Iterable[Iterable[str]], kind: str, best: int = -1) -> str:
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in head) + "</tr>"]
    for at, row in enumerate(rows):
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        lines.append(f'<tr class="best">{cells}</tr>' if at == best else f"<tr>{cells}</tr>")
    return f'<div class="scroll"><table class="{kind}">{"".join(lines)}</table></div>'


def _fastest(cells: Mapping[tuple[str, int], Sequence[Result]]) -> str:
    loads = sorted({concurrency for _, concurrency in cells})
    rows = [
        [name, *(summary.verdict(cells[name, at]) if (name, at) in cells else "-" for at in loads)]
        for name in dict.fromkeys(name for name, _ in cells)
    ]
    head = ["workload", *(f"concurrency {each}" for each in loads)]
    return "<h2>Fastest setting</h2>" + _table(head, rows, "words")


def _problems(journal: Journal, results: Sequence[Result]) -> str:
    items = [f"<li>{escape(words)}</li>" for words in summary.warnings(journal, results)]
    for name, reason in journal.failures.items():
        first, _, log = reason.partition("\n")
        more = f"<details><summary>Log</summary><pre>{escape(log)}</pre></details>" if log else ""
        items.append(f"<li><b>{escape(name)} failed:</b> {escape(first)}{more}</li>")
    return f'<h2>Warnings</h2><ul class="notice">{"".join(items)}</ul>' if items else ""


def _workload(name: str, results: Sequence[Result]) -> str:
    own = [each for each in results if each.workload == name]
    palette, ticks = charts.colours(results), charts.speedup_ticks(own)
    columns = summary.columns(results)
    parts = [f'<h2>{escape(name)} <span class="muted">from {escape(own[0].dataset)}</span></h2>']
    for (_, concurrency), cell in summary.by_cell(own).items():
        plain, drafting = cell[0], cell[1:]
        parts.append(
            f'<section><h3>Concurrency {concurrency} <span class="muted">{plain.requests} requests'
            f" a setting, averaging {plain.prompt_tokens:,.0f} tokens in and "
            f"{plain.output_tokens:,.0f} out</span></h3>"
        )
        if drafting:
            parts.append(
                '<div class="figures"><figure><figcaption>Speedup by length</figcaption>'
                f"{charts.curves(drafting, palette, ticks)}{charts.legend(palette)}</figure>"
                '<figure class="scroll"><figcaption>Acceptance by position, % of steps</figcaption>'
                f"{charts.heatmap(drafting)}</figure></div>"
            )
        rows = [[shown(each) for shown in columns.values()] for each in cell]
        best = max(range(len(cell)), key=[each.speedup for each in cell].__getitem__)
        parts.append(_table(columns, rows, "numbers", best) + "</section>")
    return "\n".join(parts)


def _settings(journal: Journal) -> str:
    rows = [
        [
            engine.name,
            f"{engine.kv_cache_tokens:,}" if engine.kv_cache_tokens else "-",
            json.dumps(engine.speculative) if engine.speculative else "none",
        ]
        for engine in journal.engines.values()
    ]
    head = ["setting", "KV cache tokens", "speculative config"]
    return "<h2>Settings</h2>" + _table(head, rows, "words")
