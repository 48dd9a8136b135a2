"""`kvdelta plan`: which rung to store with, or with `--memory` how long a context fits."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from kvdelta.cli import options, output
from kvdelta.errors import UsageError
from kvdelta.io import units
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.tools.plan import Option, Plan


def _plan_memory(model: str, memory: int, weights: int | None, json: bool) -> None:
    from kvdelta.models.geometry import read_geometry
    from kvdelta.tools import capacity

    result = capacity.run(read_geometry(model), memory, weights)
    if json:
        return output.as_json(result)
    output.say(f"{model}: {format_size(result.weight_bytes)} of weights in {format_size(memory)}")
    if result.weight_bytes >= memory:
        return output.say("The weights alone do not fit. Name a quantised GGUF, or give their size with --weights.")
    if result.state_bytes:
        output.say(f"Recurrent state takes {format_size(result.state_bytes)} at any length.")
    columns: output.Columns[capacity.Fit] = {
        "cache": lambda fit: fit.rung,
        "bits/\nvalue": lambda fit: f"{fit.bits_per_value:.2f}{'*' if fit.extrapolated else ''}",
        "fixed": lambda fit: format_size(fit.fixed_bytes),
        "per token": lambda fit: format_size(fit.bytes_per_token),
        "tokens\nthat fit": lambda fit: f"{fit.tokens:,}" if fit.bytes_per_token else "any",
        "engines": lambda fit: fit.engines,
        "steps": lambda fit: fit.speed,
    }
    output.records(result.fits, columns)
    output.say("Fixed: windows, states, the profile and buffers. In vLLM and llama.cpp, kvdelta only stores caches.")
    output.say("* Extrapolated from SmolLM2-135M-Instruct. The rest is arithmetic on the config, activations aside.")
    if result.context_limit:
        output.say(f"The model's own context is {result.context_limit:,} tokens.")
    return None


def plan(
    model: Annotated[str, typer.Option("--model", "-m", help="A Hugging Face id, a folder, a config.json or a GGUF.")],
    bandwidth: Annotated[
        str | None, typer.Option(help="The disk's or link's speed, such as 200MB/s or 1Gbit/s.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="Instead: how long a context fits in this much, such as 24GB.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="With --memory: the weights' size as you run them, such as 17GB.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, max=1 << 24, help="Tokens in the conversation.")] = 8192,
    budget: Annotated[str | None, typer.Option(help="Storage for one conversation, such as 100MB.")] = None,
    prefill_rate: Annotated[float | None, typer.Option(help="Your engine's prefill, in tokens per second.")] = None,
    device: Annotated[str | None, typer.Option(help="Instead: time the prefill on this device, such as cuda.")] = None,
    threads: options.Threads = None,
    config_only: Annotated[bool, typer.Option("--config-only", help="Read no weights, and use typical sizes.")] = False,
    predictor: options.Rungs = None,
    text: options.Text = None,
    chart: options.Chart = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Measure this machine and model, and recommend a rung."""
    if memory is not None and bandwidth is None:
        return _plan_memory(
            model, units.parse_size(memory), None if weights is None else units.parse_size(weights), json
        )
    if weights is not None:
        raise UsageError("--weights goes with --memory. Leave it out, or leave out --bandwidth.")
    if bandwidth is None or memory is not None:
        raise UsageError("Give --bandwidth to choose a rung for storage, or --memory to see what fits, and not both.")
    bytes_per_second, budget_bytes = (
        units.parse_bandwidth(bandwidth),
        None if budget is None else units.parse_size(budget),
    )
    if prefill_rate is not None and (device or not 0 < prefill_rate < math.inf):
        raise UsageError("Give --prefill-rate a positive number of tokens per second, or give --device, and not both.")
    from kvdelta import arrays
    from kvdelta.io.progress import Progress
    from kvdelta.kernels import threads as kernel_threads
    from kvdelta.models.geometry import has_no_weights
    from kvdelta.tools import charts, plan, rungs

    if chart:
        charts.check_target(chart, force)
    config_only, prefill_device = config_only or has_no_weights(model), arrays.device_of(device or "cpu")
    names = predictor or (rungs.WITHOUT_WEIGHTS if config_only else rungs.suitable(model))
    with kernel_threads.using(threads or kernel_threads.count()) if config_only else options.on_threads(threads):
        question = plan.Question(
            model, names, context, bytes_per_second, budget_bytes, prefill_rate, prefill_device, text, config_only
        )
        result = plan.run(question, Progress(True))
    if chart:
        charts.save(charts.plan_chart(result), chart, force)
    if json:
        return output.as_json(result)
    _show(result)
    if not (prefill_rate or device):
        output.say("A GPU prefills far sooner than this CPU. If you have one, give --prefill-rate or --device.")
    return None


def _bandwidth(bytes_per_second: float | None) -> str:
    return f"{format_size(bytes_per_second)}/s" if bytes_per_second else ""


def _show(result: "Plan") -> None:
    output.say(f"{result.model}, {result.context:,} tokens at {format_size(result.bandwidth)}/s")
    output.say(f"Decoding on {output.threads(result.threads)} of the CPU. Prefill: {result.prefill}.")
    if result.typical_sizes:
        output.say(
            "Times are from random rows of this width, and sizes from other models. Recurrent state is left out."
        )
    elif result.measured_tokens < result.context:
        output.say(f"Measured at up to {result.measured_tokens:,} tokens, and extrapolated from there.")
    columns: output.Columns[Option] = {
        "rung": lambda option: option.rung,
        "size": lambda option: format_size(option.bytes) + ("" if option.fits else " (over)"),
        "compute": lambda option: f"{option.compute_seconds:,.2f} s",
        "time to\nrestore": lambda option: f"{option.total_seconds:,.2f} s",
        "beats raw\nbelow": lambda option: _bandwidth(option.beats_raw_below),
        "beats prefill\nabove": lambda option: _bandwidth(option.beats_prefill_above),
    }
    output.records(result.options, columns)
    advice = {"raw": "store it raw", "prefill": "keep only the text, and prefill again"}
    output.say(f"Recommended: {advice.get(result.recommended, result.recommended)}.")
    if result.auto:
        output.say(f"A store with the rung auto would choose {result.auto}.")
