"""A sweep's CSV, or the published one, as points for the planner or rows for the simulator."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from engines.files import UsageError
from engines.launch import catalog
from engines.launch.catalog import canonical_method
from engines.published import Measurement, SweptLoad
from engines.sweep.journal import FORMAT_VERSION, UNKNOWN
from engines.sweep.sheets import SheetRow, read_sheet
from policies.planning.curves import Point
from policies.planning.lengths import UNDECLARED, looks_up, steady_positions
from policies.requests import canonical_name
from policies.settings import INFERRED, PLAIN, Setting

MAX_LENGTH = 64
MAX_SETTINGS = 256
_LENGTH = "num_speculative_tokens"
_MOST_SPEEDUP = 100
_NAME_ONE = "give --target, with one of"


class _Config(msgspec.Struct):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_LENGTH)] | None = None


@dataclass(frozen=True, slots=True)
class Results:
    target: str
    points: list[Point]
    remarks: list[str]


def read_results(path: Path, target: str | None, cure: str = _NAME_ONE) -> Results:
    rows = read_sheet(path, ("method", _LENGTH))
    # A row with neither is a note or a total.
    rows = [row for row in rows if row.text("method") or row.text("speculative")]
    rows = [row for row in rows if _is_a_fixed_setting(row)]
    target, rows = _of_target(path, rows, target, cure)
    marked = any("," in row.text(name) for row in rows for name in ("speedup", "acceptance_rate"))
    found = [_point(row, target, "," if marked else ".") for row in rows]
    points = [point for point in found if point]
    if not points:
        raise UsageError(f"{path} has no speedup, nor tok_s with baseline_tok_s, for {target}")
    if len({point.setting for point in points}) > MAX_SETTINGS:
        raise UsageError(f"{path} has more than {MAX_SETTINGS} settings for {target}")
    remarks = []
    if missing := len(found) - len(points):
        remarks.append(f"{missing} of the file's rows have no speedup, and were left out.")
    if any(row.text("simulated").lower() == "true" for row in rows):
        remarks.append("These figures are from simulated engines.")
    return Results(target, points, remarks)


def names_a_sweep(target: str) -> bool:
    return target.lower().endswith(".csv") or os.path.isfile(target)  # noqa: PTH113  never raises


def read_measurements(path: Path) -> tuple[Measurement, ...]:
    """What the simulator takes in place of a published target's rows, plain ones included."""
    results = read_results(path, None, "keep the rows of one of")
    rows = tuple(filter(None, (_measurement(results.target, each) for each in results.points)))
    if not any(row.method == PLAIN for row in rows):
        raise UsageError(
            f"{path} has no {PLAIN} row with a concurrency and a step_ms or tpot_ms, "
            "which a simulation needs; `draftgate sweep` writes them"
        )
    return rows


def _measurement(target: str, point: Point) -> Measurement | None:
    setting, batch = point.setting, point.concurrency
    tokens = point.tokens_per_step or 1 + sum(point.per_position)
    step = point.step_time or (point.tpot or 0.0) * tokens
    if not (batch and step and (setting.length or not setting.speculates)):
        return None
    shares = (point.per_position or steady_positions(tokens, setting.length))[: setting.length]
    shares += (0.0,) * (setting.length - len(shares))
    prompt, speed = point.prompt_tokens or 0.0, batch * tokens / step
    context = prompt + (point.output_tokens or 0.0) / 2
    return Measurement(
        *(target, "", setting.method, point.dataset, point.workload, setting.length),
        *(speed / point.speedup, speed, point.speedup, tokens),
        acceptance_rate=sum(shares) / max(setting.length, 1),
        per_position=shares,
        load=SweptLoad(batch, step, context, prompt, point.ttft, point.kv_tokens),
    )


def lacks_checkpoint(setting: Setting) -> bool:
    needs_one = setting.speculates and setting.method not in ("mtp", INFERRED)
    return needs_one and not looks_up(setting) and not setting.drafter


def _is_a_fixed_setting(row: SheetRow) -> bool:
    """A live engine is not, nor is one pinned at 0, which no launch can be set to."""
    mode = row.text("length_mode")
    return mode != "live" and (mode != "pinned" or bool(row.ratio(_LENGTH)))


def _of_target(
    path: Path, rows: list[SheetRow], wanted: str | None, cure: str
) -> tuple[str, list[SheetRow]]:
    targets: dict[str, list[SheetRow]] = {}
    name = ""
    for row in rows:
        name = row.text("target") or name  # a merged cell has its text in the first row only
        targets.setdefault(name.casefold(), []).append(
            replace(row, cells={**row.cells, "target": name})
        )
    if not targets:
        raise UsageError(f"{path} has a header but no rows")
    target, key = choose_target(
        str(path), [own[0].text("target") for own in targets.values()], wanted, cure
    )
    return target, targets[key]


