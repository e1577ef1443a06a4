"""`draftgate tuning`: shows what the tuner does, and stops, confines or undoes it."""

import json
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, Any

import typer
import yaml

from engines.files import printable
from gateway.cli.remote import DEFAULT_URL, AdminKeyFile, Remote
from gateway.errors import UsageError

Json = dict[str, Any]

_HISTORY = 10  # lines


class Verb(StrEnum):
    STATUS = "status"
    PAUSE = "pause"
    RESUME = "resume"
    PIN = "pin"
    UNPIN = "unpin"
    ROLLBACK = "rollback"
    APPROVE = "approve"
    REJECT = "reject"


def tuning(
    verb: Annotated[Verb, typer.Argument(metavar="VERB", help=f"One of {', '.join(Verb)}.")],
    engine: Annotated[
        str | None,
        typer.Argument(metavar="[ENGINE]", help="An engine, a Deployment, or a proposal's id."),
    ] = None,
    gateway: Annotated[str, typer.Option(metavar="URL", help="The gateway.")] = DEFAULT_URL,
    everything: Annotated[
        bool, typer.Option("--all", help="Roll back all the way to the file, not just one change.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the gateway's reply.")] = False,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Show, pause, resume, pin, roll back or answer a running gateway's tuner."""
    if verb is Verb.STATUS and (engine or everything):
        raise UsageError("`status` shows every engine, and takes neither ENGINE nor --all")
    with Remote(gateway, admin_key_file) as remote:
        if verb is Verb.STATUS:
            reply = remote.get("/admin/tuning/status", "targets")
        else:
            body = {"engine": engine, "all": everything}
            reply = remote.post(f"/admin/tuning/{verb}", body, "message")
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        lines = _status(reply) if verb is Verb.STATUS else [reply["message"]]
        print("\n".join(map(printable, lines)))
    if reply.get("stored") is False:
        raise typer.Exit(1)


def _status(state: Json) -> Iterator[str]:
    yield f"Mode: {state['mode']}" + (f", {state['hold']}" if state["hold"] else "")
    if state["activity"]:
        yield f"Now: {state['activity']}"
    sections = {
        "Pools": [
            f"{each['name']}: {each['waiting']}" for each in state["pools"] if each["waiting"]
        ],
        "Engines": [line for each in state["targets"] for line in _target(each)],
        "Proposals": [line for each in state["proposals"] for line in _proposal(each)],
        "History": list(_history(state)),
    }
    for title, lines in sections.items():
        if lines:
            yield from ["", title, *(f"  {line}" for line in lines)]


def _target(target: Json) -> Iterator[str]:
    runs = target["difference"] or f"{target['name']} runs {target['setting']}, as written"
    yield runs + (f". It is left alone: {target['obstacle']}" if target["obstacle"] else "")
    if target["difference"]:
        yield f"  speculative: {json.dumps(target['speculative'])}"


def _proposal(proposal: Json) -> Iterator[str]:
    change = f"{proposal['engine']}, {proposal['from']} to {proposal['to']}"
    kind = "patch" if proposal["action"] == "hand_over" else "trial"
    state = ", approved" if proposal["approved"] else ""
    yield f"{proposal['id']}  {proposal['date']}  {kind}{state}: {change}: {proposal['reason']}"
    if proposal["patch"]:
        text = yaml.safe_dump(proposal["patch"], sort_keys=False, width=1 << 20)
        yield from (f"  {line}" for line in text.splitlines())


def _history(state: Json) -> Iterator[str]:
    events = sorted([*state["decisions"], *state["orders"]], key=lambda each: each["time"])
    for each in events[-_HISTORY:]:
        if "verb" in each:
            what = " ".join(filter(None, [f"order: {each['verb']}", each["engine"]]))
            why = each["note"]
        else:
            change = f"{each['engine']}, {each['from']} to {each['to']}"
            what, why = f"{each['action'].replace('_', ' ')}: {change}", each["reason"]
        yield f"{each['date']}  {what}" + (f": {why}" if why else "")
