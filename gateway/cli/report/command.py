import json
from html import escape
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer

from engines.files import printable
from engines.sweep.report import html_table, page_head
from gateway.cli.console import columns, option, say
from gateway.cli.remote import DEFAULT_URL, AdminKeyFile, Remote
from gateway.cli.report.contents import Block, Table, Text, contents
from gateway.config.document import write_whole
from gateway.errors import UsageError
from gateway.monitoring.savings.reports import MAX_PRICE, VERSION
from gateway.monitoring.savings.stores import DAYS

_TAGS = {
    "title": ("h1", ""),
    "heading": ("h2", ""),
    "answer": ("p", "answer"),
    "notice": ("p", "notice"),
    "aside": ("p", "muted"),
    "text": ("p", ""),
}


def report(
    gateway: Annotated[str, option("URL", "The running gateway's address.")] = DEFAULT_URL,
    days: Annotated[
        int, typer.Option(min=1, max=DAYS, metavar="N", help="Days in UTC, today among them.")
    ] = 7,
    gpu_hour_price: Annotated[
        float | None, option("X", "What one GPU costs an hour, in any currency.")
    ] = None,
    out: Annotated[Path | None, option("FILE", "Also write the report as one HTML page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Show what speculation has saved, for each model and workload."""
    query: dict[str, float] = {"days": days}
    if gpu_hour_price is not None:
        if not 0 <= gpu_hour_price <= MAX_PRICE:
            raise UsageError(f"--gpu-hour-price must be from 0 to {MAX_PRICE:,.0f}")
        query["gpu_hour_price"] = gpu_hour_price
    with Remote(gateway, admin_key_file) as remote:
        found = remote.get(f"/admin/report?{urlencode(query)}", "speedup")
    if not as_json and found.get("version") != VERSION:
        raise UsageError("the gateway is newer than this draftgate; upgrade it, or use --json")
    print(json.dumps(found, indent=2) if as_json else _for_terminal(contents(found)))
    if out:
        write_whole(out, _as_page(contents(found)).encode(errors="replace"))
        say(f"Wrote {out}.")


def _for_terminal(blocks: list[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            parts.append(
                f"\n{columns([[printable(cell) for cell in row] for row in block.rows])}\n"
            )
        else:
            parts.append("\n" * (block.kind == "heading") + printable(block.words))
    return "\n".join(parts).replace("\n\n\n", "\n\n")


def _as_page(blocks: list[Block]) -> str:
    """It has no script, and asks for nothing from outside."""
    parts = [page_head("What speculation saved")]
    for block in blocks:
        if isinstance(block, Text):
            tag, kind = _TAGS[block.kind]
            parts.append(f'<{tag} class="{kind}">{escape(block.words)}</{tag}>')
        else:
            parts.append(html_table(block.rows[0], block.rows[1:], "numbers spaced"))
    return "\n".join([*parts, "</body></html>\n"])
