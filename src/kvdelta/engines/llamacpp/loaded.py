"""What a running llama-server has loaded, by which its caches are keyed."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvdelta.engines.llamacpp import slots, weights
from kvdelta.engines.llamacpp.forms import CURRENT_VERSION, Form
from kvdelta.engines.llamacpp.options import Options
from kvdelta.engines.llamacpp.process import Process, changed_error
from kvdelta.engines.llamacpp.served import Served
from kvdelta.engines.llamacpp.weights import Geometry, Weights
from kvdelta.errors import EngineError
from kvdelta.format.digests import file_digest
from kvdelta.io import files

# Builds with this entry in `/props` rotate rows before they quantise them. Older ones do not, in files of one form.
_PROPERTY_OF_ROTATING_BUILDS = "media_marker"

UNSEEN = (
    "kvdelta cannot tell which options this server runs with, and some, such as RoPE's, change its cache. "
    "Run it on this machine as the same user, and start it again after a change to its config.ini. "
    "Or give a --namespace that only servers with the same options use."
)


class Forms(NamedTuple):
    """The forms of a server's own cache, and of its draft model's if it has one."""

    target: Form
    draft: Form | None

    @classmethod
    def of(cls, slot: slots.SlotFile, status: Any) -> "Forms":
        """Raises `UnknownLayout` if no slot may be restored here. `status` is a used slot's entry in `/slots`."""
        if slot.problem:
            raise slots.UnknownLayout(slot.problem)
        kinds = status.get("params", {}).get("speculative.types", "draft").split(",")
        drafts = status.get("speculative") and not all(kind.startswith(("none", "ngram")) for kind in kinds)
        if drafts and slot.version < CURRENT_VERSION:
            raise slots.UnknownLayout("this build leaves the draft model's cache out of it, and aborts after a restore")
        try:
            return cls(slot.form, slots.parse_draft(slot).form if slot.draft_state else None)
        except slots.Empty:  # The draft model reads the target's cache.
            return cls(slot.form, None)


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "_Stamp | None":
        try:
            status = path.stat()
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Loaded:
    """The files that a server has loaded.

    Args:
        model: The model with no adapter applied.
        adapters: The digest of each adapter.
        stamps: What each file looked like when it was hashed.
    """

    model: Served
    adapters: tuple[str, ...]
    stamps: dict[Path, _Stamp | None] = dataclasses.field(compare=False)

    @classmethod
    def read(
        cls, forms: Forms, props: Any, adapters: Any, process: Process | None, gguf: files.StrPath | None
    ) -> "Loaded":
        """Hash the server's files. Raises `KVDeltaError` unless they are known to be the ones that it loaded.

        Args:
            props, adapters: The replies of `/props` and `/lora-adapters`.
            process: None only where the user has vouched for the server with a namespace.
            gguf: A copy of the model's file, which the user vouches for.
        """
        options = process.options if process else Options((), Path.cwd())
        shards = weights.find_shards(options.folder / props["model_path"], gguf)
        adapter_files = [options.folder / each["path"] for each in adapters]
        paths = [*(() if gguf else shards), *adapter_files, *options.row_files]
        stamps = {path: _Stamp.of(path) for path in paths}
        if process:
            process.check_loaded(paths)
        model, digests = Weights.read(shards), tuple(map(file_digest, adapter_files))
        settings = options.row_settings(str(props.get("build_info")))
        for path, stamp in stamps.items():
            if _Stamp.of(path) != stamp:
                raise changed_error(path)
        parts = (part for each in forms.target.attention for part in (*each.keys, *each.values))
        if (
            any(part.type.is_quantised for part in parts)
            and forms.target.version == 2
            and _PROPERTY_OF_ROTATING_BUILDS not in props
        ):
            settings = *settings, str(props.get("build_info"))
        if model.geometry.long_rope_after:
            settings += model.geometry.settings(_sequence_cells(props, options, forms.target))
        draft = _draft(forms.draft, model, settings, options) if forms.draft else None
        return cls(Served(forms.target, model, (), settings, draft), digests, stamps)

    def under(self, scales: Sequence[float]) -> Served:
        """Return the model with its adapters at these scales."""
        applied = tuple((digest, scale) for digest, scale in zip(self.adapters, scales, strict=True) if scale)
        draft = self.model.draft and dataclasses.replace(self.model.draft, adapters=applied)
        return dataclasses.replace(self.model, adapters=applied, draft=draft)

    def check_unchanged(self) -> None:
        """A file that is overwritten in place changes the weights of a server that has it mapped.

        One that is replaced or deleted does not, since the server keeps the old one.
        """
        for path, stamp in self.stamps.items():
            if stamp and (now := _Stamp.of(path)) and now.inode == stamp.inode and now != stamp:
                raise changed_error(path)


def _sequence_cells(props: Any, options: Options, form: Form) -> int:
    """LongRoPE goes by the cells that one sequence could take. `/props` gives fewer under `--kv-unified-per-slot`."""
    if not (cap := options.number("kv-unified-per-slot", 0)):
        return int(props["default_generation_settings"]["n_ctx"])
    if not (cells := options.number("ctx-size", cap * props["total_slots"])):
        raise EngineError("This model's RoPE depends on the size of its cache, which -c 0 hides. Give -c a size.")
    return int(cells // form.attention[0].streams)


def _draft(form: Form, target: Weights, settings: tuple[str, ...], options: Options) -> Served:
    """The target checks every drafted token, so a draft's rows can never change a reply."""
    name = options.value("spec-draft-model")
    own = Weights.read(weights.find_shards(options.folder / name)) if name else None
    own = own or dataclasses.replace(target, geometry=Geometry())
    widths = [part.size for section in form.attention for part in (*section.keys, *section.values)]
    return Served(form, own, (), (*settings, "draft for", *target.digests, str(widths)))


def reason_to_distrust(slot: slots.SlotFile, options: Options | None, props: Any, adapters: Any) -> str | None:
    """Say why the rows of a slot that kvdelta did not watch being filled may not be those that a prefill would give."""
    if adapters:
        return "the server has adapters, and does not say under which of them a slot was filled"
    if options and options.shifts_rows:
        return "the server may have shifted its rows, under --context-shift or --cache-reuse"
    if not options and 2 * len(slot.tokens) >= props["default_generation_settings"]["n_ctx"] - 4:
        return "it fills half of its context, as a shifted context does, and the server's flags cannot be seen"
    return None
