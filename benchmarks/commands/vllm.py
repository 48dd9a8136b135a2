"""The benchmarks of the vLLM connector. All but `vllm-saves` need an environment that has vLLM."""

from typing import Annotated

import typer

from kvdelta.cli import options, output

app = typer.Typer()


@app.command()
def vllm(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "linear",
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=2, help="The prompt's length.")] = 2048,
    json: options.Json = False,
) -> None:
    """Measure a prompt's reuse across a restart of vLLM."""
    from benchmarks.vllm import restart

    output.fields(restart.run(model, predictor, text, tokens), json)


@app.command()
def vllm_load(
    store: Annotated[str, typer.Argument(help="A redis:// or s3:// URL on this machine, with its port.")],
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "auto",
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=128, help="The stored prefix's length.")] = 4096,
    delay: Annotated[float, typer.Option(min=0, help="Seconds added to each of the store's requests.")] = 0.05,
    json: options.Json = False,
) -> None:
    """Measure another request's time between tokens, while vLLM loads a long prefix from a distant store."""
    from benchmarks.vllm import loading

    output.fields(loading.run(model, store, predictor, text, tokens, delay), json)


@app.command()
def vllm_turns(
    model: options.Model = options.DEMO_MODEL,
    rungs: Annotated[str, typer.Option(help="The rungs to measure, with commas between them.")] = "auto",
    text: options.Text = None,
    conversations: Annotated[int, typer.Option(min=1)] = 8,
    turns: Annotated[int, typer.Option(min=1)] = 4,
    budget: Annotated[float, typer.Option(min=0.01, help="Each store's share of the conversations' raw size.")] = 0.5,
    json: options.Json = False,
) -> None:
    """Run more conversations than vLLM's cache holds: alone, with LMCache if installed, and with kvdelta."""
    from benchmarks.vllm import turns as workload

    columns: output.Columns[workload.Row] = {
        "method": lambda row: row.method,
        "tokens reused": lambda row: f"{row.hit_rate:.1%}",
        "first token": lambda row: f"{row.first_token_seconds:.2f} s",
        "requests/s": lambda row: f"{row.requests_per_second:.2f}",
        "bits/value": lambda row: output.number(row.bits_per_value, ".2f"),
    }
    output.records(workload.run(model, rungs.split(","), text, conversations, turns, budget), columns, json)


@app.command()
def vllm_saves(
    model: options.Model = options.DEMO_MODEL,
    rungs: Annotated[str, typer.Option(help="The rungs to measure, with commas between them.")] = "auto",
    text: options.Text = None,
    rate: Annotated[list[float], typer.Option(min=0.001, help="The prefill, in GB of cache a second.")] = [1.2],  # noqa: B006
    gigabytes: Annotated[float, typer.Option(min=0, help="How much to replay. The queue holds 1.")] = 10,
    json: options.Json = False,
) -> None:
    """Replay a prefill to the connector, and measure the share of it that is saved and the cost to each step."""
    from benchmarks.vllm import saving

    columns: output.Columns[saving.Row] = {
        "rung": lambda row: row.rung,
        "GB/s": lambda row: f"{row.gigabytes_per_second:.2f}",
        "tokens/s": lambda row: f"{row.tokens_per_second:,.0f}",
        "saved": lambda row: f"{row.saved:.0%}",
        "written/kept": lambda row: f"{row.rewritten:.2f}",
        "CPU s/GB": lambda row: f"{row.cpu_seconds_per_gigabyte:.1f}",
        "step": lambda row: f"{row.step_seconds * 1e3:.0f} ms",
        "its Python, alone": lambda row: f"{row.alone_seconds * 1e3:.1f} ms",
        "with saves": lambda row: f"{row.beside_seconds * 1e3:.1f} ms",
    }
    output.records(saving.run(model, rungs.split(","), text, rate, gigabytes), columns, json)
