"""One model for as long as one process of the server has it loaded, and what the proxy can do with its caches."""

import asyncio
import logging
import math
import time
from typing import Any

from kvdelta.engines.llamacpp import loaded
from kvdelta.engines.llamacpp.client import Caller
from kvdelta.engines.llamacpp.forms import CURRENT_VERSION
from kvdelta.engines.llamacpp.loaded import Forms, Loaded
from kvdelta.engines.llamacpp.process import Process
from kvdelta.engines.llamacpp.proxy.held import Held, Label
from kvdelta.engines.llamacpp.proxy.prompts import Prompt
from kvdelta.engines.llamacpp.proxy.upstream import Upstream
from kvdelta.engines.llamacpp.served import Served
from kvdelta.errors import EngineError, KVDeltaError, cause_of
from kvdelta.store.costs import CostModel

_RETRY_SECONDS = 10.0
_USUAL_MICROBATCH = 512
_USUAL_SAVE_RATE = 1e9  # In bytes a second, until a save has been timed.
_FEWEST_TIMED_BYTES = 16_000_000  # A smaller save is mostly fixed costs.

_log = logging.getLogger(__name__)


class Model:
    """Knows what the server can do with this model's slots, and the key of their rows.

    Args:
        props, adapters: The replies of `/props` and `/lora-adapters`.
        has_several_keys: Whether clients with different API keys may use it.

    Attributes:
        forms: Those of its slot files. None while its slots cannot be saved and restored.
        problem: Why its caches do not go into the store.
        is_stale: Whether the server has loaded it again, perhaps from another file.
        has_inexact_rows: Whether the server has ever had rows that a prefill would not give. It can copy those to
            any slot, so no slot that it has filled by itself is trusted from then on.
        adapter_changes: How many requests to change the adapters' scales have begun or ended.
    """

    def __init__(
        self, upstream: Upstream, props: Any, adapters: Any, process: Process | None, has_several_keys: bool
    ) -> None:
        self._upstream, self.props, self.adapters, self._process = upstream, props, adapters, process
        self.has_several_keys, self.options = has_several_keys, process.options if process else None
        self.context = int(props["default_generation_settings"]["n_ctx"])  # Of one slot.
        self.costs = CostModel()
        self.forms: Forms | None = None
        self.problem: str | None = None
        self.is_stale = False
        self.adapter_changes = 0
        self.has_inexact_rows = False
        self._scales: dict[int, tuple[float, ...]] = {}  # As they were last read, by `adapter_changes` then.
        self._probe_at, self._save_rate = -math.inf, _USUAL_SAVE_RATE
        self._hashing: asyncio.Task[Loaded | None] | None = None

    def is_described_by(self, props: Any) -> bool:
        """Whether this is still the model that the server has, given a new reply of `/props`."""
        same = all(props.get(name) == self.props.get(name) for name in ("model_path", "build_info", "total_slots"))
        return same and not self.is_stale and (not self._process or self._process.handle.is_running())

    @property
    def is_owned(self) -> bool:
        """Whether the proxy has started the server, and so will be stopped before it."""
        return self._upstream.typed is not None

    @property
    def may_reload(self) -> bool:
        """Whether the server could load its model again without a sign in its process."""
        return not self.options or self.options.number("sleep-idle-seconds", 0) > 0

    @property
    def needs_checkpoints(self) -> bool:
        return self.forms is not None and self.forms.target.needs_checkpoints

    @property
    def is_old_build(self) -> bool:
        """Whether the server's slot files are older than version 4, or unknown.

        Such builds leave checkpoints out of their files, and ignore `id_slot` in Anthropic's dialect.
        """
        return self.forms is None or self.forms.target.version < CURRENT_VERSION

    @property
    def shares_cells(self) -> bool:
        """Whether all slots take their cells from one cache."""
        return not self.forms or any(section.streams == 1 for section in self.forms.target.attention)

    @property
    def has_own_cache(self) -> bool:
        """Whether the server keeps prompts in host memory."""
        return self.options.cache_bytes > 0 if self.options else self._upstream.typed is None

    @property
    def needs_idle_slots_empty(self) -> bool:
        """A server with a cache of its own empties idle slots that share cells, whenever a request starts.

        A sliding model relies on that. Its windows have few cells, and the server aborts if a checkpoint finds none.
        """
        may_slide = not self.forms or len(self.forms.target.attention) > 1
        server_would = self.has_own_cache and (not self.options or self.options.is_on("cache-idle-slots", True))
        return self.shares_cells and (may_slide or server_would)

    @property
    def may_shift_rows(self) -> bool:
        return not self.options or self.options.shifts_rows

    @property
    def may_mix_rows(self) -> bool:
        """Whether the server, left to choose a cache for a prompt, could take one that the prompt must not have."""
        shifts = self.options is not None and self.options.shifts_rows
        return self.has_several_keys or bool(self.adapters) or shifts or self.has_inexact_rows

    @property
    def is_left_alone(self) -> bool:
        """Whether requests pass through untouched, so that the server's own cache works as it would without us."""
        return not self.has_several_keys and (not self.forms or (bool(self.problem) and self.has_own_cache))

    @property
    def microbatch(self) -> int:
        return int(self.options.number("ubatch-size", _USUAL_MICROBATCH)) if self.options else _USUAL_MICROBATCH

    def note_inexact_rows(self) -> None:
        """Record that the server now has rows that are lossy, shifted, or from a client's own file."""
        self.has_inexact_rows = True

    async def label(self, namespace: str, prompt: Prompt | None, caller: Caller, *, fresh: bool = True) -> Label | None:
        """Return the label of the rows that a request would compute now, or None if its adapters cannot be read.

        Args:
            fresh: Whether to ask the server even though no change to its adapters has passed through the proxy.
        """
        if not self.adapters:
            return Label(namespace, ())
        try:
            named = prompt.scales(len(self.adapters), self.is_old_build) if prompt else None
        except ValueError:
            return None
        changes = self.adapter_changes
        if not named and (fresh or changes not in self._scales):
            self._scales = {changes: tuple(each["scale"] for each in await caller.call("/lora-adapters"))}
        return Label(namespace, named or self._scales[changes])

    def is_activated(self, label: Label) -> bool:
        """Whether some of a label's adapters start only at their invocation, so that rows depend on later tokens."""
        return any(self._activated(label))

    def _activated(self, label: Label) -> list[bool]:
        pairs = zip(self.adapters, label.scales, strict=True)
        return ["alora_invocation_tokens" in adapter for adapter, scale in pairs if scale]

    def may_use(self, label: Label | None, held: Held) -> bool:
        """Before their invocation, activated adapters use the rows of the model alone."""
        if not label or not held.label or label.namespace != held.label.namespace:
            return False
        return label == held.label or (not any(held.label.scales) and all(self._activated(label)))

    @property
    def is_due_for_probe(self) -> bool:
        return not self.forms and time.monotonic() > self._probe_at

    def learn(self, forms: Forms) -> None:
        """Hashing the GGUF, which may take a while, goes on in the background."""
        self.forms, self.problem = forms, None
        if self._process or self._upstream.namespace:
            self._hashing = asyncio.create_task(self._hash(forms))
        else:
            self._note(loaded.UNSEEN)

    def give_up(self, problem: str, *, for_good: bool) -> None:
        """Record that the server's slots cannot be saved and restored."""
        self._probe_at = math.inf if for_good else time.monotonic() + _RETRY_SECONDS
        self._note(problem)

    @property
    def has_given_up(self) -> bool:
        return self._probe_at == math.inf

    async def _hash(self, forms: Forms) -> Loaded | None:
        try:
            found = await asyncio.to_thread(
                Loaded.read, forms, self.props, self.adapters, self._process, self._upstream.gguf
            )
        except KVDeltaError as error:
            self._note(cause_of(error))
            return None
        self.costs.load_prefill_rate(found.model.producer("stored").identity)
        return found

    def _note(self, problem: str) -> None:
        if problem != self.problem:
            _log.warning("This model's caches are not stored. %s", problem)
        self.problem = problem

    @property
    def _loaded(self) -> Loaded | None:
        return self._hashing.result() if self._hashing and self._hashing.done() else None

    def has_rows_of(self, other: "Model") -> bool:
        return self is other or (self._loaded is not None and self._loaded == other._loaded and not self.problem)

    async def hashed(self, seconds: float | None = None) -> None:
        if self._hashing:
            await asyncio.wait([self._hashing], timeout=seconds)

    def served(self, label: Label) -> Served | None:
        """Return what keys a label's rows in the store, or None if that is not known."""
        if self.problem or not self._loaded:
            return None
        try:
            self._loaded.check_unchanged()
        except EngineError as error:
            self._note(str(error))
            return None
        return self._loaded.under(label.scales)

    @property
    def window(self) -> int | None:
        return self._loaded.model.weights.geometry.window if self._loaded else None

    @property
    def token_bytes(self) -> int:
        """The size of one token's rows in the full layers."""
        return sum(each.cell_bytes for form in filter(None, self.forms or ()) for each in form.attention[:1])

    def checkpoint_bytes(self, held: Held) -> int:
        """Estimate the size of one copy of a cache's windows and states."""
        forms, cells = (
            list(filter(None, self.forms or ())),
            min(held.size, (self.window or held.size) + self.microbatch),
        )
        states = sum(part.size for form in forms if form.recurrent for part in form.recurrent.parts)
        return states + cells * sum(each.cell_bytes for form in forms for each in form.attention[1:])

    def file_bytes(self, held: Held) -> int:
        """Estimate the size of a slot's file, on the high side."""
        copies = 1 if self.is_old_build else 2 + len(held.ranges or ())
        return self.token_bytes * held.size + copies * self.checkpoint_bytes(held)

    def note_save(self, held: Held, seconds: float) -> None:
        if (size := self.file_bytes(held)) >= _FEWEST_TIMED_BYTES and seconds > 0:
            self._save_rate = size / seconds

    def save_seconds(self, held: Held) -> float:
        """Estimate how long a save would stall the server."""
        return self.file_bytes(held) / self._save_rate
