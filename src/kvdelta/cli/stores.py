"""Commands on a store."""

import dataclasses
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kvdelta
from kvdelta import units
from kvdelta.cli import options, output
from kvdelta.errors import StoreError, UsageError
from kvdelta.units import format_size

if TYPE_CHECKING:
    from kvdelta.store.reports import Branch

app = typer.Typer(help="Look after a store.", no_args_is_help=True)

_INDENT_LIMIT = 40


def _open(locations: list[str] | None, **settings: Any) -> "kvdelta.Store":
    if locations and "://" not in locations[-1] and not Path(locations[-1]).expanduser().exists():
        raise UsageError(f"There is no store at {locations[-1]}. Check the path.")
    return kvdelta.Store(options.store_locations(locations), **settings)


def _when(branch: "Branch") -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(branch.last_used))


@app.command()
def ls(store: options.Stores = None, json: options.Json = False) -> None:
    """List the conversations, the most recently used first."""
    with _open(store) as opened:
        ends = sorted((branch for branch in opened.branches() if branch.ends), key=lambda branch: -branch.last_used)
    if json:
        output.as_json([{"id": b.id, "tokens": b.stop, "last_used": b.last_used} for b in ends])
    else:
        output.table(["id", "last used", "tokens"], [(b.id[:12], _when(b), f"{b.stop:,}") for b in ends], 2)


@app.command()
def tree(
    store: options.Stores = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Measure d under this model.")] = None,
    json: options.Json = False,
) -> None:
    """Show where conversations share tokens and where they part, and which are deltas against which."""
    with _open(store) as opened:
        branches = opened.branches(model)
    if json:
        return output.as_json(branches)
    for b in branches:
        group = (
            "" if not b.group else "  represents its group" if b.group == b.id else f"  in the group of {b.group[:12]}"
        )
        indent = "  " * min(b.depth, _INDENT_LIMIT)
        output.say(
            f"{indent}{b.id[:12]}  tokens {b.start:,} to {b.stop:,}  {format_size(b.bytes)}  {b.visits:,} visits  "
            f"{_when(b)}  {'+'.join(b.rungs)}{'' if b.d is None else f'  d={b.d:,.1f} bits'}{group}"
        )
    if branches and model is None:
        output.notice("With --model, each branch also shows d: -log2 of the probability of the tokens that it shares.")
    return None


@app.command()
def stats(store: options.Stores = None, json: options.Json = False) -> None:
    """Show the store's size, and how much of the saving is deduplication and how much is coding."""
    with _open(store) as opened:
        figures = dataclasses.asdict(opened.stats())
    figures["ladder"] = ",".join(figures["ladder"]) or None
    output.fields({name: None if value == math.inf else value for name, value in figures.items()}, json)


@app.command()
def verify(
    store: options.Stores = None,
    repair: Annotated[bool, typer.Option("--repair", help="Remove the chunks that are bad.")] = False,
    json: options.Json = False,
) -> None:
    """Decode every conversation and check every checksum."""
    with _open(store) as opened:
        problems = opened.verify(repair=repair)
        remaining = opened.verify() if repair and problems else problems
    if json:
        output.as_json({"problems": problems, "sound": not remaining})
    else:
        output.say("\n".join(problems) or "The store is sound.")
    if remaining:
        raise StoreError(f"Problems remain: {len(remaining):,}. --repair removes the chunks that are damaged.")


@app.command()
def gc(
    store: options.Stores = None,
    max_bytes: Annotated[str | None, typer.Option(help="Set the store's cap, such as 20GB.")] = None,
    ttl: Annotated[str | None, typer.Option(help="Set how long an unused conversation stays: 30d, or never.")] = None,
    policy: Annotated[str | None, typer.Option(help="Set the eviction policy: predictive or lru.")] = None,
    ladder: Annotated[
        str | None,
        typer.Option(help="Set the rungs that cold conversations go down, such as draft,linear@1,replay, or none."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Apply the cap, the ladder and the expiry now, and remove what killed writers left."""
    cap, expiry = max_bytes and units.parse_size(max_bytes), ttl and units.parse_duration(ttl)
    with _open(store, max_bytes=cap, ttl=expiry, policy=policy, ladder="" if ladder == "none" else ladder) as opened:
        output.fields({"freed_bytes": opened.gc(), "stored_bytes": opened.stats().stored_bytes}, json)


@app.command()
def rm(
    conversation: Annotated[str, typer.Argument(help="An id from `ls`, or from `tree` for all that goes on from it.")],
    store: options.Stores = None,
    json: options.Json = False,
) -> None:
    """Erase a conversation's own tokens and cache. What it shares with others stays."""
    with _open(store) as opened:
        if len(conversation) < 8 or not any(branch.id.startswith(conversation) for branch in opened.branches()):
            raise UsageError(
                f"There is no conversation {conversation!r}. Give 8 or more characters of an id from `ls`."
            )
        output.fields({"removed_tokens": opened.remove(conversation)}, json)
