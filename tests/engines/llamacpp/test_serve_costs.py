"""What a conversation through `kvdelta serve` writes and keeps, and which checkpoints it can resume from."""

from pathlib import Path

import ggufs
import psutil
import pytest
import servers
from serving import Chat, assume_slow_prefills, first_token, passage, proxied

import kvdelta
from kvdelta.engines.llamacpp.client import call

pytestmark = pytest.mark.engine


def reused(running, messages):
    """Of a prompt, how many tokens were reused before the proxy prefilled any, and how many were not."""
    call(running.url, "/v1/chat/completions", {"messages": messages, "max_tokens": 6, "ignore_eos": True})
    record = running.status()["requests"][0]
    return record["reused"], record["tokens"] - record["reused"]


def message(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize("kind", ["hybrid", "sliding"])
def test_new_conversations_reuse_a_system_prompt(build, tmp_path, kind):
    def opening(index, date="30"):
        return [message("system", f"{passage(1)} Today is {date} May."), message("user", passage(index, 200))]

    gguf = ggufs.tiny(kind, tmp_path / "m.gguf")
    with proxied(tmp_path / "store", gguf) as running:
        first, second = (reused(running, opening(index)) for index in (2, 3))
    assume_slow_prefills()
    with proxied(tmp_path / "store", gguf) as running:
        third, _, other_date = (reused(running, opening(*x)) for x in ((4,), (5, "31"), (6, "32")))
    assert first[0] == 0 and all(had > 900 and ran < 200 for had, ran in (second, third, other_date))


def test_a_sliding_model_resumes_within_its_first_window(tmp_path):
    gguf, current = ggufs.tiny("sliding", tmp_path / "m.gguf"), servers.llama_server("current")
    prompts = [list(range(length, 2 * length)) for length in (30, 46, 47, 48)]  # The window has 48 tokens.
    flags = "--parallel", 2, "-ctk", "f16", "-ctv", "f16"
    with proxied(tmp_path / "store", gguf, *flags, program=current) as running:
        for prompt in prompts:
            first_token(running.url, prompt)
        first_token(running.url, passage(1))  # A prefill that is long enough to be timed.
    assume_slow_prefills()
    with proxied(tmp_path / "store", gguf, *flags, program=current) as running:
        for index, prompt in enumerate(prompts):
            had, ours = first_token(running.url, [*prompt, 7, 8, 9], id_slot=index % 2)
            _, fresh = first_token(running.url, [*prompt, 7, 8, 9], id_slot=index % 2, cache_prompt=False)
            assert had >= len(prompt) - 1 and ours == pytest.approx(fresh, abs=0.02)


def test_replies_that_never_come_back_leave_nothing_behind(build, tmp_path):
    """The client keeps none of what was generated, and at the last question it drops its tool loop's reasoning too."""
    gguf, history = ggufs.tiny("hybrid", tmp_path / "m.gguf"), [message("system", passage(1))]
    history.append(message("user", passage(2, 300)))

    def loop(reasoning):
        steps = ([message("assistant", f"{reasoning}Step {x}."), message("tool", passage(x, 200))] for x in (3, 4, 5))
        return [each for step in steps for each in step]

    with proxied(tmp_path / "store", gguf) as running:
        question = sum(reused(running, history))
        for turns in (2, 4, 6):
            reused(running, history + loop("Hm. ")[:turns])
    assume_slow_prefills()
    with proxied(tmp_path / "store", gguf) as running:
        assert reused(running, [*history, *loop("Hm. "), message("assistant", "So."), message("user", "Ok.")])[1] < 60
        assert reused(running, [*history, *loop(""), message("user", "Next.")])[0] >= question - 8
    stats = kvdelta.Store(tmp_path / "store").stats()
    assert stats.conversations == 2 and stats.checkpoints <= 5


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_short_turns_that_take_each_other_s_slot_are_stored_only_at_the_exit(tmp_path, kind):
    gguf, chats = ggufs.tiny(kind, tmp_path / "m.gguf"), [Chat(1), Chat(2)]
    with proxied(tmp_path / "store", gguf, program=servers.llama_server("current")) as running:

        def stored_after(turns):
            for chat in chats * turns:
                chat.say(running.url)
                chat.messages[-1]["content"] = "Done."
            running.wait_until(lambda: not running.status()["waiting"])
            return kvdelta.Store(tmp_path / "store").stats().stored_tokens

        before = stored_after(2)
        assert stored_after(4) == before > 1800
        shown = running.status()["store"]
    assert shown["bytes"] == sum(shown["by_kind"].values())
    assert (shown["written"]["slot_files"] < 1000 < shown["memory_bytes"]) == Path("/dev/shm").is_dir()
    stats = kvdelta.Store(tmp_path / "store").stats()
    assert stats.conversations == 2 and stats.stored_tokens > before + 150


def test_slot_files_beyond_the_budget_go_to_disk_and_are_counted(tmp_path):
    gguf, current = ggufs.tiny("plain", tmp_path / "m.gguf"), servers.llama_server("current")
    with proxied(tmp_path / "store", gguf, "--cache-ram", 0, program=current) as running:
        for index in range(2):
            Chat(index).say(running.url)
        shown = running.status()["store"]
        assert shown["written"]["slot_files"] > 300_000 and not shown["memory_bytes"]
        running.wait_until(lambda: not running.status()["waiting"])
        family = [process := psutil.Process(running.process.pid), *process.children()]
        assert not [x.path for each in family for x in each.memory_maps() if ".bin" in x.path]
    assert kvdelta.Store(tmp_path / "store").stats().conversations == 2
