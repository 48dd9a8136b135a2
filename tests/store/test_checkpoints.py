"""Where a store keeps recurrent states and wrapped windows, and how many."""

import numpy as np
import pytest
import torch
from stores import blobs, cache, entries, lengths
from zoo import build, some_tokens

import kvdelta
from kvdelta import CacheError, Codec, Store, StoreWarning
from kvdelta.models.prefill import cache_argument
from kvdelta.store import admin_of, engine_of
from kvdelta.store.backends import connect
from kvdelta.store.snapshots import Snapshot, rows_only

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
END, OPENING = torch.tensor([1]), torch.tensor([0, 9, 8])  # Of a turn, and of a reply.


@pytest.fixture(scope="module")
def model():
    return build("lfm2")


def positions(location):
    return sorted(each.position for entry in entries(location) for each in entry.checkpoints or ())


def ask(model, store, *pieces, new=3, **options):
    options |= {"max_new_tokens": new, "min_new_tokens": new}
    return kvdelta.generate(model, store, torch.cat([*pieces, END, OPENING]), **GREEDY | options)


def thought_away(said, new=3):
    """The history as a thinking model's template renders it: without the end of the reply's opening."""
    return torch.cat([said[: -new - 2], said[-new:]])


@pytest.mark.parametrize("name", ["lfm2", "qwen2"])
@pytest.mark.parametrize(("chat", "compressed"), [(None, False), ("chat", False), (None, True)])
def test_a_reply_that_never_comes_back_leaves_nothing_behind(name, chat, compressed):
    model, store, written = build(name), Store("memory://", Codec.from_model(build(name), "fast")), 0
    store, history = store.in_conversation(chat) if chat else store, torch.cat([some_tokens(50), END])
    ends = [0]
    for turn in range(6):
        result = ask(model, store, history, some_tokens(8, turn + 2), new=17, compressed=compressed)
        assert result.reused_tokens == ends[-1]
        ends.append(len(history) + 9)
        earlier, history, written = history, thought_away(result.sequences[0], 17), written + result.saved.new_tokens
    stats = store.stats()
    assert (stats.conversations, stats.checkpoints, stats.stored_tokens, written) == (1, 3, ends[-1], ends[-1])
    edited = ask(model, store, earlier, some_tokens(8, 99))
    assert edited.reused_tokens == ends[-2] and store.remove(edited.sequences[0]) > 0


@pytest.mark.parametrize(("name", "compressed"), [("lfm2", False), ("qwen2", False), ("lfm2", True)])
def test_the_end_of_a_reply_is_kept_while_replies_come_back(name, compressed):
    model, said, reused_reply = build(name), some_tokens(50), []
    store = Store("memory://", Codec.from_model(model, "fast"))
    for turn, comes_back in enumerate([True, True, True, False, True, True, True]):
        result = ask(model, store, said, some_tokens(8, turn + 2), new=17, compressed=compressed)
        reused_reply.append(result.reused_tokens == len(said) - 1)
        said = result.sequences[0] if comes_back else thought_away(result.sequences[0], 17)
        assert store.stats().checkpoints <= 4
    assert reused_reply == [False, False, True, True, False, False, False]


@pytest.mark.parametrize("how", ["asked first", "pinned"])
def test_a_chat_that_goes_on_from_the_same_prompt_leaves_the_other_its_checkpoint(model, how):
    store, prompt = Store("memory://"), torch.cat([some_tokens(40), END, some_tokens(20, 3)])
    first = ask(model, store, prompt)
    if how == "pinned":
        store.pin(first.saved.id)
        said = torch.cat([prompt, END, some_tokens(30, 5)])
    else:
        said = ask(model, store, prompt, new=5).sequences[0]
    for turn in range(4):
        said = thought_away(ask(model, store, said, some_tokens(5, turn)).sequences[0])
    assert ask(model, store, first.sequences[0]).reused_tokens == first.saved.tokens == 62


