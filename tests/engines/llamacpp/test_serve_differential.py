"""The same random traffic, played to a bare llama-server and to one behind `kvdelta serve`.

`KVDELTA_TEST_SEEDS=100 pytest tests/test_serve_differential.py` is the long run, over random set-ups.
"""

import contextlib
import json
import os
import random
from dataclasses import dataclass, field

import ggufs
import httpx2
import numpy as np
import pytest
import serving
import zoo

from benchmarks import proxy
from kvdelta.engines.llamacpp.client import call
from kvdelta.engines.llamacpp.proxy.prompts import shared_length

pytestmark = pytest.mark.engine

SEEDS = int(os.environ.get("KVDELTA_TEST_SEEDS", "0"))
STEPS, REPLY_TOKENS = 36, 6
TOLERANCE = 0.1  # In nats. Batches differ between the servers, and so does their rounding.
# A restore that would gain fewer tokens than this is skipped.
SLACK = 16
WINDOW = 48  # b9222 resumes a sliding model within its first window only from a checkpoint, which no file has.
KEYS, SCALES = ("one", "two"), (None, 0.0, 0.5)


@dataclass(frozen=True)
class Setup:
    kind: str
    extras: tuple  # Any of "one slot", "small context", "keys", "adapters", "draft" and "projector".

    def flags(self, folder):
        flags = [
            "-m",
            ggufs.tiny(self.kind, folder / "model.gguf"),
            "-c",
            2560 if "small context" in self.extras else 8192,
        ]
        made = {
            "one slot": lambda: ["-np", 1],
            "small context": list,
            "keys": lambda: ["--api-key", ",".join(KEYS)],
            "adapters": lambda: ["--lora", ggufs.adapter(folder / "lora.gguf", self.kind)],
            "draft": lambda: ["-md", ggufs.tiny("plain", folder / "draft.gguf", 1), "--spec-type", "draft-simple"],
            "projector": lambda: ["--mmproj", ggufs.projector(folder / "projector.gguf")],
        }
        return [*flags, "-td", 1, *(flag for name in self.extras for flag in made[name]())]


