"""Commands that measure the store."""

from pathlib import Path
from typing import Annotated

import typer

from kvdelta.cli import options, output
from kvdelta.errors import KVDeltaError
from kvdelta.io import units

app = typer.Typer(help="Measure the store.", no_args_is_help=True)

Tokens = Annotated[int, typer.Option(min=2, help="The prompt's length.")]


@app.command()
def resume(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "linear",
    text: options.Text = None,
    tokens: Tokens = 4096,
    json: options.Json = False,
) -> None:
    """Time to the first token from a store on disk, against an fp32 prefill."""
    from benchmarks.stores import resume

    output.fields(resume.first_token(model, predictor, text, tokens), json)


@app.command()
def share(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "linear",
    text: options.Text = None,
    tokens: Tokens = 1024,
    json: options.Json = False,
) -> None:
    """The size of 20 conversations that share a system prompt."""
    from benchmarks.stores import resume

    output.fields(resume.shared_prompt(model, predictor, text, tokens), json)


@app.command()
def learn(
    model: options.Model = options.DEMO_MODEL,
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=1024, help="How many tokens to save in all.")] = 40960,
    json: options.Json = False,
) -> None:
    """The size and restore speed of a new store with the rung auto, as it fills."""
    from benchmarks.stores import learn
    from kvdelta.io.progress import Progress

    rows = learn.run(model, text, tokens, Progress(True))
    if json:
        return output.as_json(rows)
    cells = [
        (
            f"{r.tokens:,}",
            f"{r.stored_bits:.2f}",
            f"{r.new_bits:.2f}",
            f"{r.restore_bytes_per_second / 1e6:,.0f}",
            f"{r.learning_seconds:.0f}",
        )
        for r in rows
    ]
    return output.table(["tokens", "bits per value, stored", "new", "restore, MB/s", "learning, s"], cells, 0)


@app.command()
def lookup(
    chunks: Annotated[int, typer.Option(min=1, help="Each takes 2 kB of disk.")] = 1_000_000, json: options.Json = False
) -> None:
    """Look-up time in a large index, against one of 1,000 chunks."""
    from benchmarks.stores import lookup
    from kvdelta.io.progress import Progress

    output.fields(lookup.run(chunks, Progress(True)), json)


@app.command()
def distance(
    store: Annotated[str, typer.Argument(help="The URL of an empty store, on Redis or on S3 over http.")],
    tokens: Tokens = 100_000,
    delay_ms: Annotated[float, typer.Option(min=0.1, max=1000, help="What is added to each request.")] = 20,
    json: options.Json = False,
) -> None:
    """Serial round trips to a distant store: for a look-up, a whole get, and a put of 16 more tokens."""
    from benchmarks.stores import distance

    output.fields(distance.run(store, tokens, delay_ms / 1000), json)


@app.command()
def turns(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "fast",
    text: options.Text = None,
    count: Annotated[int, typer.Option("--turns", min=1, help="Each has 16 tokens.")] = 1000,
    json: options.Json = False,
) -> None:
    """A conversation of short turns, against the same cache written at once."""
    from benchmarks.stores import upkeep
    from kvdelta.io.progress import Progress

    output.fields(upkeep.turns(model, predictor, text, count, Progress(True)), json)


@app.command()
def sweep(
    entries: Annotated[int, typer.Option(min=1000, help="Each takes 2 kB of disk.")] = 100_000,
    json: options.Json = False,
) -> None:
    """The put that crosses the cap, and its sweep, against those in an index a tenth of the size."""
    from benchmarks.stores import upkeep
    from kvdelta.io.progress import Progress

    output.fields(upkeep.sweeps(entries, Progress(True)), json)


@app.command()
def replay(
    trace: Annotated[Path, typer.Argument(help="JSON lines with `timestamp` and `hash_ids`, as in Mooncake's traces.")],
    capacity: Annotated[list[str], typer.Option(help="A size, such as 20GB. Repeatable.")],
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    json: options.Json = False,
) -> None:
    """Hit rate against capacity, for each rung and eviction policy, on the second half of a trace."""
    from benchmarks import rung_sizes
    from benchmarks.stores import replay
    from kvdelta.io.progress import Progress
    from kvdelta.tools import rungs

    capacities, requests = [units.parse_size(size) for size in capacity], replay.read_trace(trace)
    sizes = rung_sizes.bytes_per_token(model, predictor or rungs.suitable(model), text)
    rows = replay.run(requests, capacities, sizes, Progress(True))
    if json:
        return output.as_json(rows)
    cells = [
        (units.format_size(r.capacity_bytes), r.rung, f"{r.blocks:,}", *(f"{x:.1%}" for x in r.hit_rates.values()))
        for r in rows
    ]
    return output.table(["capacity", "rung", "blocks", *rows[0].hit_rates], cells, 2)


@app.command()
def crash(
    store: Annotated[
        str | None, typer.Option(help="An empty store to use, and damage. By default, a temporary folder.")
    ] = None,
    kills: Annotated[int, typer.Option(min=1)] = 200,
    churn: Annotated[
        bool, typer.Option("--churn", help="Also evict, collect, remove, and drop keys at random.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Kill writers, readers and a copy at random, and check every cache that comes back."""
    from benchmarks.stores import crash
    from kvdelta.io.progress import Progress

    counts = crash.run(store, kills, churn, Progress(True))
    output.fields(counts, json)
    if any(counts.get(name) for name in ("wrong_caches", "errors", "lost_puts")):
        raise KVDeltaError(
            "The store did not survive. Check that its server honours conditional writes, or report a fault."
        )
