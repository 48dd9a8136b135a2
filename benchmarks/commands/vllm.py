"""The benchmarks of the vLLM connector. Run them from an environment that has vLLM."""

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