@dataclass
class Chat:
    key: str | None
    scale: float | None
    messages: list = field(default_factory=list)

    def body(self, **options):
        lora = {} if self.scale is None else {"lora": [{"id": 0, "scale": self.scale}]}
        usual = {"max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 60}
        return {"messages": list(self.messages), **usual, **lora, **options}


class Traffic:
    def __init__(self, setup, seed):
        self.setup, self.chance, self.chats = setup, random.Random(seed), []
        self.systems = [self.text(self.chance.choice((100, 500, 1200))) for _ in range(2)]

    def text(self, size):
        return f"{self.chance.randrange(1000)} {zoo.PROSE[self.chance.randrange(9000) :][:size]}"

    def owner(self):
        key = self.chance.choice(KEYS) if "keys" in self.setup.extras else None
        return key, self.chance.choice(SCALES) if "adapters" in self.setup.extras else None

    def step(self):
        """What a user does next, and the chat, which ends with a message of the user's."""
        actions = ("new", "turn", "edit", "regenerate", "copy", "cancel")
        action = self.chance.choices(actions, (2, 8, 2, 1, 1, 1))[0] if len(self.chats) > 1 else "new"
        message = {"role": "user", "content": self.text(self.chance.choice((20, 80, 300)))}
        if action == "new":
            system = self.chance.choice([*self.systems, self.text(300)])
            self.chats.append(Chat(*self.owner(), [{"role": "system", "content": system}, message]))
            return action, self.chats[-1]
        chat = self.chance.choice(self.chats)
        if action == "copy":  # Perhaps under another key or other adapters.
            self.chats.append(chat := Chat(*self.owner(), list(chat.messages)))
        asked = [at for at, each in enumerate(chat.messages) if each["role"] == "user"]
        if action == "edit" or len(json.dumps(chat.messages)) > 2600:
            chat.messages[self.chance.choice(asked) :] = [message]
        elif action == "regenerate":
            del chat.messages[asked[-1] + 1 :]
        else:
            chat.messages.append(message)
        return action, chat


def cancel(url, chat):
    headers = {"Authorization": f"Bearer {chat.key}"}
    body = chat.body(stream=True, max_tokens=300, logprobs=False, top_logprobs=None)
    with httpx2.stream("POST", f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60) as reply:
        assert next(line for line in reply.iter_lines() if line.startswith("data:"))


def ask(url, key, body):
    return call(url, "/v1/chat/completions", body, api_key=key)


def distance(ours, theirs):
    a, b = (
        {each["id"]: each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}
        for reply in (ours, theirs)
    )
    return max(abs(logprob - b.get(token, -99)) for token, logprob in list(a.items())[:10])


def own_reuse(ours, chat, reply, listed):
    """The reply's own count takes in what the proxy has prefilled ahead. The status page has the count before that."""
    if ours.status(chat.key)["problems"]:
        return reply["timings"]["cache_n"]
    ours.wait_until(lambda: len(ours.status(chat.key)["requests"]) == listed)
    return ours.status(chat.key)["requests"][0]["reused"]


def play(setup, seed, folder):
    traffic, flags = Traffic(setup, seed), setup.flags(folder)
    history, answers, reuse = [], [], []
    restart = traffic.chance.randrange(STEPS // 2, STEPS - 4)
    for steps in (range(restart), range(restart, STEPS)):
        command = "--store", folder / "store", "--", "llama-server", "--offline", "--threads", 1, *flags
        with serving.running("llama-server", *flags) as bare, proxy.serving(*command) as ours:
            sent, is_uncached = [], bool(ours.status(KEYS[0])["problems"])
            passes_through = is_uncached and "keys" not in setup.extras
            for _ in steps:
                action, chat = traffic.step()
                sent.append(chat.key)
                prompt = call(bare.url, "/apply-template", chat.body(), "prompt", chat.key)
                ids = call(bare.url, "/tokenize", {"content": prompt}, "tokens", chat.key)
                earlier = [other for owner, other in history if owner == (chat.key, chat.scale)]
                history.append(((chat.key, chat.scale), ids))
                if action == "cancel":
                    for server in (bare, ours):
                        cancel(server.url, chat)
                    continue
                theirs, reply = ask(bare.url, chat.key, chat.body()), ask(ours.url, chat.key, chat.body())
                if passes_through and "adapters" in setup.extras:  # b9222 itself then takes other adapters' rows.
                    assert distance(reply, theirs) < TOLERANCE
                else:
                    answers.append((chat.key, chat.body(cache_prompt=False), reply))
                chat.messages.append({"role": "assistant", "content": theirs["choices"][0]["message"]["content"]})
                # A request may reuse only what was run under its own key and adapters, which a bare server ignores.
                most = (
                    max((shared_length(np.array(ids), np.array(other)) for other in earlier), default=0) + REPLY_TOKENS
                )
                reused = own_reuse(ours, chat, reply, sent.count(chat.key))
                assert passes_through or reused <= most + SLACK * ("keys" not in setup.extras)
                reuse.append((reused, theirs["timings"]["cache_n"] * (theirs["timings"]["cache_n"] <= most)))
            with contextlib.suppress(FileNotFoundError):
                serving.assume_slow_prefills()
        assert ours.process.returncode == 0
        assert not any(word in ours.log for word in ("Traceback", "ended with status", "not being saved", "goes on"))
    with serving.running("llama-server", *flags) as bare:
        assert all(distance(reply, ask(bare.url, key, body)) < TOLERANCE for key, body, reply in answers)
    # With several keys, a model that cannot be saved must also do without the server's own cache, which mixes them.
    if not (is_uncached and "keys" in setup.extras):
        check_reuse(reuse, setup.kind)


def check_reuse(reuse, kind):
    """A plain model must reuse as much in every request, and the others must never fall behind in all.

    Where the bare server has prefilled what ours restored, it has made checkpoints on the way that ours lacks.
    """
    lead = 0
    for ours, theirs in reuse:
        shortfall = theirs - ours - SLACK - {"plain": 0, "hybrid": theirs // 64, "sliding": theirs // 64 + WINDOW}[kind]
        assert shortfall <= (0 if kind == "plain" else lead), reuse
        lead -= shortfall
    assert sum(ours for ours, _ in reuse) >= sum(theirs for _, theirs in reuse), reuse


FEW = [
    Setup("plain", ("small context", "keys", "adapters")),
    Setup("sliding", ()),
    Setup("hybrid", ("one slot",)),
    Setup("plain", ("draft",)),
    Setup("hybrid", ("projector",)),
]


def random_setup(seed):
    chance = random.Random(seed)
    extras = ("one slot", "small context", "keys", "adapters", "draft", "projector")
    return Setup(chance.choice(("plain", "sliding", "hybrid")), tuple(x for x in extras if chance.random() < 0.25))


@pytest.mark.parametrize(
    ("seed", "setup"),
    [(seed, random_setup(seed)) for seed in range(SEEDS)] or list(enumerate(FEW)),
    ids=lambda each: "-".join([each.kind, *each.extras]) if isinstance(each, Setup) else None,
)
def test_the_answers_agree_and_no_less_is_reused(build, tmp_path, seed, setup):
    play(setup, seed, tmp_path)
