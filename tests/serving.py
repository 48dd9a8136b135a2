"""Clients of `kvdelta serve`, and of a bare llama-server to compare it with."""

import collections
import contextlib
import subprocess
import threading
from dataclasses import dataclass, field

import openai
import servers
import zoo

from benchmarks import llamacpp, proxy
from kvdelta.engines.llamacpp.client import call
from kvdelta.io import files

FLAGS = ("--threads", "1", "--ctx-size", "4096", "--parallel", "1", "-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0")


def passage(index, size=1500):
    return f"{index}. {zoo.PROSE[index * 700 :][:size]}"


def proxied(store, gguf, *flags, options=(), program="llama-server"):
    model = ("-m", gguf) if gguf else ()
    # A write beyond a limit on file sizes should fail, as on a full disk, and not kill the server.
    command = (
        "sh",
        "-c",
        'trap "" XFSZ; exec "$@"',
        "sh",
        servers.program(str(program)),
        *model,
        "--offline",
        *FLAGS,
        *flags,
    )
    return proxy.serving("--store", store, *options, "--", *command)


@contextlib.contextmanager
def bare(gguf, folder, *flags):
    servers.program("llama-server")
    folder.mkdir(exist_ok=True)
    with llamacpp.serving(gguf, folder, *FLAGS, *flags) as url:
        yield url


@contextlib.contextmanager
def running(*command, env=None):
    """A server with only the flags that it is given, and its address."""
    (port,) = servers.free_ports(1)
    words = [*map(str, command), "--offline", "--threads", "1", "--port", str(port)]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=env)
    server = proxy.Running(f"http://127.0.0.1:{port}", process, collections.deque(maxlen=1000))
    threading.Thread(target=server.lines.extend, args=[process.stdout], daemon=True).start()
    try:
        server.wait_until(lambda: call(server.url, "/health"))
        yield server
    finally:
        process.kill()
        process.wait()


def first_token(url, prompt, key=None, **options):
    """How many tokens were reused, and the log-probabilities of the likeliest next ones."""
    asked = {"prompt": prompt, "n_predict": 1, "n_probs": 5, "temperature": 0, **options}
    reply = call(url, "/completion", asked, api_key=key)
    listed = reply["completion_probabilities"][0]["top_logprobs"]
    return reply["timings"]["cache_n"], [each["logprob"] for each in listed]


def assume_slow_prefills():
    """On a busy machine, a tiny model may prefill sooner than it is restored."""
    for path in (files.cache_folder() / "prefill-rates").iterdir():
        assert float(path.read_text()) > 0
        path.write_text("1")


def client(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


@dataclass
class Chat:
    index: int
    messages: list = field(default_factory=list)

    def __post_init__(self):
        self.messages = self.messages or [{"role": "system", "content": passage(self.index)}]

    def copy(self):
        return Chat(self.index, list(self.messages))

    def say(self, url, text="Go on.", *, key="unused", model="any", stream=False, **options):
        """Returns the share of the prompt that was reused, and the reply with its first token's log-probability."""
        self.messages.append({"role": "user", "content": text})
        usual = {
            "model": model,
            "messages": self.messages,
            "max_tokens": 6,
            "temperature": 0,
            "stream": stream,
            "logprobs": not stream,
        }
        with client(url, key) as api:
            reply = api.chat.completions.create(**usual, extra_body={"ignore_eos": True, **options})
            pieces = list(reply) if stream else [reply]
        choices = (choice for piece in pieces for choice in piece.choices)
        content = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
        self.messages.append({"role": "assistant", "content": content})
        timings = pieces[-1].timings
        return timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"]), (
            content,
            None if stream else reply.choices[0].logprobs.content[0].logprob,
        )
