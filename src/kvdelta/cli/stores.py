"""The `kvdelta store` commands."""

import contextlib
import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

import kvdelta
from kvdelta import extras
from kvdelta.cli import options, output
from kvdelta.errors import StoreError, UsageError
from kvdelta.io import files
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.store import Admin
    from kvdelta.store.admin.reports import Conversation

app = typer.Typer(help="Look after a store.", no_args_is_help=True)

_INDENT_LIMIT, _TEXT_LIMIT = 40, 80
_SERVER = "kvdelta.server"


Id = Annotated[str, typer.Argument(help="An id from `ls`.")]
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


def _admin(store: "kvdelta.Store") -> "Admin":
    from kvdelta.store import admin_of

    return admin_of(store)


def _goes_ahead(admin: "Admin", remove: Callable[["Admin"], object], dry_run: bool, yes: bool, json: bool) -> bool:
    """Try a removal as a dry run, and return whether to do it. If most of the store would go, say so and ask."""
    view = admin.dry_run()
    before = view.stats()
    remove(view)
    after = view.stats()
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


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _kept_as(provenance: str, bits: float | None) -> str:
    return f"{provenance}, {bits:.2f} bits" if bits else provenance


def _openings(found: list["Conversation"], model: str | None) -> list[str]:
    """Return how each conversation begins: as text where its tokenizer can be loaded, and otherwise as token ids."""

    def load(name: str) -> Any:
        with extras.needed("Reading tokens as text"):
            from kvdelta.models.model import Model

        return Model(name).tokenizer

    @functools.cache
    def tokenizer(name: str | None) -> Any:
        with contextlib.suppress(kvdelta.KVDeltaError):
            return load(name) if name and not name.endswith(".gguf") else None

    given = load(model) if model else None
    pairs = ((given or tokenizer(each.model), each.opening.tolist()) for each in found)
    return [decoder.decode(ids) if decoder else " ".join(map(str, ids)) for decoder, ids in pairs]


@app.command()
def ls(
    store: options.Stores = None,
    text: Annotated[bool, typer.Option("--text", help="Show how each begins, or its token ids.")] = False,
    model: Annotated[str | None, typer.Option("--model", "-m", help="With --text: whose tokenizer reads them.")] = None,
    json: options.Json = False,
) -> None:
    """List the conversations, the most recently used first."""
    with _open(store) as opened:
        found = opened.conversations()
    extra = [[opening] for opening in _openings(found, model)] if text else [[] for _ in found]
    if json:
        rows = [{name: value for name, value in vars(each).items() if name != "opening"} for each in found]
        return output.as_json([row | {"text": x[0]} if x else row for row, x in zip(rows, extra, strict=True)])
    cells = [
        [
            c.id[:12],
            _when(c.last_used) + (", pinned" if c.pinned else ""),
            c.model or "",
            "?" if c.namespace is None else c.namespace,
            _kept_as(c.provenance, c.bits),
            *(x[:_TEXT_LIMIT] for x in opening),
            f"{c.tokens:,}",
            format_size(c.bytes),
            format_size(c.own_bytes),
        ]
        for c, opening in zip(found, extra, strict=True)
    ]
    headings = ["id", "last used", "model", "namespace", "kept", *(["text"] if text else [])]
    return output.table([*headings, "tokens", "size", "not shared"], cells, len(headings))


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
        rungs = "+".join(b.rungs) + ("" if b.provenance == "exact" else f" ({_kept_as(b.provenance, b.bits)})")
        indent = "  " * min(b.depth, _INDENT_LIMIT)
        output.say(
            f"{indent}{b.id[:12]}  tokens {b.start:,} to {b.stop:,}  {format_size(b.bytes)}  {b.visits:,} visits  "
            f"{_when(b.last_used)}  {rungs}{'' if b.d is None else f'  d={b.d:,.1f} bits'}{group}"
        )
    if branches and model is None:
        output.notice("With --model, each branch also shows d: -log2 of the probability of the tokens that it shares.")
    return None


@app.command()
def stats(store: options.Stores = None, json: options.Json = False) -> None:
    """Show all the bytes that the store takes and has written, and its saving against the raw caches it can resume.

    Where `auto` has chosen a rung, say which and why.
    """
    with _open(store) as opened:
        figures, choices = dataclasses.asdict(opened.stats()), opened.choices()
    figures["ladder"] = ",".join(figures["ladder"]) or None
    figures = {name: None if value == math.inf else value for name, value in figures.items()}
    if json:
        return output.as_json(figures | {"auto": [{"rung": each.chosen.rung, "why": str(each)} for each in choices]})
    output.fields(figures | {"lossy_conversations": figures["lossy_conversations"] or None}, json)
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
        found = _admin(opened).inspect(mend_index=repair and not dry_run)
        if not json:
            output.say("\n".join(found.problems) or "The store is sound.")
        remaining = found.problems
        if repair:
            if not _goes_ahead(_admin(opened), lambda view: view.repair(found), dry_run, yes, json):
                return
            _admin(opened).repair(found)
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
        if _goes_ahead(_admin(opened), lambda view: view.gc(with_profiles=profiles), dry_run, yes, json):
            opened.learn()
            output.fields(
                {"freed_bytes": opened.gc(profiles=profiles), "stored_bytes": opened.stats().stored_bytes}, json
            )


