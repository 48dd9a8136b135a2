"""The commands on files: `prefill`, `compress`, `decompress`, `inspect` and `verify`."""

import filecmp
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import CacheError, UsageError
from kvdelta.io import files

if TYPE_CHECKING:
    from kvdelta.format.contents import Contents

FrameFile = Annotated[Path, typer.Argument(help="A frame, as `compress` writes.")]
Reference = Annotated[Path | None, typer.Option(help="For sibling: the raw cache that the frame is a delta against.")]


def _target(source: Path, chosen: Path | None, suffix: str, force: bool) -> Path:
    """Return the path to write, after checking that it is free and is not the input."""
    target = chosen or source.parent / (source.stem + suffix)
    if files.is_file(target) and files.is_file(source) and target.samefile(source):
        raise UsageError(f"{target} is the input. Name another output with --output.")
    files.check_free(target, force)
    return target


def _decoder(model: str | None) -> "kvdelta.Codec":
    """Return a codec that can decode any frame. A frame names its own model, unless `model` replaces that."""
    return kvdelta.Codec() if model is None else kvdelta.Codec.from_pretrained(model, "static")


def _encoder(
    predictor: str | None,
    rung_of: Callable[[str], str],
    producer: "kvdelta.Producer | None",
    model: str | None,
    small_model: str | None,
    profile: str | None,
) -> "kvdelta.Codec | None":
    """Return the codec that the options of `compress` ask for, or None if it needs a model and none is known.

    `rung_of` adds the bits, the window and the quantiser to a predictor's name.
    """
    from kvdelta.cache.identity import names_a_model
    from kvdelta.codec import codec_for
    from kvdelta.predictors.registry import CACHE_FITS
    from kvdelta.predictors.rung import Rung
    from kvdelta.profiles.choosing import learned_profile

    rung = Rung.parse(rung_of(predictor or "linear"))
    if profile and not (model or small_model):  # A profile that was fitted on caches needs no model.
        is_lossy = rung.fit != rung.predictor or rung.method.in_segments  # Other fits for `bits` have own names.
        alike = [fit for fit, method in CACHE_FITS.items() if (fit == method.lossy_fit) == is_lossy]
        identity = producer.identity if producer and names_a_model(producer) else ""
        learned = learned_profile(profile, [rung.fit or ""] if predictor else alike, identity)
        if not (learned or (producer and producer.name)):  # One of another kind is refused below, with the reason.
            learned = learned_profile(profile, CACHE_FITS, identity)
        if learned:
            return codec_for(learned, rung_of(predictor or CACHE_FITS.get(learned.info.predictor, rung.method).name))
    if not (rung.fit or model or small_model or profile):
        return kvdelta.Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser)
    name = model or (producer and producer.name)
    return kvdelta.Codec.on_rung(name, rung, profile, small_model) if name else None


def _sizes(size: int, raw: int, values: int | None) -> dict[str, Any]:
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
    from kvdelta.kernels.elements import FORMAT_OF
    from kvdelta.models.model import Model
    from kvdelta.models.prefill import compute, load_for
    from kvdelta.tools import texts

    source = Model(model)
    ids = texts.prompt_tokens(source, text, tokens)
    loaded, fp8 = load_for(source, dtype)
    start = time.perf_counter()
    kv = compute(loaded, ids, fp8=fp8)
    seconds = time.perf_counter() - start
    kv.producer = source.info.producer(FORMAT_OF[kv.array_dtype].name, len(kv))
    kv.save(target, overwrite=force)
    output.fields({"file": str(target), "tokens": len(kv), "bytes": target.stat().st_size, "seconds": seconds}, json)


