"""The command line of `draftgate init`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from engines.files import printable
from engines.launch import catalog, recipes
from engines.launch.catalog import Target, canonical_method
from engines.launch.gpus import read_gpu_memory
from engines.launch.memory import HOST_GPUS
from gateway.cli.console import option, say
from gateway.cli.init.policy_file import render
from gateway.cli.init.pools import best_of_each_method, starting_pool, with_live_lengths
from gateway.cli.init.serve_line import Served, read_served
from gateway.errors import UsageError
from policies.settings import Setting

DEFAULT_FILE = "draftgate.yaml"


def init(
    target: Annotated[str | None, option("MODEL", "The model to serve.")] = None,
    source: Annotated[
        str | None, option("LINE|FILE", "A `vllm serve` line, or vLLM's YAML, to keep.", "--from")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, show_default="amd-smi's, or 8", help="GPUs in all.")
    ] = None,
    gpus_per_engine: Annotated[
        int | None,
        typer.Option(min=1, show_default="what the model needs", help="Tensor parallelism."),
    ] = None,
    method: Annotated[str | None, typer.Option(help="Run this method on every engine.")] = None,
    draft_model: Annotated[str | None, option("MODEL", "Your own draft checkpoint.")] = None,
    out: Annotated[Path, option("FILE", "Where to write; - is standard output.")] = Path(
        DEFAULT_FILE
    ),
    live_length: Annotated[
        bool, typer.Option(help="Let each engine choose its draft length as it runs.")
    ] = True,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the file.")] = False,
) -> None:
    """Write a commented policy file for a model on MI300X or MI355X."""
    notes: list[str] = []
    served = read_served(source, notes.append) if source else None
    model = _model(target or (served.model if served else None))
    method = catalog.launched_method(canonical_method(method)) if method else None
    draft_model = _name("--draft-model", draft_model) if draft_model else None
    gpus_per_engine = gpus_per_engine or (served.gpus if served else None)
    # What a recipe says of its own flags doesn't hold for the user's.
    note = (lambda text: None) if served else notes.append
    try:
        recipe = recipes.resolve(model, note, method, draft_model, gpus_per_engine)
    except recipes.RecipeError as error:
        raise UsageError(str(error)) from None
    kept = served.setting if served and not (method or draft_model) else Setting()
    if served:
        recipe = _as_served(recipe, served, kept)
    engines = _engines(recipe, gpus, notes)

    if kept.speculates:
        pool = [kept] * engines
    elif name := recipe.methods[0].name if draft_model else method:
        choices = {each.method: each for each in best_of_each_method(recipe)}
        pool = [choices.get(name, Setting())] * engines
    else:
        pool = starting_pool(recipe, engines)
    if live_length:
        pool = with_live_lengths(recipe, pool, lengthen=not kept.speculates)
    notes = [*map(printable, notes)]
    for text in notes:
        say(f"note: {text}")
    if str(out) == "-":
        print(render(recipe, pool, DEFAULT_FILE, notes), end="")
        return
    _write(out, render(recipe, pool, out.name if out.name.isprintable() else "FILE", notes), force)
    counts = ", ".join(f"{count} × {setting.label}" for setting, count in Counter(pool).items())
    print(f"Wrote {out}: {counts}.\nNext: draftgate check {quote(str(out))}")


def _model(target: str | None) -> str:
    if target and target.strip():
        return _name("--target", target)
    listed = "".join(
        f"\n  {each.model:40} {each.gpus} × {each.hardware}  "
        + ", ".join(method.name for method in each.methods)
        + ("" if catalog.find(each.model) else " (not measured)")
        for each in (catalog.TARGETS | catalog.UNMEASURED).values()
    )
    raise UsageError(f"name a model with --target. Any will do, and these have recipes:{listed}")


def _name(flag: str, text: str) -> str:
    if (text := text.strip()).startswith("-") or not text.isprintable():
        raise UsageError(f"{flag} {text!r} is neither a model's name nor a folder")
    return text


def _as_served(recipe: Target, served: Served, kept: Setting) -> Target:
    """With the user's own flags, and their drafter among the candidates."""
    methods = list(recipe.methods)
    own = recipe.method(kept.method)
    config = kept.to_config() or {}
    if kept.length and "method" in config and not (own and own.checkpoint == kept.drafter):
        for key in ("method", "model", "num_speculative_tokens"):
            config.pop(key, None)
        usual = catalog.bare_method(kept.method).lengths
        lengths = (*(each for each in usual if each < kept.length), kept.length)
        methods = [each for each in methods if each is not own]
        methods.insert(0, catalog.Method(kept.method, kept.drafter, lengths, None, config))
    env = {**recipe.env, **served.env}
    return replace(recipe, methods=tuple(methods), args=served.args, env=env)


def _engines(recipe: Target, gpus: int | None, notes: list[str]) -> int:
    seen = len(read_gpu_memory())
    gpus = gpus or seen or HOST_GPUS
    if (wanted := max(gpus, recipe.gpus)) > (most := max(seen, HOST_GPUS)):
        raise UsageError(
            f"the gateway launches engines on its own host, which has at most {most} GPUs, not "
            f"{wanted}. For several hosts, see docs/guides/kubernetes.md."
        )
    engines, spare = divmod(gpus, recipe.gpus)
    if not engines:
        raise UsageError(
            f"an engine of {recipe.model} takes {recipe.gpus} GPUs, and there are {gpus}; "
            "raise --gpus, or lower --gpus-per-engine"
        )
    if spare:
        notes.append(f"{spare} of the {gpus} GPUs stay unused, as an engine takes {recipe.gpus}")
    return engines


def _write(path: Path, text: str, force: bool) -> None:
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists; choose another --out, or add --force") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
