"""`draftgate train`: fills in what it was not told, trains, and says how to judge the drafter."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize

from engines.launch import catalog, flags
from engines.launch.catalog import canonical_method
from engines.launch.command import Launch
from engines.launch.process import free_port
from engines.training import TrainingError, folder, runner
from engines.training.dataset import MANIFEST, TRAIN, Dataset, read_dataset
from engines.training.models import (
    METHODS,
    DecoderShape,
    Drafter,
    Unreadable,
    published_drafter,
    read_json,
)
from engines.training.stages import OWN_FLAGS, Training
from gateway.cli.console import option, run_resumable, say
from gateway.cli.export import Export
from gateway.cli.train import results
from gateway.config import Config, load_config
from gateway.errors import UsageError
from policies.requests import canonical_name
from policies.settings import Setting

MIN_SAMPLES = 10  # the trainer validates on a tenth of them

_UNKNOWN_LAYERS = ("DRAFTER_LAYERS", "LAST_LAYER")


class HiddenStates(StrEnum):
    ONLINE = "online"
    OFFLINE = "offline"


def train(
    data: Annotated[Path, typer.Argument(metavar="DIR", help="What `draftgate export` wrote.")],
    method: Annotated[str, typer.Option(help="eagle3, dflash, dspark or mtp.")] = "eagle3",
    out: Annotated[
        Path | None, option("DIR", "The training's folder.", default="DIR/METHOD")
    ] = None,
    model: Annotated[str | None, option("MODEL", "The target.", default="the exported one")] = None,
    config: Annotated[Path | None, option("FILE", "Launch vLLM as this policy file does.")] = None,
    workload: Annotated[
        str | None, option("NAME", "First export it, from that file's captures into DIR.")
    ] = None,
    offer: Annotated[
        bool, typer.Option("--offer", help="Add the drafter to that file's `tuning.candidates`.")
    ] = False,
    start: Annotated[
        str | None,
        typer.Option("--from", show_default="the published one", help="The drafter to start from."),
    ] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Use new weights.")] = False,
    hidden_states: Annotated[
        HiddenStates, typer.Option(help="Make them while training, or all first, on disk.")
    ] = HiddenStates.ONLINE,
    server_gpus: Annotated[str, option("0,1", "For hidden states.", default="the engine's")] = "",
    trainer_gpus: Annotated[str, option("2,3", "To train.", default="the next, if online")] = "",
    seq_length: Annotated[int, typer.Option(min=16, help="Tokens of a sample, at most.")] = 8192,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the samples.")] = 3,
    speculators: Annotated[str, option("PATH", "The trainer's command.")] = "speculators",
    vllm_args: Annotated[str, option("FLAGS", "More flags for vLLM.")] = "",
    trainer_args: Annotated[str, option("FLAGS", "More flags for the trainer.")] = "",
    check_disk: Annotated[bool, typer.Option(help="Stop if the estimate does not fit.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the commands.")] = False,
) -> None:
    """Train a drafter on exported traffic. Run it again to resume."""
    if (method := canonical_method(method)) not in METHODS:
        raise UsageError(f"{method!r} cannot be trained; --method is one of: {', '.join(METHODS)}")
    if from_scratch and start:
        raise UsageError("give --from or --from-scratch, not both")
    if from_scratch and method == "mtp":
        raise UsageError("MTP starts from the target's own head; leave out --from-scratch")
    if (workload or offer) and not config:
        raise UsageError("--workload and --offer need the gateway's policy file, as --config")
    policy = load_config(config) if config else None
    offline, out = hidden_states is HiddenStates.OFFLINE, out or data / method
    try:
        if policy and workload:
            _export(policy, data, canonical_name(workload), model)
        dataset = read_dataset(data)
        engine = _engine(model or dataset.manifest.model, policy, vllm_args, server_gpus)
        if not from_scratch:
            start = start or published_drafter(engine.model, method)
        beside = engine.gpus if offline else (max(engine.gpus) + 1,)
        training = Training(
            data=data.absolute(),
            out=out.absolute(),
            method=method,
            engine=engine,
            port=free_port(),
            drafter=Drafter(_resolved(start)) if start else None,
            layers=_UNKNOWN_LAYERS,
            offline=offline,
            gpus=_gpus(trainer_gpus, "--trainer-gpus") or beside,
            seq_length=seq_length,
            epochs=epochs,
            command=speculators,
            trainer_args=_words(trainer_args, "--trainer-args"),
        )
        training, fits = _review(training, dataset, dry_run)
        if dry_run:
            _show_commands(training)
        else:
            _run(training, dataset, fits or not check_disk)
            results.write_sweep_policy(training, policy)
        results.show_candidate(training)
        if offer and config and policy and not dry_run:
            results.offer(training, config, policy)
    except TrainingError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{error.filename or out}: {error.strerror}") from None


def _export(config: Config, data: Path, workload: str, model: str | None) -> None:
    """Only once, since a training can't resume on other samples."""
    if (data / MANIFEST).exists():
        if (held := read_dataset(data).manifest.workload) != workload:
            raise UsageError(f"{data} is an export of {held or 'all workloads'}; name a new folder")
        print(f"Using the export in {data}. For newer traffic, name a new folder.")
        return
    if not config.capture.directory:
        raise UsageError("nothing is captured; add `capture: {directory: traffic}`, and wait")
    names = [each.served_models[0] for each in config.launches if each.model == model]
    export = Export(config.capture.directory, data, next(iter(names), model), workload)
    print(f"Exported {export.run().lines[TRAIN]:,} samples of {workload} to {data}.")