def test_a_write_keeps_the_checkpoint_that_serves_a_position_and_replaces_turns_by_any_of_their_ids():
    store, tokens, names = Store("memory://keeps"), list(range(200)), []
    for stop in range(20, 201, 20):
        kv, chat = cache(tokens[:stop], state=True), store.in_conversation(f"turn {stop}")
        earlier = [admin_of(store).id_of(name) for name in (*names, "never written")]
        rows = rows_only(kv).slice(stop - 20, stop)
        engine_of(chat).extend(kv.tokens, rows, [Snapshot.of(kv)], replaces=earlier, keeps=[70])
        names.append(f"turn {stop}")
    assert positions("memory://keeps") == [20, 60, 200] and store.stats().conversations == 1


def test_the_limit_spares_the_checkpoint_that_a_conversation_on_another_branch_resumes_from():
    store, ours = Store("memory://", max_checkpoints=1), list(range(60))
    theirs, chat = [*ours[:25], 7, 7, 7], store.in_conversation("ours")
    chat.put(cache(ours[:20], state=True))
    engine_of(store.in_conversation("theirs")).extend(theirs, rows_only(cache(theirs, state=True)), [], continues=False)
    for stop in (40, 60):
        chat.put(cache(ours[:stop], state=True))
    assert len(store.get(theirs)) == 20 and store.stats().checkpoints == 2


@pytest.mark.parametrize("name", ["lfm2", "qwen2"])
def test_a_system_prompt_is_reused_from_the_second_chat_on_and_after_a_restart(name, tmp_path):
    model, system = build(name), torch.cat([some_tokens(100), END])
    with Store(tmp_path) as store:
        said = system
        for turn in range(5):
            said = ask(model, store, said, some_tokens(20, turn + 2)).sequences[0]
    result = ask(model, Store(tmp_path), system, some_tokens(20, 77))
    assert result.reused_tokens == 101
    assert torch.equal(result.sequences, model.generate(result.sequences[:, :-3], **GREEDY))


def test_twenty_chats_share_a_checkpoint_where_they_part(model):
    store, system = Store("memory://system", Codec("fast")), some_tokens(100)
    results = [ask(model, store, system, torch.tensor([10 + chat]), some_tokens(5, chat)) for chat in range(20)]
    assert [result.reused_tokens for result in results] == [0, 0, *[100] * 18] and positions("memory://system").count(
        100
    ) == 1
    assert "resumes only at a checkpoint, and no checkpoint lies within" in results[1].reason
    said = results[0].sequences[0]
    for turn in range(4):
        said = ask(model, store, said, some_tokens(5, turn)).sequences[0]
    assert ask(model, store, system, some_tokens(5, 77)).reused_tokens == 100


def test_get_returns_the_deepest_checkpoint_and_says_so(model, location):
    ids, store = some_tokens(300), Store(location)
    caches = [kvdelta.prefill(model, ids[:length]) for length in (100, 280, 300)]
    assert store.put_later(caches[2], caches[:2]).result().tokens == 300
    assert [len(store.get(ids[:length]) or ()) for length in (99, 100, 279, 299, 300)] == [0, 100, 100, 280, 300]
    assert "deepest checkpoint within them is at 100" in store.lookup(ids[:279]).reason
    assert store.get(ids).same_bits(caches[2]) and store.put(caches[2], caches[:2]).new_bytes == 0
    assert store.gc() == 0 and len(blobs(location)) == 5


def test_a_checkpoint_of_other_tokens_or_another_model_is_refused(model):
    kv = kvdelta.prefill(model, some_tokens(30))
    for other in (kvdelta.prefill(model, some_tokens(9, 2)), kvdelta.prefill(build("recurrent"), kv.tokens[:9])):
        with pytest.raises(CacheError, match="not an earlier point"):
            Store("memory://", Codec.from_model(model, "static")).put(kv, [other])


