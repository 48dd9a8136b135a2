"""A store's records, changed behind their checksums. A look-up must give the conversation's own cache, or miss."""

import shutil
import tempfile

from goldens import LATER, LATER_CHECKPOINTS, turns

from fuzz import mutations
from kvdelta import Codec, KVCache, Store
from kvdelta.store.backends import connect
from kvdelta.store.index.records import seal, unseal


class Target:
    def __init__(self, chance):
        with tempfile.TemporaryDirectory() as folder:
            backend = connect(shutil.copytree(LATER / "store", f"{folder}/store"))
            self._records = dict(backend.scan(""))
            self._blobs = {
                name: backend.fetch(name) for kind in ("chunks/", "profiles/") for name in backend.blobs(kind)
            }
        self._learnt, self._codec = KVCache.load(LATER / "learnt.safetensors"), Codec("fast")
        self._entries = [name for name in self._records if name.startswith("entries/")]
        self._json = mutations.Json([unseal(record)[0] for record in self._records.values()])

    def __call__(self, chance):
        records, backend = dict(self._records), connect("memory://fuzzed")
        name = chance.choice(self._entries)
        fields, tail = unseal(records[name])
        if chance.random() < 0.1:
            records[name] = mutations.splice(chance, records[name])
        else:
            records[name] = seal(self._json(chance, fields), tail)
        for name, old in list(backend.scan("")):
            backend.swap(name, old, None)
        for name, record in records.items():
            backend.swap(name, None, record)
        for name, blob in self._blobs.items():
            backend.upload(name, blob)

        whole = True
        with Store("memory://fuzzed", self._codec) as store:
            for stop in chance.sample(LATER_CHECKPOINTS, 2):
                found = store.get(turns(stop).tokens)
                assert found is None or found.same_bits(turns(len(found)))
                whole &= found is not None and len(found) == stop
            found = store.in_namespace("learnt").get(self._learnt.tokens)
            assert found is None or found.same_bits(self._learnt.slice(0, len(found)))
            chance.choice((store.stats, store.conversations, store.verify))()
        return whole