def choose_target(
    source: str, found: Sequence[str], wanted: str | None, cure: str = _NAME_ONE
) -> tuple[str, str]:
    """The name of the target that is meant, and that name in lower case as `found` has it."""
    names = {name.casefold(): name for name in found}
    asked = (wanted or "").strip().casefold()
    matches = [key for key in names if key == asked and asked]
    matches = matches or [key for key in names if not asked or key.endswith(f"/{asked}")]
    if list(names) == [""]:
        return wanted or "the target", ""
    if len(matches) == 1:
        return names[matches[0]], matches[0]
    listed = ", ".join(repr(each) for each in list(names.values())[:20])
    problem = f"has no rows for {wanted!r}" if wanted and not matches else "has several targets"
    raise UsageError(f"{source} {problem}; {cure}: {listed}")


def _point(row: SheetRow, target: str, decimal: str) -> Point | None:
    if (row.ratio("format_version") or 0) > FORMAT_VERSION:
        raise row.mistake("format_version", "is newer than this draftgate reads; upgrade it")

    def amount(column: str, scale: float = 1.0) -> float | None:
        value = row.amount(column, decimal)
        return value * scale if value else None

    setting, speedup = _setting(row, target), row.ratio("speedup")
    if speedup is None and (made := amount("tok_s")) and (baseline := amount("baseline_tok_s")):
        speedup = made / baseline
    if not setting.speculates:
        speedup = 1.0
    if not speedup:
        return None
    if not 1 / _MOST_SPEEDUP < speedup < _MOST_SPEEDUP:
        raise row.mistake("speedup", "can't be a speedup; was its decimal mark lost?")
    column = "tokens_per_step" if row.ratio("tokens_per_step") else "mean_accepted_length"
    tokens = row.ratio(column) or None
    if (
        tokens
        and not 0.99 <= tokens <= (setting.length or MAX_LENGTH) + 1.05
        and setting.speculates
    ):
        raise row.mistake(column, f"must be from 1 to one more than {_LENGTH}")
    concurrency = amount("concurrency")
    return Point(
        setting,
        canonical_name(row.text("workload") or row.text("dataset")) or "all",
        canonical_name(row.text("dataset")),
        speedup,
        tokens and max(tokens, 1.0),
        _positions(row),
        max(round(concurrency), 1) if concurrency else None,
        row.ratio("speedup_sd"),
        amount("ttft_ms", 1e-3),
        amount("tpot_ms", 1e-3),
        amount("output_tokens"),
        amount("kv_cache_tokens"),
        tuple(row.text("flags").split()),
        step_time=amount("step_ms", 1e-3),
        prompt_tokens=amount("prompt_tokens"),
    )


def _setting(row: SheetRow, target: str) -> Setting:
    method = catalog.launched_method(canonical_method(row.text("method")))
    if method == PLAIN:
        return Setting()
    length = row.ratio(_LENGTH)
    if length is None or length % 1 or length > MAX_LENGTH:
        raise row.mistake(_LENGTH, f"must be a whole number up to {MAX_LENGTH}")
    if text := row.text("speculative"):
        try:
            setting = Setting.from_config(_config(text))
        except (ValueError, RecursionError):
            raise row.mistake("speculative", "is not a speculative config in JSON") from None
        return replace(setting, length=int(length) or setting.length)
    if method == UNKNOWN:
        return Setting(INFERRED, int(length), None, json.dumps({UNDECLARED: row.text("setting")}))
    if not re.fullmatch(r"[a-z0-9_]+", method):
        raise row.mistake("method", "is not the name of a method, such as eagle3")
    if not length:
        raise row.mistake(_LENGTH, f"is only for method {PLAIN}")
    return setting_for(method, int(length), target)


def _config(text: str) -> dict[str, Any]:
    config = msgspec.json.decode(text, type=dict[str, Any])
    known = msgspec.convert(config, _Config, strict=False)
    if not (known.method or known.model):
        raise ValueError
    method = known.method and canonical_method(known.method)
    return config | {"method": method, _LENGTH: known.num_speculative_tokens}


def setting_for(method: str, length: int, target: str) -> Setting:
    """The catalog supplies the checkpoint and the options that a file leaves out, and no figure."""
    recipe = catalog.find(target)
    known = catalog.NGRAM if method == catalog.NGRAM.name else recipe and recipe.method(method)
    return known.setting(length) if known else Setting(method, length)


def _positions(row: SheetRow) -> tuple[float, ...]:
    text = re.sub(r"\s+%", "%", row.text("per_position").strip("[]'"))
    words = [word.strip(",;").replace(",", ".") for word in text.split()]
    shares = [row.parse("per_position", word) for word in words[:MAX_LENGTH]]
    if any(share and share > 1 for share in shares):
        raise row.mistake("per_position", "must be shares from 0 to 1, with spaces between")
    return tuple(share for share in shares if share is not None)
