"""`kvdelta chat`."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import UsageError
from kvdelta.io import files

_HELP = """/help          Show this.
/exit, /quit   Leave, as Ctrl-D does. The same --name resumes the conversation, with its model.
Ctrl-C         Stop a reply. That turn is not kept.
Any other line is sent to the model."""


def _messages() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing.
    while True:
        try:
            line = input("> " if interactive else "").encode(errors="replace").decode().strip()
        except (EOFError, KeyboardInterrupt):
            return
        except UnicodeDecodeError as error:
            raise UsageError("The input is not UTF-8 text. Convert it first.") from error
        if line in ("/exit", "/quit"):
            return
        if line == "/help":
            output.notice(_HELP)
        elif line:
            yield line


def _delete(name: str, locations: list[str]) -> None:
    from kvdelta.engines.transformers.transcript import Transcript

    transcript = Transcript(name)
    if not files.is_file(transcript.path):
        raise UsageError(f"There is no conversation named {name!r}. See `kvdelta chat --list`.")
    with kvdelta.Store(locations) as store:
        tokens = sum(store.remove(turn.chunk, shared=False) for turn in reversed(transcript.turns) if turn.chunk)
    transcript.delete()
    output.say(f"Deleted the transcript of {name!r}, and the cache of {tokens:,} tokens.")


def chat(
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="A Hugging Face id or a folder. By default, the last one.")
    ] = None,
    name: Annotated[str, typer.Option("--name", "-n", help="The conversation to start or resume.")] = "default",
    store: options.Stores = None,
    predictor: options.Predictor = "linear",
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
    from kvdelta.engines.transformers.transcript import Transcript, names

    if list_:
        return output.say("\n".join(names()) or "There are no conversations yet.")
    if delete is not None:
        return _delete(delete, options.store_locations(store))
    transcript = Transcript(name)
    if (model := model or (transcript.turns[-1].model if transcript.turns else None)) is None:
        raise UsageError("Name the model to chat with: --model NAME. The conversation then remembers it.")
    from kvdelta.engines.transformers.chat import Chat
    from kvdelta.models.model import Model

    source = Model(model)
    with kvdelta.Store.for_model(
        options.store_locations(store), source.on(device), options.rung(predictor, bits)
    ) as opened:
        session = Chat(
            source.loaded,
            source.tokenizer,
            opened,
            transcript,
            system,
            max_new_tokens,
            temperature,
            compressed,
            "lossy" if accept_lossy else None,
            str(folder.absolute()) if (folder := files.expanded(model)).is_dir() else model,
        )
        for number in transcript.unreadable:
            output.notice(f"Warning: line {number} of {transcript.path} is not a turn, and is left out.")
        output.notice(f"[Conversation {name!r}, {len(transcript.turns):,} turns so far. /help lists the commands.]")
        for turn in transcript.turns[-1:] if sys.stdin.isatty() else ():
            output.say(f"> {turn.user}\n{turn.assistant}")
        for message in _messages():
            try:
                session.reply(message, functools.partial(output.say, end=""), output.notice)
            except UsageError as error:
                output.notice(f"Error: {error}")
            except KeyboardInterrupt:
                output.notice("\n[Interrupted. That turn was not kept.]")
    return None
