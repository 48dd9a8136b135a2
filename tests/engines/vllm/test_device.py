"""How the vLLM connector's threads use a GPU, against a stand-in for `torch.cuda`."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
from stand_in_vllm import gathered, module, paged, request, transfer
from support import same_bits

from kvdelta import Store, kernels
from kvdelta.engines.vllm import pages, worker
from kvdelta.engines.vllm.messages import Step
from kvdelta.engines.vllm.weights import Weights


class Runtime:
    """It notes which threads chose a device, made a stream and recorded an event."""

    def __init__(self):
        self.chosen, self.streams, self.recorders, self.free = set(), [], set(), 1 << 40
        self.is_running = threading.Lock()  # While it is held, what has been launched does not end.

    def set_device(self, device):
        self.chosen.add(threading.current_thread())

    def mem_get_info(self, device):
        return self.free, 1 << 41

    def Stream(self, device):
        self.streams.append(threading.current_thread())

    def stream(self, stream):
        return contextlib.nullcontext()

    def Event(self):
        def synchronize():
            with self.is_running:
                pass

        return SimpleNamespace(record=lambda: self.recorders.add(threading.current_thread()), synchronize=synchronize)


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(torch, "get_device_module", lambda _: runtime)
    return runtime


def test_each_thread_chooses_the_device_and_keeps_one_stream(start, zoo, runtime):
    engine = start("fast")
    for seed in (1, 2, 3, 1, 2, 3, 1):
        engine.serve(zoo.cache(70, seed=seed))
    others = runtime.recorders - {threading.current_thread()}
    assert 2 <= len(runtime.streams) == len(others) <= 3 and set(runtime.streams) == others <= runtime.chosen


def test_a_step_is_timed_until_the_device_has_run_it(start, runtime, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    (rank,) = start("fast").workers
    with runtime.is_running:
        for number in range(2):  # The second is launched while the first runs.
            rank.begin(step := Step(timed=number))
            rank.save(step)
            clock.now += 1
        assert not rank.ledger.take_report().timed
        clock.now = 7
    rank.close()
    assert rank.ledger.take_report().timed == [(0, 7), (1, 0)]


@pytest.mark.parametrize(
    ("rung", "buffers", "loaders", "decodes_on"),
    [
        ("fast", 12, 2, "meta"),
        ("fast", 11, 1, "meta"),
        ("fast", 5, 2, "cpu"),
        ("static@4", 32, 1, "meta"),
        ("static@4", 31, 2, "cpu"),  # The store may also hold `sequential`'s chunks.
    ],
)
def test_loads_take_at_most_half_of_the_free_memory(
    start, kv, runtime, monkeypatch, caplog, rung, buffers, loaders, decodes_on
):
    start(rung).serve(kv)
    runtime.free = buffers * 1024 * kv.nbytes // len(kv)
    engine, stream, devices = start(rung), Store.stream, []
    engine.workers[0]._decodes_on = torch.device("meta")  # It stands for the GPU.
    monkeypatch.setattr(Store, "stream", lambda *given, device, **x: devices.append(device) or stream(*given, **x))
    assert engine.admit(request(kv)) == 320
    assert devices == [torch.device(decodes_on)] and engine.workers[0]._loaders._max_workers == loaders
    assert ("--gpu-memory-utilization" in caplog.text) == (decodes_on == "cpu")


def test_a_buffer_that_offloaded_layers_take_turns_in_is_no_weight_update():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    model[1].weight.data = model[2].weight.data = buffer = torch.zeros(8, 8)
    weights = Weights([], model, torch.device("cpu"))
    buffer.add_(1)
    assert weights.check()()
    model[0].weight.data.add_(1)
    assert not weights.check()()


def test_rows_from_the_host_go_to_the_device_a_few_layers_at_a_time(monkeypatch):
    tensors = [torch.randn(4, 2, 8, 16).bfloat16() for _ in range(5)]
    layers, batches = [paged(each, module("FLASH_ATTN", 8)) for each in tensors], []
    kv, backend = gathered(layers, [2], 8), type(kernels.host(kernels.select(device="cpu")))
    monkeypatch.setattr(pages, "_UPLOADED_BYTES", 2 * layers[0].nbytes(0, 8))
    monkeypatch.setattr(backend, "run", lambda _, calls: batches.append(len([call() for call in calls])))
    assert pages.Scattering(layers, transfer([1], 8)).write(kv)
    assert batches == [4, 4, 2] and all(same_bits(each[1], each[2]) for each in tensors)
