"""Any sequence of operations leaves a store with just the conversations that a plain dictionary has."""

import functools
import itertools
import math
import secrets
import sys
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from stores import blobs

import kvdelta
from kvdelta import Store
from kvdelta.arrays.tensors import as_tensor
from kvdelta.store import admin_of, engine_of
from kvdelta.store.backends import connect
from kvdelta.store.index.trie import tokens_of

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")

MODELS = {"rows": "llama", "windows": "mistral", "states": "lfm2"}
# So few tokens that conversations often meet, in runs that end inside chunks and at their ends.
RUNS = st.builds(lambda token, count: (token,) * count, st.sampled_from([2, 3, 4]), st.sampled_from([1, 9, 40, 216]))
CHOICES = st.integers(0, 999)


class Kept(NamedTuple):
    tokens: tuple
    stored: int  # How many of them. Eviction leaves fewer.
    name: str | None = None
    lossy: bool = False


def prefixes(sequences):
    """Hashes stand for them, which is much quicker than tuples."""
    return {each for tokens in sequences for each in itertools.accumulate(tokens, lambda a, b: hash((a, b)), initial=0)}


def starts_with(tokens, opening):
    return tokens[: len(opening)] == opening


class Machine(RuleBasedStateMachine):
    def __init__(self, new_location, codec, prefill):
        super().__init__()
        self.new_location, self.prefill = new_location, prefill
        self.location = new_location()
        self.store = Store(self.location, codec)
        self.kept = {}  # By id, and whether it is lossy.
        self.pins = {}  # Their ids, by their tokens.
        self.said = [(2,) * 30]  # All that was ever put, or might be.
        self.replaced = set()  # The tails of these may stay in a shared chunk.

    def pick(self, number, among):
        return list(among)[-1 - number % len(among)]

    def exact(self):
        return {id_: each for (id_, lossy), each in self.kept.items() if not lossy}

    def write(self, tokens, name=None, replaces=None):
        handle = self.store.in_conversation(name) if name else self.store
        saved = handle.put(self.prefill(tokens), replaces=replaces)
        self.store.flush()
        assert saved.tokens == len(tokens)
        extended = {
            id_: x.stored for id_, x in self.exact().items() if not x.name and starts_with(tokens, x.tokens[: x.stored])
        }
        moved = (
            [] if name or replaces else [id_ for id_, stored in extended.items() if stored == max(extended.values())]
        )
        for key in [*((id_, False) for id_ in [*moved, saved.id, replaces]), (replaces, True)]:
            self.replaced.update([self.kept.pop(key).tokens] if key in self.kept else [])
        if name and (aged := self.kept.get((saved.id, True))) and aged.tokens != tokens:
            self.replaced.add(self.kept.pop((saved.id, True)).tokens)
        self.kept[saved.id, False] = Kept(tokens, len(tokens), name)
        self.said.append(tokens)

    @rule(
        base=CHOICES, back=st.sampled_from([0, 0, 3, 25, 999]), run=RUNS, name=st.sampled_from([None, None, "a", "b"])
    )
    def put_or_branch(self, base, back, run, name):
        tokens = self.pick(base, self.said)
        self.write((tokens[: max(len(tokens) - back, 0)] + run)[:600], name)

    @rule(base=CHOICES, length=st.sampled_from([5, 30, 256, 999]))
    def put_a_prefix(self, base, length):
        self.write(self.pick(base, self.said)[:length])

    @precondition(exact)
    @rule(which=CHOICES, run=RUNS)
    def replace_a_reply(self, which, run):
        id_ = self.pick(which, self.exact())
        self.write((self.exact()[id_].tokens[:-5] + run)[:600], replaces=id_)

    @rule(base=CHOICES, name=st.sampled_from([None, "a"]), back=st.sampled_from([0, 4]))
    def talk_until_chunks_are_merged(self, base, name, back):
        tokens = self.pick(base, self.said)[:150]
        while len(tokens) < 256 + 60:
            tokens = tokens[: len(tokens) - back] + (2 + len(tokens) % 3,) * 52
            self.write(tokens, name)

    @rule(base=CHOICES, length=st.sampled_from([5, 100, 999]))
    def get(self, base, length):
        if found := self.store.get(tokens := self.pick(base, self.said)[:length]):
            expected = self.prefill(tokens[: len(found)])
            for ours, theirs in zip(found.attention, expected.attention, strict=True):
                count = min(ours.count, theirs.count)
                last = ({name: as_tensor(x[:, -count:]) for name, x in layer.parts.items()} for layer in (ours, theirs))
                torch.testing.assert_close(*last, atol=0.15, rtol=0.05)
            assert found.tokens.tolist() == list(tokens[: len(found)]) and found.states.keys() == expected.states.keys()

    def pinnable(self):
        """Pins reach lossy copies too, which the dictionary does not follow."""
        whole = {id_: x for id_, x in self.exact().items() if x.stored == len(x.tokens)}
        return {} if any(lossy for _, lossy in self.kept) else whole

    @precondition(pinnable)
    @rule(which=CHOICES, length=st.sampled_from([None, 20, 256]))
    def pin(self, which, length):
        id_ = self.pick(which, self.pinnable())
        tokens = self.exact()[id_].tokens[:length]
        if tokens not in self.pins:
            assert self.store.pin(tokens if length else id_) == len(tokens)
            found = self.store._locate(torch.tensor(tokens))
            (self.pins[tokens],) = (each.mark.id for each in found if each.mark.kind == "pin")
            assert any(row.pinned and row.tokens == len(tokens) for row in self.store.conversations())

    @precondition(lambda self: self.pins)
    @rule(which=CHOICES)
    def unpin(self, which):
        id_ = self.pins.pop(tokens := self.pick(which, self.pins))
        assert [self.store.unpin(tokens) for _ in range(2)] == [len(tokens), 0]
        if not any(starts_with(other, tokens) for other in self.owned(lossy=False)):
            # It has become a conversation, with an id that a named one may still have.
            assert (id_, len(tokens)) in [(row.id, row.tokens) for row in self.store.conversations()]
            assert self.store.remove(tokens)
            self.forget(tokens)

    def forget(self, tokens):
        self.kept = {key: each for key, each in self.kept.items() if each.tokens != tokens}
        self.pins.pop(tokens, None)

    @precondition(lambda self: self.kept)
    @rule(which=CHOICES, by_id=st.booleans())
    def remove(self, which, by_id):
        key = self.pick(which, self.kept)
        tokens = self.kept[key].tokens
        if by_id or any(each.tokens == tokens[:-1] for each in self.kept.values()):
            self.store.remove(wanted := key[0][:12])
            self.kept = {other: each for other, each in self.kept.items() if other[0] != key[0]}
            self.pins = {pinned: id_ for pinned, id_ in self.pins.items() if id_ != key[0]}
        else:
            self.store.remove(wanted := tokens)
            self.forget(tokens)
        assert self.store.remove(wanted) == self.store.remove([*tokens, 5, 5]) == 0

    @precondition(lambda self: self.kept)
    @rule(share=st.sampled_from([0.5, 0.85]), ladder=st.sampled_from([[], ["static"], ["static@2"]]))
    def age_and_evict(self, share, ladder):
        with Store(
            self.location, self.store.codec, max(share * admin_of(self.store).usage(), 10_000), ladder=ladder
        ) as other:
            other.gc()
        with Store(self.location, max_bytes=math.inf, ladder=[]) as other:
            other.gc()
        before, self.kept, survey = self.kept, {}, self.store._runtime.trie.survey()
        for entry in survey.reachable:
            for mark in filter(lambda mark: mark.is_conversation, entry.marks):
                lossy = survey.path_to(entry)[0].entry.parent_id.endswith("lossy")
                old = (before.get((mark.id, False)) if lossy else None) or before[mark.id, lossy]
                assert (mark.id, lossy) not in self.kept and mark.position <= len(old.tokens)
                self.kept[mark.id, lossy] = old._replace(stored=mark.position, lossy=lossy)
        self.replaced.update(each.tokens for each in before.values())

    @rule()
    def go_on_in_a_copy(self):
        target = Store(location := self.new_location(), self.store.codec)
        copied = self.store.copy_to(target)
        assert (copied.conversations, copied.skipped) == (len(self.kept), 0)
        self.store.close()
        self.store, self.location = target, location

    def owned(self, lossy):
        return [x.tokens[: x.stored] for x in self.kept.values() if x.lossy == lossy] + [*self.pins] * (not lossy)

    @invariant()
    def it_lists_what_was_kept(self):
        rows = self.store.conversations()
        wanted = sorted((id_, each.stored) for (id_, _), each in self.kept.items())
        ends = {each.tokens[: each.stored] for each in self.exact().values()}
        wanted += [(id_, len(tokens)) for tokens, id_ in self.pins.items() if tokens not in ends]
        assert sorted((row.id, row.tokens) for row in rows) == sorted(wanted)

    @invariant()
    def it_holds_their_tokens_and_no_others(self):
        survey = self.store._runtime.trie.survey()
        assert len(survey.reachable) == len(survey.entries)
        for lossy in (False, True):
            paths = [survey.path_to(entry) for entry in survey.reachable if survey.is_end(entry)]
            held = prefixes(tokens_of(x).tolist() for x in paths if x[0].entry.parent_id.endswith("lossy") == lossy)
            assert prefixes(self.owned(lossy)) <= held <= prefixes([*self.owned(lossy), *self.replaced])

    @invariant()
    def whole_conversations_resume_at_their_ends(self):
        producer = self.store.codec.producer(torch.bfloat16, 1)
        for each in self.exact().values():
            assert (
                each.stored < len(each.tokens)
                or engine_of(self.store).match(each.tokens, producer).length == each.stored
            )

    def teardown(self):
        if sys.exc_info()[0]:  # A failure here would hide that of the step.
            return
        assert not self.store.verify()
        for id_ in [*(id_ for id_, _ in self.kept), *self.pins.values()]:
            self.store.remove(id_)
        assert not blobs(self.location) and not list(connect(self.location).scan("entries/"))
        self.store.close()


@pytest.mark.parametrize("kind", MODELS)
def test_a_store_agrees_with_a_dictionary_of_conversations(zoo, location, kind):
    def new_location():
        own = secrets.token_hex(4)
        if location.startswith("s3"):
            return location.replace("?", f"-{own}?")
        return location + own

    name = MODELS[kind]
    zoo.codec("static", name), zoo.codec("static@2", name)
    prefill = functools.lru_cache(256)(lambda tokens: kvdelta.prefill(zoo.model(name), list(tokens)))
    examples, steps = {"memory": (20, 16), "redis": (4, 12), "s3": (1, 8)}.get(location.partition(":")[0], (4, 12))
    run_state_machine_as_test(
        lambda: Machine(new_location, zoo.codec("fast", name), prefill),
        settings=settings(
            max_examples=examples,
            stateful_step_count=steps,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
