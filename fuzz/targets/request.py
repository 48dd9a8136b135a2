"""The proxy's reading of a client's request, in each dialect. What it forwards must hold the client's own fields."""

import asyncio
import contextlib
import json

from fuzz import mutations
from kvdelta.engines.llamacpp.proxy.prompts import Prompt

_TEXT = {"type": "text", "text": "Hello"}
_CALL = {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}
_SEEDS = {
    "/completion": {"prompt": [1, 2, "three"], "id_slot": 0, "cache_prompt": True, "n_cmpl": 1},
    "/v1/completions": {"prompt": ["Hello"], "lora": [{"id": 0, "scale": 0.5}], "extra_params": {"id_slot": 1}},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": [_TEXT]}], "n": 1},
    "/v1/responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
        "input": [
            {"role": "user", "content": [_TEXT | {"type": "input_text"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
    },
    "/v1/messages": {
        "system": [_TEXT],
        "tools": [{"name": "f", "input_schema": {}}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, _TEXT, _CALL]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_TEXT]}]},
        ],
    },
}


class _Server:
    async def call(self, route, body):
        text = json.dumps(body)
        return {"prompt": text, "tokens": list(text.encode())}


class Target:
    def __init__(self, chance):
        self._json, self._loop = mutations.Json(_SEEDS.values()), asyncio.new_event_loop()

    def __call__(self, chance):
        route, body = chance.choice(list(_SEEDS.items()))
        for _ in range(chance.choice((1, 1, 2, 4))):
            body = self._json(chance, body)
        raw = json.dumps(body).encode()
        if not (prompt := Prompt.parse(route, mutations.splice(chance, raw) if chance.random() < 0.1 else raw)):
            return False
        forwarded = json.loads(prompt.with_options({"id_slot": 3}))
        kept = (name for name in prompt.body if name not in ("id_slot", "extra_params"))
        assert forwarded["id_slot"] == 3 and all(repr(forwarded[name]) == repr(prompt.body[name]) for name in kept)
        with contextlib.suppress(ValueError):
            assert len(prompt.scales(2, False) or (0, 0)) == 2
        return self._loop.run_until_complete(prompt.read(_Server(), chance.random() < 0.5, 2))[0].is_exact