def _engine(model: str | None, config: Config | None, args: str, gpus: str) -> Launch:
    """A plain engine of the target: as the policy file launches it, or as the catalog would."""
    if not model:
        raise UsageError("name the model that wrote these answers with --model")
    launches = config.launches if config else []
    engine = next((each for each in launches if model in (each.model, *each.served_models)), None)
    if not engine:
        engine = catalog.recipe(model).launch(Path())
        if config:
            common = config.launch
            both, env = engine.args + common.args, {**engine.env, **common.env}
            engine = replace(engine, command=common.command, args=both, env=env)
    return replace(
        engine,
        setting=Setting(),
        args=engine.args + _words(args, "--vllm-args"),
        gpus=_gpus(gpus, "--server-gpus") or engine.gpus or (0,),
        api_key=None,
    )


def _resolved(checkpoint: str) -> str:
    return str(Path(checkpoint).resolve()) if Path(checkpoint).is_dir() else checkpoint


def _review(training: Training, dataset: Dataset, dry_run: bool) -> tuple[Training, bool]:
    """Fit it to the checkpoints and show what it will take. Also says whether the disk has room."""
    if not training.offline and set(training.gpus) & set(training.engine.gpus):
        raise UsageError(
            "online, the server and the trainer run at once and need GPUs of their own. Change "
            "--server-gpus or --trainer-gpus, or use --hidden-states offline."
        )
    model, sizes = training.engine.model, {}
    try:
        target = DecoderShape.of(read_json(model, "config.json"), model)
        training = training.fitted_to(target)
        sizes = folder.estimate(training, target, dataset.lengths(training.seq_length))
    except Unreadable as error:
        if not dry_run:
            raise
        say(
            f"warning: {error}\nSo there is no estimate of the disk, the layers below "
            "are placeholders, and a stage that converts the drafter may be missing."
        )
    lengths = dataset.lengths(training.seq_length)
    own = "the target's own head" if training.method == "mtp" else "new weights"
    start = training.drafter.name if training.drafter else own
    print(f"Training {training.method} for {model}, from {start}.")
    print(f"{len(lengths):,} samples, {sum(lengths):,} tokens, {training.epochs} epochs.")
    print(f"GPUs: {list(training.engine.gpus)} for hidden states, {list(training.gpus)} to train.")
    needed, room = sum(sizes.values()), folder.room(training.out)
    if sizes:
        print(f"Disk: about {_size(needed)} in {training.out}, of {_size(room)} available.")
    for name, size in sizes.items():
        print(f"  {_size(size):>9}  {name}")
    if dry_run and needed > room:
        say("warning: the disk is too small")
    return training, needed <= room


def _run(training: Training, dataset: Dataset, has_room: bool) -> None:
    if (count := len(dataset.lengths(training.seq_length))) < MIN_SAMPLES:
        raise UsageError(
            f"{training.data / TRAIN} has {count} samples whose answer starts within --seq-length "
            f"{training.seq_length}. The trainer needs {MIN_SAMPLES}, and a good drafter thousands."
        )
    progress = folder.Progress(training, dataset.digest)
    if not has_room and progress.remaining():
        raise UsageError(
            "the disk is too small. Choose another --out, fewer --epochs or --hidden-states "
            "online, or go on regardless with --no-check-disk."
        )
    runner.require_programs(training, progress.remaining())
    try:
        run_resumable(runner.run(training, progress, lambda line: print(line, flush=True)))
    except runner.StageFailed as failure:
        say(f"error: {failure}\nRun the same command again to resume.")
        raise typer.Exit(1) from None


def _show_commands(training: Training) -> None:
    for stage in training.stages():
        if stage.needs_server:
            print(f"\n# The hidden-state server, up while {stage.name} runs")
            print(training.server().display())
        print(f"\n# {stage.name}\n{stage.display()}")


def _size(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def _gpus(text: str, flag: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words) or len(set(words)) < len(words):
        raise UsageError(f"{flag} takes GPUs by their index, each once, like 0,1")
    return tuple(map(int, words))


def _words(text: str, flag: str) -> tuple[str, ...]:
    try:
        words = tuple(flags.split(text))
        if flag == "--vllm-args":
            flags.check(words)
            if flags.speculation(flags.parse(words, flags.read_config_file(words))):
                raise UsageError(f"{flag}: draftgate sets the speculative config itself")
        elif own := [each for each in flags.parse(words) if each in OWN_FLAGS]:
            raise UsageError(f"draftgate sets {own[0]} itself; see `draftgate train --help`")
        return words
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
