"""Commands on raw caches and frames."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kvdelta
from kvdelta import files
from kvdelta.cli import options, output
from kvdelta.errors import CacheError, UsageError

if TYPE_CHECKING:
    from kvdelta.contents import Contents

FrameFile = Annotated[Path, typer.Argument(help="A frame, as `compress` writes.")]


def _target(source: Path, chosen: Path | None, suffix: str, force: bool) -> Path:
    target = chosen or source.parent / (source.stem + suffix)
    if target.exists() and source.exists() and target.samefile(source):
        raise UsageError(f"{target} is the input. Name another output with --output.")
    files.check_free(target, force)
    return target


def _decoder(model: str | None) -> "kvdelta.Codec":
    return kvdelta.Codec() if model is None else kvdelta.Codec.from_pretrained(model, "static")


def _sizes(size: int, raw: int, values: int) -> dict[str, Any]:
    return {
        "bytes": size,
        "raw_bytes": raw,
        "times_smaller": raw / size,
        "bits_per_value": 8 * size / values if values else None,
    }


def prefill(
    text: Annotated[Path, typer.Argument(help="A text file.")],
    model: options.Model,
    out: options.Output = None,
    dtype: options.Dtype = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Use only this many tokens.")] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Run a model on a text, and save its raw cache."""
    target = _target(text, out, ".safetensors", force)
    from kvdelta.bench import texts
    from kvdelta.hf.model import Model
    from kvdelta.hf.prefill import load_for
    from kvdelta.kernels.words import FORMAT_OF

    source = Model(model)
    ids = texts.read_tokens(source, text)[:tokens]
    texts.check_context(source, len(ids))
    loaded, fp8 = load_for(source, dtype)
    start = time.perf_counter()
    kv = kvdelta.prefill(loaded, ids, fp8=fp8)
    seconds = time.perf_counter() - start
    kv.producer = source.info.producer(FORMAT_OF[kv.dtype].name, len(kv))
    kv.save(target, overwrite=force)
    output.fields({"file": str(target), "tokens": len(kv), "bytes": target.stat().st_size, "seconds": seconds}, json)


def compress(
    cache: Annotated[Path, typer.Argument(help="A raw cache, as `prefill` writes.")],
    out: options.Output = None,
    model: options.RecordedModel = None,
    predictor: options.Predictor = "linear",
    window: Annotated[int | None, typer.Option(help="For draft: attend to only the last N tokens.")] = None,
    small_model: options.SmallModel = None,
    profile: options.Profile = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Compress a raw cache into a frame, without loss."""
    target = _target(cache, out, ".kvd", force)
    kv = kvdelta.KVCache.load(cache)
    if predictor == "static" and (model, window, small_model, profile) == (None,) * 4:
        codec = kvdelta.Codec()
    elif name := model or (kv.producer and kv.producer.name):
        codec = kvdelta.Codec.from_pretrained(name, predictor, profile=profile, window=window, small_model=small_model)
    else:
        raise UsageError(f"{cache} does not say which model made it. Name one with --model, or use --predictor static.")
    start = time.perf_counter()
    blob = codec.compress(kv)
    seconds = time.perf_counter() - start
    files.write_bytes(target, blob, force)
    output.fields(
        {"file": str(target), "tokens": len(kv), **_sizes(len(blob), kv.nbytes, kv.numel()), "seconds": seconds}, json
    )


def decompress(
    frame: FrameFile,
    out: options.Output = None,
    model: options.RecordedModel = None,
    start: Annotated[int | None, typer.Option(help="The first position to restore.")] = None,
    stop: Annotated[int | None, typer.Option(help="The position after the last.")] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Restore the raw cache in a frame."""
    target = _target(frame, out, ".safetensors", force)
    blob, codec = files.read_bytes(frame), _decoder(model)
    began = time.perf_counter()
    kv = codec.decompress(blob, start=start, stop=stop)
    seconds = time.perf_counter() - began
    kv.save(target, overwrite=force)
    output.fields({"file": str(target), "tokens": len(kv), "bytes": target.stat().st_size, "seconds": seconds}, json)


def _describe(contents: "Contents") -> dict[str, Any]:
    producer = contents.producer
    return {
        "tokens": contents.stop - contents.start,
        "start": contents.start,
        "layers": len(contents.layers),
        "sliding_layers": sum(layer.kind == "sliding" for layer in contents.layers),
        "dtype": contents.dtype,
        "provenance": contents.provenance,
        "producer": producer and producer.name,
        "producer_identity": producer and producer.identity,
        "rope_regime": (producer and producer.rope) or None,
    }


def inspect(file: Annotated[Path, typer.Argument(help="A frame or a raw cache.")], json: options.Json = False) -> None:
    """Describe a frame or a raw cache, without decoding it."""
    from kvdelta.contents import Contents
    from kvdelta.frame import MAGIC, Frame

    with files.reporting("read", file), file.open("rb") as opened:
        is_frame = MAGIC.startswith(opened.read(len(MAGIC)))
    if not is_frame:
        contents = Contents.of(kvdelta.KVCache.load(file))
        return output.fields({"kind": "raw cache", **_describe(contents), "bytes": file.stat().st_size}, json)
    frame = Frame(files.read_bytes(file))
    contents, prediction = frame.header.contents, frame.header.prediction
    coding = {name: getattr(prediction, name) for name in ("predictor", "window", "model", "checkpoint", "profile")}
    sizes = _sizes(len(frame), contents.nbytes, contents.numel)
    return output.fields(
        {
            "kind": "frame",
            "version": frame.version,
            **_describe(contents),
            **coding,
            "context": frame.header.context,
            **sizes,
        },
        json,
    )


def verify(
    frame: FrameFile,
    against: Annotated[Path | None, typer.Option(help="A raw cache that it must equal.")] = None,
    model: options.RecordedModel = None,
    json: options.Json = False,
) -> None:
    """Decode a frame and check every checksum."""
    kv = _decoder(model).decompress(files.read_bytes(frame))
    if against and not kv.same_bits(kvdelta.KVCache.load(against)):
        raise CacheError(f"{frame} is sound, but it holds another cache than {against}. Check the two names.")
    output.fields({"file": str(frame), "tokens": len(kv), "sound": True, "same_as": against and str(against)}, json)
