"""The report's pictures, as inline SVG and tables. Every name in them is escaped."""

from collections.abc import Mapping, Sequence
from html import escape
from math import ceil, floor

from engines.sweep.results import Result

_WIDTH, _HEIGHT = 400, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 14, 12, 42
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def series_of(result: Result) -> str:
    """The curve that a result lies on: its method, with the suffix of a second config."""
    setting = result.engine.setting
    return setting.method + result.engine.name.removeprefix(setting.label)


def colours(results: Sequence[Result]) -> dict[str, str]:
    names = sorted({series_of(each) for each in results if each.engine.setting.speculates})
    return {name: _COLOURS[at % len(_COLOURS)] for at, name in enumerate(names)}


def legend(palette: Mapping[str, str]) -> str:
    keys = "".join(
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in palette.items()
    )
    return f'<p class="legend">{keys}<span><i class="plain"></i>plain</span></p>'


def speedup_ticks(results: Sequence[Result]) -> list[float]:
    """Round values that span the results, their spread and 1, so that charts can share an axis."""
    ends = [1.0] + [r.speedup + side * (r.speedup_sd or 0) for r in results for side in (-1, 1)]
    low, high = max(min(ends) - 0.02, 0), max(ends) + 0.02
    step = next((s for s in (0.05, 0.1, 0.25, 0.5, 1, 2) if (high - low) / s <= 6), ceil(high / 5))
    return [at * step for at in range(floor(low / step), ceil(high / step) + 1)]


def curves(results: Sequence[Result], palette: Mapping[str, str], ticks: Sequence[float]) -> str:
    """Speedup by length, a curve for each method. Bars reach one standard deviation."""
    lengths = sorted({_length(each) for each in results})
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
        points = sorted((each for each in results if series_of(each) == name), key=_length)
        line = " ".join(f"{x(_length(each))},{y(each.speedup)}" for each in points)
        parts.append(f'<g stroke="{colour}" fill="{colour}"><polyline points="{line}"/>')
        for each in points:
            at, value, spread = x(_length(each)), each.speedup, each.speedup_sd or 0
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


def heatmap(results: Sequence[Result]) -> str:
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


def _length(result: Result) -> int:
    return result.engine.setting.length or len(result.decoding.per_position)