@pytest.mark.parametrize("harm", ["deleted", "altered"])
def test_a_bad_checkpoint_gives_way_to_an_earlier_and_is_written_again(model, tmp_path, harm):
    ids, store, backend = some_tokens(60), Store(tmp_path), connect(tmp_path)
    early, late = (kvdelta.prefill(model, ids[:length]) for length in (20, 60))
    store.put(late, [early])
    name = "chunks/" + entries(tmp_path)[0].checkpoints[-1].blob
    backend.delete(name) if harm == "deleted" else backend.upload(name, b"rot")
    assert "checkpoint at token 60" in store.verify()[0]
    with pytest.warns(StoreWarning, match="from 20 on"):
        assert lengths(store, late) == [20]
    assert store.put(late).tokens == 60 and store.get(ids).same_bits(late) and not store.verify()


def test_older_checkpoints_go_before_any_rows(model, tmp_path):
    store, said = Store(tmp_path, max_checkpoints=99), some_tokens(30)
    for turn in range(12):
        said = ask(model, store, said, some_tokens(5, turn)).sequences[0]
    before, kept = store.stats(), positions(tmp_path)
    Store(tmp_path, max_bytes=before.stored_bytes + 1000 - before.checkpoint_bytes / 4).gc()
    after = store.stats()
    assert after.stored_tokens == before.stored_tokens and after.stored_bytes <= after.max_bytes
    assert 3 <= after.checkpoints < 12 and positions(tmp_path) == [kept[0], *kept[1 - after.checkpoints :]]


def test_removal_takes_a_conversations_checkpoints_out_of_a_shared_chunk(model, tmp_path):
    store, system = Store(tmp_path), some_tokens(50)
    secret, other = (ask(model, store, system, some_tokens(20, chat)) for chat in (5, 6))
    assert store.remove(secret.saved.id) == 21 and positions(tmp_path) == [50, 71]
    assert len(blobs(tmp_path)) == 4 and ask(model, store, other.sequences[0]).reused_tokens == 71
    assert store.remove(store.branches()[-1].id) and not blobs(tmp_path)


def test_a_hybrid_conversation_goes_down_the_ladder_with_its_checkpoints(zoo, tmp_path):
    kv, codec = zoo.cache(300, "lfm2"), zoo.codec("static", "lfm2")
    Store(tmp_path, codec).put(kv)
    store = Store(tmp_path, codec, max_bytes=0.7 * Store(tmp_path).stats().stored_bytes, ladder=["static@2"])
    store.gc()
    aged = store.get(kv.tokens, provenance="lossy")
    assert store.get(kv.tokens) is None and len(aged) == 300
    assert np.array_equal(aged.states[0].parts["conv_0"], kv.states[0].parts["conv_0"])


def test_sliding_layers_are_not_held_whole(zoo):
    model, store = zoo.model("mistral"), Store("memory://", zoo.codec("linear", "mistral"))
    result = kvdelta.generate(model, store, some_tokens(1000), return_dict_in_generate=True, **GREEDY)
    held = store.get(result.sequences[0])
    assert held.firsts == [999 - 39] * 3 and store.stats().stored_bytes < 0.25 * 1002 * 3 * 128


@pytest.mark.parametrize("name", ["qwen2", "lfm2", "qwen3_5_text"])
def test_speculation_resumes_from_a_checkpoint(name):
    model, store, ids = build(name), Store("memory://"), some_tokens(20).repeat(4)
    options = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False}
    for reused in (0, 79):
        result = kvdelta.generate(model, store, ids, prompt_lookup_num_tokens=3, **options)
        assert result.reused_tokens == reused and torch.equal(result.sequences, model.generate(ids[None], **options))
        ids = torch.cat([result.sequences[0], ids[:9]])


def test_a_short_conversation_resumes_behind_the_first_token_of_a_long_one(zoo):
    model, store = zoo.model("gemma3"), Store("memory://")
    store.put(kvdelta.prefill(model, some_tokens(100)))
    short = kvdelta.prefill(model, torch.cat([some_tokens(100)[:1], some_tokens(20, 2)]))
    assert store.put(short).tokens == 21 and lengths(store, short) == [21]