def compress(
    cache: Annotated[Path, typer.Argument(help="A raw cache, as `prefill` writes, or a llama.cpp slot file.")],
    out: options.Output = None,
    model: options.RecordedModel = None,
    predictor: Annotated[
        str | None,
        typer.Option(
            "--predictor",
            "-p",
            help="A predictor or a rung. By default the profile's, linear, or with no model static.",
        ),
    ] = None,
    bits: options.Bits = None,
    quantiser: Annotated[
        str | None, typer.Option(help="With --bits: adaptive, fixed, turboquant or turboquant-prod.")
    ] = None,
    window: Annotated[int | None, typer.Option(help="For draft: attend to only the last N tokens.")] = None,
    reference: Reference = None,
    small_model: options.SmallModel = None,
    profile: options.Profile = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Compress a raw cache or a slot file. Nothing is lost, unless --bits asks for it."""
    target = _target(cache, out, ".kvd", force)
    from kvdelta import arrays
    from kvdelta.cache.kvcache import map_file
    from kvdelta.codec import streaming
    from kvdelta.engines.llamacpp import archive, forms
    from kvdelta.io.mapped import Maps
    from kvdelta.io.progress import Progress

    maps = Maps()
    data = maps.read(cache)
    is_slot = data[: len(forms.MAGIC)] == forms.MAGIC
    kv = None if is_slot else map_file(maps, cache)
    producer = None if kv is None else kv.producer
    is_unasked = all(x is None for x in (predictor, model, small_model, profile, bits, quantiser, window))
    if is_unasked and not (producer and producer.name and arrays.has_torch()):
        predictor = "static"
        output.notice("Coding with static, which needs no model. With --model or --profile the file is smaller.")
    rung_of = functools.partial(options.rung, bits=bits, window=window, quantiser=quantiser)
    codec = _encoder(predictor, rung_of, producer, model, small_model, profile)
    if codec is None:
        raise UsageError(
            f"{cache} does not say which model made it. Name one with --model, give a --profile that was fitted on "
            "caches (see `kvdelta profile list`), or use --predictor static."
        )
    if is_slot and reference:
        raise UsageError("A slot file takes no --reference. Leave it out, or keep slots in a store with sibling.")
    start = time.perf_counter()
    with files.atomic_path(target, force) as temporary, temporary.open("wb") as file:
        if kv is None:
            values = archive.compress(codec, data, file, target.parent, maps, Progress(True))
            tokens, raw_bytes = None, len(data)
        else:
            tokens, raw_bytes, values = len(kv), kv.nbytes, kv.numel()
            other = map_file(maps, reference) if reference else None
            streaming.write_frame(codec, kv, file, maps, Progress(True), other)
    sizes = _sizes(target.stat().st_size, raw_bytes, values)
    output.fields({"file": str(target), "tokens": tokens, **sizes, "seconds": time.perf_counter() - start}, json)


def decompress(
    frame: FrameFile,
    out: options.Output = None,
    model: options.RecordedModel = None,
    reference: Reference = None,
    start: Annotated[int | None, typer.Option(help="The first position to restore.")] = None,
    stop: Annotated[int | None, typer.Option(help="The position after the last.")] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Restore the raw cache or the slot file that was compressed."""
    from kvdelta.engines.llamacpp import archive, inexact

    is_slot = _starts_with(frame, archive.MAGIC)
    target = _target(frame, out, ".bin" if is_slot else ".safetensors", force)
    if is_slot and (start, stop) != (None, None):
        raise UsageError("A slot file is restored whole. Leave out --start and --stop.")
    codec, began = _decoder(model), time.perf_counter()
    with files.atomic_path(target, force) as temporary:
        # The cache is let go at once, since Windows may refuse to rename a file that is mapped.
        restored = _restored(_restore(codec, frame, temporary, reference, start, stop))
        if is_slot and restored["provenance"] != "exact":
            inexact.note_file(temporary)
    figures = {"bytes": target.stat().st_size, "seconds": time.perf_counter() - began}
    output.fields({"file": str(target), **restored, **figures}, json)


def _starts_with(path: Path, magic: bytes) -> bool:
    with files.reporting("read", path), path.open("rb") as opened:
        return opened.read(len(magic)) == magic


def _restore(
    codec: "kvdelta.Codec",
    source: Path,
    target: Path,
    reference: Path | None,
    start: int | None = None,
    stop: int | None = None,
) -> "kvdelta.KVCache | None":
    """Decode a frame or a slot archive into `target`. Return the cache, or None for an archive that has no frame."""
    from kvdelta.cache.kvcache import map_file
    from kvdelta.codec import streaming
    from kvdelta.engines.llamacpp import archive
    from kvdelta.format.frame import Frame
    from kvdelta.io.mapped import Maps
    from kvdelta.io.progress import Progress

    maps = Maps()
    data, other = maps.read(source), map_file(maps, reference) if reference else None
    if data[: len(archive.MAGIC)] == archive.MAGIC:
        with target.open("wb") as file:
            return archive.Archive(data).restore(codec, file, target.parent, maps, Progress(True))
    if (start, stop) == (None, None):
        return streaming.write_cache(codec, Frame(data), target, maps, Progress(True), other)
    kv = codec.decompress(data, reference=other, start=start, stop=stop)
    kv.save(target, overwrite=True)
    return kv


def _restored(kv: "kvdelta.KVCache | None") -> dict[str, Any]:
    return {"provenance": "exact"} if kv is None else {"tokens": len(kv), "provenance": kv.provenance}


def _describe(contents: "Contents") -> dict[str, Any]:
    producer = contents.producer
    return {
        "tokens": contents.stop - contents.start,
        "start": contents.start,
        "layers": len(contents.layers),
        "sliding_layers": sum(layer.kind == "sliding" for layer in contents.layers),
        "state_layers": len(contents.state_parts()) or None,
        "dtype": contents.dtype,
        "provenance": contents.provenance,
        "producer": producer and producer.name,
        "producer_identity": producer and producer.identity,
        "rope_regime": (producer and producer.rope) or None,
    }


def inspect(file: Annotated[Path, typer.Argument(help="A frame or a raw cache.")], json: options.Json = False) -> None:
    """Describe a frame or a raw cache, without decoding it."""
    from kvdelta.cache.kvcache import contents_of, map_file
    from kvdelta.engines.llamacpp import archive, forms
    from kvdelta.format.frame import MAGIC, Frame
    from kvdelta.io.mapped import Maps

    data, kind = Maps().read(file), "frame"
    if data[: len(forms.MAGIC)] == forms.MAGIC:
        return output.fields({"kind": "llama.cpp slot", "bytes": len(data)}, json)
    if data[: len(archive.MAGIC)] == archive.MAGIC:
        frame, kind = archive.Archive(data).frame, "compressed llama.cpp slot"
        if frame is None:
            return output.fields({"kind": kind, "predictor": "deflate", "bytes": len(data)}, json)
    elif MAGIC.startswith(bytes(data[: len(MAGIC)])):
        frame = Frame(data)
    else:
        contents = contents_of(map_file(Maps(), file))
        return output.fields({"kind": "raw cache", **_describe(contents), "bytes": len(data)}, json)
    header, names = frame.header, ("predictor", "window", "top_k", "quantiser", "model", "checkpoint", "profile")
    coding = {name: getattr(header.prediction, name) for name in names}
    against = {"context": header.context, "reference": header.reference}
    sizes = _sizes(len(data), header.contents.nbytes, header.contents.numel)
    return output.fields(
        {"kind": kind, "version": frame.version, **_describe(header.contents), **coding, **against, **sizes}, json
    )


def verify(
    frame: FrameFile,
    against: Annotated[Path | None, typer.Option(help="A raw cache or a slot file that it must equal.")] = None,
    model: options.RecordedModel = None,
    reference: Reference = None,
    json: options.Json = False,
) -> None:
    """Decode a frame and check every checksum."""
    from kvdelta.engines.llamacpp import archive

    with files.scratch_folder(files.cache_folder()) as folder:
        kv = _restore(_decoder(model), frame, restored := folder / "restored", reference)
        if not against:
            same = True
        elif kv is None or _starts_with(frame, archive.MAGIC):
            with files.reporting("read", against):
                same = filecmp.cmp(restored, against, shallow=False)
        else:
            same = kv.same_bits(kvdelta.KVCache.load(against))
    if not same:
        provenance = _restored(kv)["provenance"]
        cause = "it holds another cache than" if provenance == "exact" else f"it is {provenance}, and so differs from"
        raise CacheError(f"{frame} is sound, but {cause} {against}. Check the two names.")
    output.fields({"file": str(frame), **_restored(kv), "sound": True, "same_as": against and str(against)}, json)
