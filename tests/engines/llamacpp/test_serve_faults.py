"""Several clients at once, while they disconnect, the server is killed, the disk is full and the store is down.

`KVDELTA_TEST_REQUESTS=1000 pytest -s tests/test_serve_faults.py` is the long run, which also prints its memory.
"""

import collections
import contextlib
import os
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ggufs
import openai
import psutil
import pytest
import redis
import servers
from serving import bare, client, passage, proxied

from kvdelta.engines.llamacpp.client import call

REQUESTS = int(os.environ.get("KVDELTA_TEST_REQUESTS", "200"))
CLIENTS, SLOTS, CONVERSATIONS, TURNS = 8, 3, 12, 4
TOLERANCE = 0.15  # In nats. Batches differ from run to run, and so does the rounding to q8_0.

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="it limits other processes' files"),
]


def messages(conversation, turn):
    """All share their opening and their end, so that only the right cache gives the right reply."""
    own = [{"role": "user", "content": passage(conversation + 1, 200 * (turn + 1))}]
    return [{"role": "system", "content": passage(0, 100)}, *own, {"role": "user", "content": "So?"}]


def ask(api, key, **options):
    return api.chat.completions.create(model="any", messages=messages(*key), temperature=0, **options)


def fingerprint(reply):
    """The likeliest first tokens."""
    return {each.id: each.logprob for each in reply.choices[0].logprobs.content[0].top_logprobs}


def distance(ours, theirs):
    return max(abs(logprob - theirs.get(token, -99)) for token, logprob in list(ours.items())[:10])


class Faults:
    def __init__(self, running, store):
        self.proxy, self.store = psutil.Process(running.process.pid), store

    def family(self, word):
        return [each for each in self.proxy.children() if word in " ".join(each.cmdline())]

    def kill_server(self):
        for server in self.family("--slot-save-path"):
            server.kill()

    def kill_saver(self):
        for saver in self.family("proxy.coder"):
            saver.kill()

    def fill_disk(self):
        """No process can write a large file for a while."""
        everyone = [self.proxy, *self.proxy.children()]
        for size in (100_000, resource.RLIM_INFINITY):
            for process in everyone:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            time.sleep(0.7)

    def stop_store(self):
        """It refuses every command for a while."""
        with redis.Redis.from_url(self.store.partition("?")[0].rsplit("/", 1)[0]) as admin:
            admin.config_set("requirepass", "down")
            admin.client_kill_filter(_type="normal", skipme=True)
            time.sleep(1.0)
            admin.config_set("requirepass", "")

    def memory(self):
        return self.proxy.memory_full_info().uss


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_no_fault_gives_a_wrong_reply_or_a_stuck_slot(build, tmp_path, kind):
    gguf, keys = ggufs.tiny(kind, tmp_path / "m.gguf"), [(c, t) for c in range(CONVERSATIONS) for t in range(TURNS)]
    probing = {"max_tokens": 2, "logprobs": True, "top_logprobs": 40}
    with bare(gguf, tmp_path / "slots") as url, client(url) as api:
        expected = {key: fingerprint(ask(api, key, **probing, extra_body={"cache_prompt": False})) for key in keys}
    assert min(distance(expected[a], expected[b]) for a in keys for b in keys if a != b) > TOLERANCE
    outcomes, memory, done = collections.Counter(), [], threading.Event()

    def work(seed):
        chance = random.Random(seed)
        with client(running.url) as api:
            for _ in range(REQUESTS // CLIENTS):
                key = chance.choice(keys)
                try:
                    if chance.random() < 0.1:
                        with ask(api, key, stream=True, max_tokens=900, extra_body={"ignore_eos": True}) as stream:
                            next(stream)
                        outcomes["left in mid-reply"] += 1
                    elif chance.random() < 0.05:
                        ask(api, key, max_tokens=900, timeout=0.02)
                    else:
                        reply = ask(api, key, **probing)
                        assert distance(fingerprint(reply), expected[key]) < TOLERANCE
                        outcomes["right"] += 1
                except openai.APITimeoutError:
                    outcomes["left before the reply"] += 1
                except openai.APIError as error:
                    assert getattr(error, "status_code", 503) in (500, 503), error
                    outcomes["met a dead server"] += 1
                    running.wait_until(lambda: call(running.url, "/health"))

    def disturb():
        while not done.is_set():
            for fault in (faults.kill_server, faults.fill_disk, faults.stop_store, faults.kill_saver):
                if not done.wait(1.0):
                    with contextlib.suppress(psutil.Error):
                        fault()
                    outcomes[fault.__name__] += 1
                    memory.append(faults.memory())

    with (
        servers.valkey(tmp_path) as store,
        proxied(store.format("faults"), gguf, "--parallel", SLOTS, "--ctx-size", 2048 * SLOTS) as running,
        ThreadPoolExecutor(CLIENTS + 1) as threads,
    ):
        faults = Faults(running, store)
        disturbing = threads.submit(disturb)
        try:
            list(threads.map(work, range(CLIENTS)))
        finally:
            done.set()
        disturbing.result()
        running.wait_until(lambda: call(running.url, "/health"))
        running.wait_until(lambda: running.status()["store"] and not running.status()["waiting"])
        with client(running.url) as api:
            for slot in range(SLOTS):
                reply = ask(api, keys[slot], **probing, extra_body={"id_slot": slot})
                assert distance(fingerprint(reply), expected[keys[slot]]) < TOLERANCE
        restored = sum(bool(each["restored"]) for each in running.status()["requests"])
        assert "Traceback" not in running.log
    print(f"\n{dict(outcomes)}, {restored} of the last requests restored, MB: {[size >> 20 for size in memory]}")
    assert outcomes["right"] > REQUESTS / 2 and outcomes["kill_server"] and restored and running.process.returncode == 0
