"""When the proxy saves and stores, and the process that codes. None of this needs a server."""

import asyncio
import dataclasses

import numpy as np
import psutil
import pytest

from kvdelta import Store
from kvdelta.engines.llamacpp.forms import AttentionForm, Form, PartForm, RecurrentForm
from kvdelta.engines.llamacpp.loaded import Forms
from kvdelta.engines.llamacpp.proxy import coder, pacing, saver, shelf
from kvdelta.engines.llamacpp.proxy.held import Held, Label
from kvdelta.engines.llamacpp.proxy.history import History
from kvdelta.engines.llamacpp.proxy.model import Model
from kvdelta.errors import StoreError

TOKEN_BYTES, STATE_BYTES = 64 << 10, 150 << 20  # Those of Qwen3.6-27B.


@pytest.mark.parametrize(("in_memory", "most"), [(True, 2), (False, 4)])
@pytest.mark.parametrize("prefill_rate", [20, 2000])
def test_writes_and_stalls_grow_with_the_tokens(in_memory, most, prefill_rate):
    model = Model(None, {"default_generation_settings": {"n_ctx": 1 << 20}}, [], None, False)
    half = (PartForm(1, TOKEN_BYTES // 2),)
    model.forms = Forms(Form(4, (AttentionForm(half, half),), RecurrentForm((PartForm(0, STATE_BYTES),), 64)), None)
    model.costs.given_rate = prefill_rate
    held, written, stalled = Held(Label("", ()), np.zeros(0, np.int32), 0, 0), 0, 0.0
    for size in range(100, 200_000, 100):
        held = dataclasses.replace(held, replied=size)
        if pacing.is_worth_saving(model, held, is_quiet=True, in_memory=in_memory):
            written += (size - held.stored) * TOKEN_BYTES + 2 * STATE_BYTES + (not in_memory) * model.file_bytes(held)
            held, stalled = dataclasses.replace(held, stored=size), stalled + model.save_seconds(held)
        assert written <= most * (size * TOKEN_BYTES + STATE_BYTES) and stalled <= size / prefill_rate / 4
        assert size - held.stored <= max(4800, 4 * model.save_seconds(held) * prefill_rate, (not in_memory) * size / 2)


def test_a_request_follows_the_earlier_ones_of_its_own_chat():
    def history(*contents, **last):
        messages = [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(contents)]
        return History.of({"messages": [*messages[:-2], *(each | last for each in messages[-2:])]})

    marked = [{"type": "text", "text": "b", "cache_control": {}}]
    first, second = history("a"), history("a", "x", marked, reasoning_content="hm")
    third = history("a", "x", "b", "y", "c")
    assert third.follows(first) and third.follows(second) and not second.follows(third)
    assert not history("a", "z", "b", "y", "c").follows(second) and not history("a", "x", "edited").follows(second)


@pytest.mark.parametrize(("is_exit", "left"), [(True, 4), (False, 2)])
def test_large_files_all_wait_at_the_exit_and_are_never_dropped_in_silence(tmp_path, caplog, is_exit, left):
    async def main():
        files = shelf.Shelf(8e9)
        if is_exit:
            files.keep_all_waiting()
        for index in range(4):
            (path := tmp_path / f"{index}.bin").touch()
            held = Held(Label("", ()), np.full(9, index, np.int32), 9, 9)
            files.add(shelf.File(path, 5_000_000_000, None, held, shelf.Saved.AT_END, True, True))
        return len(files.waiting)

    assert asyncio.run(main()) == left and caplog.text.count("was lost") == 4 - left


def test_the_coder_ends_when_idle_and_starts_again_on_demand(tmp_path, monkeypatch):
    def coders():
        return [each for each in psutil.Process().children() if coder.__name__ in " ".join(each.cmdline())]

    async def work():
        with pytest.raises(StoreError, match="missing"):
            await ours.save(coder.Job(None, tmp_path / "missing.bin", "", None, None))
        assert len(coders()) == 1

    async def main():
        await work()
        coders()[0].kill()
        await work()
        assert not ours.is_idle
        monkeypatch.setattr(saver, "_IDLE_SECONDS", -1)
        assert ours.is_idle
        await ours.end_unless_busy()
        assert not coders() and not ours.is_idle

    ours = saver.Saver(Store(tmp_path / "store"))
    asyncio.run(main())