def test_ageing_keeps_the_windows_of_a_conversations_first_turn(zoo, tmp_path):
    model, codec, ids = zoo.model("gemma3"), zoo.codec("linear", "gemma3"), some_tokens(600)
    store, early = Store(tmp_path, Codec.from_model(model, "fast")), kvdelta.prefill(model, ids[:38])
    store.put(early), store.put(kvdelta.prefill(model, ids))
    Store(tmp_path, codec, max_bytes=0.99 * store.stats().stored_bytes, ladder=["linear"]).gc()
    assert "linear" in {entry.rung for entry in entries(tmp_path)} and store.get(early.tokens).same_bits(early)


def test_a_conversation_that_fills_the_store_still_moves_its_checkpoint_on(tmp_path):
    model, said = build("nemotron_h"), some_tokens(20)
    state = Store("memory://").put(kvdelta.prefill(model, said)).new_bytes
    store, prompt_end = Store(tmp_path, max_bytes=3.5 * state), 0
    for turn in range(5):
        result = ask(model, store, said, some_tokens(2, turn))
        assert result.reused_tokens == prompt_end and store.stats().stored_bytes <= 3.5 * state
        said, prompt_end = result.sequences[0], len(said) + 3


@pytest.mark.parametrize(("given", "turns", "reused"), [(100, 3, [0, 100, 100, 100]), (20, 1, [0, 20, 100, 100])])
def test_chats_come_to_share_a_document_wherever_the_given_checkpoint_is(model, given, turns, reused):
    store, first_turns = Store("memory://"), []
    for chat in range(4):
        said = torch.cat([some_tokens(100), torch.tensor([10 + chat])])
        for turn in range(turns):
            ids = torch.cat([said, some_tokens(5, turn)])
            result = kvdelta.generate(model, store, ids, checkpoints=[given], **GREEDY)
            said, first_turns = result.sequences[0], first_turns + [result.reused_tokens] * (turn == 0)
    assert first_turns == reused


def test_whole_windows_resume_at_any_token(zoo):
    model, store, ids = zoo.model("gemma3"), Store("memory://"), some_tokens(300)
    results = [kvdelta.generate(model, store, ids[:n], whole_windows=True, **GREEDY) for n in (300, 200)]
    assert [result.reused_tokens for result in results] == [0, 199] and not store.stats().checkpoints


def test_plain_mistakes_are_named(model):
    store, kv = Store("memory://"), kvdelta.prefill(model, some_tokens(30))
    for remedy, mistake in {
        r"such as \[120\]": lambda: kvdelta.generate(model, store, kv.tokens, checkpoints=12),
        "list of caches": lambda: store.put(kv, kv),
        "Pass a kvdelta.Store": lambda: kvdelta.generate(model, "kv", kv.tokens),
    }.items():
        with pytest.raises(kvdelta.UsageError, match=remedy):
            mistake()


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text", "nemotron_h", "granitemoehybrid"])
def test_a_restored_hybrid_refuses_to_run_its_tokens_again(name):
    model, ids = build(name), some_tokens(100)
    kv, argument = kvdelta.prefill(model, ids[:40]), cache_argument()
    for prompt, options in ((ids[:40], {}), (ids, {"prompt_lookup_num_tokens": 3})):
        with pytest.raises(CacheError, match="cached tokens again"):
            model.generate(prompt[None], **{argument: kv.to_transformers()}, **options, **GREEDY)
    plain = model.generate(ids[None], **GREEDY)
    assert torch.equal(model.generate(ids[None], **{argument: kv.to_transformers()}, **GREEDY), plain)
    store = Store("memory://", Codec.from_model(model, "fast"))
    store.put(kv)
    assert kvdelta.generate(model, store, torch.cat([ids[:40], ids]), **GREEDY).reused_tokens == 40