@app.command()
def rm(
    conversation: Id,
    store: options.Stores = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Erase a conversation's own tokens and cache. What it shares with others stays."""

    def remove(view: "Admin") -> int:
        return view.remove([conversation])

    with _open(store) as opened:
        if not dry_run and not _admin(opened).knows(conversation):
            remove(_admin(opened))  # Another host may have removed it, and then this one's tiers still have copies.
        _check_known(opened, conversation)
        if (not dry_run and _is_small(_admin(opened), remove)) or _goes_ahead(
            _admin(opened), remove, dry_run, yes, json
        ):
            output.fields({"removed_tokens": remove(_admin(opened))}, json)


def _is_small(admin: "Admin", remove: Callable[["Admin"], object]) -> bool:
    """Whether a dry run shows, by the store's running count alone, that a removal is far too small to ask about."""
    remove(view := admin.dry_run())
    return view.usage() > 0.75 * admin.usage() > 0


@app.command()
def clear(
    store: options.Stores = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    json: options.Json = False,
) -> None:
    """Erase every conversation and pin, and the profiles that the store holds or learnt. Its settings stay."""
    from kvdelta.store.backends import folder_of

    with _open(store) as opened:
        if not yes:
            folder = folder_of(options.store_locations(store)[-1])  # A URL is not shown, since it may hold a password.
            what = f"every conversation, pin and learnt profile of {folder or 'the store'}"
            if not sys.stdin.isatty():
                raise UsageError(f"This would erase {what}. Give --yes to do so.")
            typer.confirm(f"Erase {what}?", abort=True, err=True)
        opened.clear()
        output.fields({"stored_bytes": opened.stats().stored_bytes}, json)


def _check_known(store: "kvdelta.Store", conversation: str) -> None:
    if not _admin(store).knows(conversation):
        raise UsageError(f"There is no conversation {conversation!r}. Give 8 or more characters of an id from `ls`.")


@app.command()
def pin(conversation: Id, store: options.Stores = None, json: options.Json = False) -> None:
    """Keep a conversation from eviction, ageing and expiry."""
    with _open(store) as opened:
        _check_known(opened, conversation)
        output.fields({"pinned_tokens": opened.pin(conversation)}, json)


@app.command()
def unpin(conversation: Id, store: options.Stores = None, json: options.Json = False) -> None:
    """Undo a conversation's pin. Those on the prompts that it goes on from stay."""
    with _open(store) as opened:
        _check_known(opened, conversation)
        output.fields({"unpinned_tokens": opened.unpin(conversation)}, json)


@app.command()
def copy(
    source: Annotated[str, typer.Argument(help="A store's folder or URL.")],
    target: Annotated[str, typer.Argument(help="Another's. It may be new, or in use.")],
    json: options.Json = False,
) -> None:
    """Add one store's conversations, checkpoints, pins and profiles to another. It goes on where a last try ended."""
    with _open([source]) as ours, kvdelta.Store(target) as theirs:
        copied = ours.copy_to(theirs, progress=True)
    output.fields(vars(copied), json)
    if copied.skipped:
        raise StoreError(
            f"{copied.skipped:,} conversations were not copied whole. Check the target's cap, and any warning above."
        )


class _WarmCommand(TyperCommand):
    """Takes the words after `--` for a server's command, and not for more paths, unless a model is named."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        if any(Path(word).stem == "llama-server" for word in args[:at]):
            raise UsageError("Put -- before the server's command, as in: kvdelta store warm PATH -- llama-server ...")
        if any(word.startswith(("-m", "--model")) for word in args[:at]):
            return super().parse_args(ctx, args)
        ctx.meta[_SERVER] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


@app.command(cls=_WarmCommand)
def warm(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(help="Text files, or folders of them. Hidden ones are passed over.")],
    model: options.Checkpoint = None,
    store: options.Stores = None,
    role: Annotated[
        str | None, typer.Option(help="Make each text a chat's first message: system or user. By default it is bare.")
    ] = None,
    predictor: options.Predictor = "auto",
    bits: options.Bits = None,
    namespace: Annotated[str, typer.Option(help="The namespace that will look for them.")] = "",
    pinned: Annotated[bool, typer.Option("--pin", help="Keep them from eviction.")] = False,
    device: Annotated[str, typer.Option(help="Where the model runs.")] = "cpu",
    json: options.Json = False,
) -> None:
    """Prefill texts and save their caches, so that the first prompt that starts with one already hits.

    For `kvdelta serve`, end with -- and the same llama-server command. For a transformers model, give -m.
    """
    if role not in (None, "system", "user"):
        raise UsageError(f"There is no role {role!r}. Choose system or user.")
    command = context.meta.get(_SERVER)
    if not (command or model) or (model or "").lower().endswith(".gguf") or (command and device != "cpu"):
        raise UsageError(
            "Give either -m with a transformers model, and perhaps its --device, or -- and a server's command, as in: "
            "kvdelta store warm prompt.txt --role system --pin -- llama-server -m model.gguf"
        )
    from kvdelta.engines.warming import files_in
    from kvdelta.io.progress import Progress

    found, locations, rung = files_in(paths), options.store_locations(store), options.rung(predictor, bits)
    if model:
        from kvdelta.engines.transformers import warming
        from kvdelta.models.model import Model

        source = Model(model)
        with kvdelta.Store.for_model(locations, source.on(device), rung, namespace=namespace) as opened:
            warmed = warming.warm(source, opened, found, role, pinned, Progress(True))
    else:
        from kvdelta.engines.llamacpp.own_server import OwnServer
        from kvdelta.engines.llamacpp.warming import warm as warm_with_server
        from kvdelta.predictors.rung import Rung

        if (parsed := Rung.parse(rung)).fit:
            raise UsageError(f"{rung} needs a calibration on a transformers model. With a server, leave out -p.")
        codec = kvdelta.Codec(parsed.predictor, bits=parsed.bits)
        with kvdelta.Store(locations, codec, namespace=namespace) as opened, OwnServer.started(command or ()) as server:
            warmed = warm_with_server(server, opened, found, role, pinned, Progress(True))
    output.fields(vars(warmed), json)
