"""`kvdelta chat`."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import KVDeltaError, StoreError, UsageError
from kvdelta.io import files

if TYPE_CHECKING:
    from kvdelta.engines.transformers.transcript import Transcript

_HELP = """/help          Show this.
/exit, /quit   Leave, as Ctrl-D does. The same --name resumes the conversation, with its model.
Ctrl-C         Stop a reply. That turn is not kept.
Any other line is sent to the model."""


def _typed_lines() -> Iterator[str]:
    """Yield the lines that the user types at a prompt, until Ctrl-D."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing.
    while True:
        try:
            yield input("> ").encode(errors="replace").decode()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise UsageError("The terminal's input is not UTF-8 text. Set it to UTF-8.") from error


def _lines() -> Iterator[str]:
    with contextlib.suppress(KeyboardInterrupt):
        if sys.stdin.isatty():
            yield from _typed_lines()
        else:  # A program that calls the command may have put text in place of the pipe.
            yield from files.piped_lines(sys.stdin.buffer) if hasattr(sys.stdin, "buffer") else sys.stdin


def _messages() -> Iterator[str]:
    """Yield the user's messages, and act on the commands among them."""
    for line in map(str.strip, _lines()):
        if line in ("/exit", "/quit"):
            return
        if line == "/help":
            output.notice(_HELP)
        elif line:
            yield line


def _stores_of(transcript: "Transcript", given: list[str] | None) -> list[list[str]]:
    """Return the locations of each store that a chat used, and of the one that is named."""
    from kvdelta.engines.transformers.transcript import HIDDEN, recorded_location

    named = options.store_locations(given)
    in_full = {recorded_location(each): each for each in named}
    stores = [list(turn.store) for turn in transcript.turns if turn.store]
    if given or any(not turn.store for turn in transcript.turns):
        stores.append(list(in_full))
    stores = [[in_full.get(each, each) for each in locations] for locations in dict.fromkeys(map(tuple, stores))]
    if secret := [each for locations in stores for each in locations if HIDDEN in each and each not in named]:
        raise UsageError(f"The chat's cache is in {secret[0]}, whose password is not kept. Name it again with --store.")
    return stores


def _delete(name: str, given: list[str] | None) -> None:
    """Erase a chat's cache from each store that it used, and then its transcript."""
    from kvdelta.engines.transformers.transcript import Transcript, names
    from kvdelta.store import admin_of

    transcript, tokens = Transcript(name), 0
    if not files.is_file(transcript.path):
        raise UsageError(f"There is no conversation named {name!r}. See `kvdelta chat --list`.")
    # Earlier releases gave the same id to the turns of two chats with the same text.
    if old_ids := {turn.chunk for turn in transcript.turns if turn.chunk}:
        others = (Transcript(other) for other in names() if other != transcript.path.stem)
        old_ids -= {turn.chunk for other in others for turn in other.turns}
    conversations = {turn.conversation for turn in transcript.turns if turn.conversation}
    for locations in _stores_of(transcript, given):
        try:
            with kvdelta.Store(locations) as store:
                tokens += admin_of(store).remove([*map(admin_of(store).id_of, conversations), *old_ids])
        except KVDeltaError as error:
            raise StoreError(
                f"Some of the cache of {name!r} is left, so its transcript, {transcript.path}, stays too. {error}"
            ) from error
    transcript.delete()
    output.say(f"Deleted the transcript of {name!r}, and the cache of {tokens:,} tokens.")
    if old_ids and not tokens:
        output.notice("An earlier release did not note this chat's store. Look with `kvdelta store ls --text --store`.")


def chat(
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="A Hugging Face id or a folder. By default, the last one.")
    ] = None,
    name: Annotated[str, typer.Option("--name", "-n", help="The conversation to start or resume.")] = "default",
    store: options.Stores = None,
    predictor: Annotated[
        str | None,
        typer.Option("--predictor", "-p", help="A rung. By default auto, or linear with --bits or --compressed."),
    ] = None,
    bits: options.Bits = None,
    compressed: Annotated[bool, typer.Option("--compressed", help="Keep the cache compressed in memory too.")] = False,
    accept_lossy: Annotated[
        bool, typer.Option("--accept-lossy", help="Resume from a cache that the store has aged.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="A system prompt. The conversation remembers it.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    device: Annotated[str, typer.Option(help="Where the model runs.")] = "cpu",
    list_: Annotated[bool, typer.Option("--list", help="List the conversations, and exit.")] = False,
    delete: Annotated[str | None, typer.Option(help="Erase this conversation and its cache, and exit.")] = None,
) -> None:
    """Chat in the terminal. A conversation resumes from its stored cache, even after a restart."""
    from kvdelta.engines.transformers.transcript import Transcript, names, recorded_location

    if list_:
        return output.say("\n".join(names()) or "There are no conversations yet.")
    if delete is not None:
        return _delete(delete, store)
    transcript = Transcript(name)
    if (model := model or (transcript.turns[-1].model if transcript.turns else None)) is None:
        raise UsageError("Name the model to chat with: --model NAME. The conversation then remembers it.")
    from kvdelta.engines.transformers.chat import Chat
    from kvdelta.models.model import Model

    source, locations, folder = Model(model), options.store_locations(store), files.expanded(model)
    # `auto` learns only in the store, so it would keep a cache in memory at the size of `fast`. And it fits on caches
    # alone, which loses more at the same bits than a calibration with the model's gradients.
    rung = options.rung(predictor or ("linear" if compressed or bits else "auto"), bits, resident=compressed)
    with kvdelta.Store.for_model(locations, source.on(device), rung) as opened:
        session = Chat(
            source.loaded,
            source.tokenizer,
            opened,
            transcript,
            system,
            max_new_tokens,
            temperature,
            compressed,
            provenance="lossy" if accept_lossy else None,
            model_name=str(folder.absolute()) if folder.is_dir() else model,
            locations=tuple(map(recorded_location, locations)),
        )
        for number in transcript.unreadable:
            output.notice(f"Warning: line {number} of {transcript.path} is not a turn, and is left out.")
        output.notice(f"[Conversation {name!r}, {len(transcript.turns):,} turns so far. /help lists the commands.]")
        if transcript.turns and sys.stdin.isatty():
            output.say(f"> {transcript.turns[-1].user}\n{transcript.turns[-1].assistant}")
        for message in _messages():
            try:
                session.reply(message, functools.partial(output.say, end=""), output.notice)
            except UsageError as error:
                output.notice(f"Error: {error}")
            except KeyboardInterrupt:
                output.notice("\n[Interrupted. That turn was not kept.]")
    return None
