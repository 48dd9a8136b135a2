"""Commands on a store."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import StoreError, UsageError
from kvdelta.io import files
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.store.reports import Branch

app = typer.Typer(help="Look after a store.", no_args_is_help=True)

_INDENT_LIMIT = 40


DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be removed, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before removing most of the store.")]


def _open(locations: list[str] | None, **settings: Any) -> "kvdelta.Store":
    from kvdelta.store.backends import folder_of

    store = kvdelta.Store(options.store_locations(locations), **settings)
    if locations and (folder := folder_of(locations[-1])):
        with files.reporting("read", folder):
            if not folder.exists():
                raise UsageError(f"There is no store at {locations[-1]}. Check the path.")
    return store


def _goes_ahead(
    store: "kvdelta.Store", remove: Callable[["kvdelta.Store"], object], dry_run: bool, yes: bool, json: bool
) -> bool:
    """Rehearse a removal. If most of the store would go, say so, and on a terminal ask first."""
    rehearsal = store.rehearsal()
    before = rehearsal.stats()
    remove(rehearsal)
    after = rehearsal.stats()
    freed, chunks = before.stored_bytes - after.stored_bytes, before.chunks - after.chunks
    if dry_run:
        figures = {"would_free_bytes": freed, "would_remove_chunks": chunks, "stored_bytes": before.stored_bytes}
        figures["would_free_profile_bytes"] = before.profile_bytes - after.profile_bytes
        output.fields(figures, json)
        return False
    if freed > before.stored_bytes / 2:
        cap = f", under a cap of {format_size(after.max_bytes)}" if before.stored_bytes > after.max_bytes else ""
        output.notice(
            f"This removes up to {chunks:,} of the store's {before.chunks:,} chunks: "
            f"{format_size(freed)} of {format_size(before.stored_bytes)}{cap}."
        )
        if not yes and sys.stdin.isatty():
            typer.confirm("Go on?", abort=True, err=True)
    return True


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
    """Show the store's size, and how much of the saving is deduplication and how much is coding.

    Where `auto` has chosen a rung, say which and why.
    """
    with _open(store) as opened:
        figures, choices = dataclasses.asdict(opened.stats()), opened.choices()
    figures["ladder"] = ",".join(figures["ladder"]) or None
    figures = {name: None if value == math.inf else value for name, value in figures.items()}
    if json:
        return output.as_json(figures | {"auto": [{"rung": each.chosen.rung, "why": str(each)} for each in choices]})
    output.fields(figures, json)
    for choice in choices:
        output.say(f"auto chose {choice}")
    return None


@app.command()
def verify(
    store: options.Stores = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Rebuild a lost or damaged index, and remove the chunks that are bad.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Decode every conversation and check every checksum."""
    with _open(store) as opened:
        found = opened.inspect(mend_index=repair and not dry_run)
        if not json:
            output.say("\n".join(found.problems) or "The store is sound.")
        remaining = found.problems
        if repair:
            if not _goes_ahead(opened, lambda view: view.repair(found), dry_run, yes, json):
                return
            opened.repair(found)
            remaining = remaining and opened.verify()
    if json:
        output.as_json({"problems": found.problems, "sound": not remaining})
    if remaining:
        remedy = "Each says what it needs." if repair else "--repair mends the index and removes the damaged chunks."
        raise StoreError(f"Problems remain: {len(remaining):,}. {remedy}")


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
    profiles: Annotated[bool, typer.Option("--profiles", help="Also remove the profiles that no chunk needs.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Apply the cap, the ladder and the expiry now, finish any learning, and remove what killed writers left."""
    with _open(store, max_bytes=max_bytes, ttl=ttl, policy=policy, ladder="" if ladder == "none" else ladder) as opened:
        if _goes_ahead(opened, lambda view: view.gc(profiles=profiles), dry_run, yes, json):
            opened.learn()
            output.fields(
                {"freed_bytes": opened.gc(profiles=profiles), "stored_bytes": opened.stats().stored_bytes}, json
            )


@app.command()
def rm(
    conversation: Annotated[str, typer.Argument(help="An id from `ls`, or from `tree` for all that goes on from it.")],
    store: options.Stores = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Erase a conversation's own tokens and cache. What it shares with others stays."""
    with _open(store) as opened:
        if len(conversation) < 8 or not any(branch.id.startswith(conversation) for branch in opened.branches()):
            raise UsageError(
                f"There is no conversation {conversation!r}. Give 8 or more characters of an id from `ls`."
            )
        if _goes_ahead(opened, lambda view: view.remove(conversation), dry_run, yes, json):
            output.fields({"removed_tokens": opened.remove(conversation)}, json)
