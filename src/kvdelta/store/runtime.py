"""What a process holds for an open store. `Store`, `EngineStore` and `Admin` are all views of it."""

import functools

from kvdelta.codec import Codec, encoder_of
from kvdelta.store.auto.backlog import Backlog
from kvdelta.store.auto.learner import Learner
from kvdelta.store.background import Background
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.conversations import Conversations
from kvdelta.store.costs import CostModels
from kvdelta.store.defaults import DefaultModel, default_dtypes
from kvdelta.store.entry import ENTRIES
from kvdelta.store.index.settings import Settings, SharedSettings
from kvdelta.store.index.trie import Trie
from kvdelta.store.maintenance.ageing import Ageing
from kvdelta.store.maintenance.mending import Mender
from kvdelta.store.maintenance.reconciling import reconcile
from kvdelta.store.maintenance.upkeep import Upkeep
from kvdelta.store.parts import Parts
from kvdelta.store.read import Finder


class Runtime:
    """The parts of an open store that writes with one codec. Handles on its namespaces and conversations share it."""

    def __init__(
        self,
        codec: Codec,
        storage: ChunkStorage,
        settings: SharedSettings,
        costs: CostModels,
        max_pending_bytes: float,
        max_checkpoints: int,
    ) -> None:
        self.codec, self.storage, self.settings, self.costs = codec, storage, settings, costs
        self.max_pending_bytes, self.max_checkpoints = max_pending_bytes, max_checkpoints
        self.model = encoder_of(codec).loader.model
        self.backend, self.trie = storage.backend, Trie(storage.backend)
        self.upkeep = Upkeep(self.trie, storage, self._age)
        self.parts = Parts(self.trie, storage, self.upkeep, Mender(storage, self.upkeep, codec.prediction))
        self.conversations = Conversations(codec, self.parts)
        self.finder = Finder(codec, self.parts, settings, costs)
        self.learner = Learner(codec, self.parts, costs)
        self.backlog = Backlog(self.parts, self.learner.current)
        self.background = Background(max_pending_bytes)
        self.default_model = DefaultModel(self.backend)
        self.default_dtypes = functools.cache(functools.partial(default_dtypes, self.model))
        self._ladder_codecs: dict[tuple[str | None, str], Codec] = {}

    def reopened(
        self, codec: Codec, storage: ChunkStorage | None = None, settings: SharedSettings | None = None
    ) -> "Runtime":
        """Return a runtime with the same options and measurements, which remembers nothing of the index."""
        storage, settings = storage or self.storage, settings or self.settings
        return Runtime(codec, storage, settings, self.costs, self.max_pending_bytes, self.max_checkpoints)

    def prepare_to_write(self, *, with_choices: bool = True) -> Settings:
        """Create the store or save its settings, and upgrade it if an earlier release wrote it."""
        if not (settings := self.settings.save(with_choices=with_choices)).upgraded:
            reconcile(self.trie, self.trie.survey())
            settings = self.settings.save(with_choices=with_choices, upgraded=True)
        return settings

    def prepare_to_change(self) -> bool:
        """Get ready to change what is stored, without saving any setting. Returns False if there is no store."""
        self.flush()
        if exists := self.backend.exists() or any(self.backend.scan(ENTRIES)):
            self.prepare_to_write(with_choices=False)
        return exists

    def flush(self) -> None:
        self.background.flush()
        self.upkeep.worker.wait()

    def close(self) -> None:
        self.flush()
        self.learner.stop()
        self.upkeep.traffic.share(self.trie.clock())
        self.storage.close()

    def _age(self, settings: Settings, excess: float) -> None:
        Ageing(self.codec, self.parts, settings, self._ladder_codecs).run(excess)
