"""What the proxy does with a client's request: give it a slot and its cache, or pass it on untouched."""

import asyncio
import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from kvdelta.engines.llamacpp.proxy.child import cache_settings
from kvdelta.engines.llamacpp.proxy.keeper import Keeper
from kvdelta.engines.llamacpp.proxy.pool import Pool, Setup
from kvdelta.engines.llamacpp.proxy.prompts import Ids, Prompt
from kvdelta.engines.llamacpp.proxy.report import Record, Report
from kvdelta.engines.llamacpp.proxy.turn import Turn
from kvdelta.engines.llamacpp.proxy.upstream import Caller, Refused
from kvdelta.errors import EngineError
from kvdelta.io import files

MAX_BODY_BYTES = 64 << 20  # A million tokens take about 4 MB as text, and 7 MB as a list.

# These describe one connection or one encoding of the body, so they are not passed on.
_OWN_HEADERS = ("Host", "Connection", "Keep-Alive", "Transfer-Encoding", "TE", "Upgrade", "Expect", "Content-Length")
_NEED_NO_SLOT = ("/tokenize", "/detokenize", "/apply-template", "/count_tokens", "/input_tokens")
_CHANGE_SLOTS = ("/slots/", "/lora-adapters")  # After these, a slot's contents are not what the proxy took them for.
_IDLE_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Upstream:
    """Args:
    settings: The flags of the server's that change its cache, if the proxy knows them.
    answered: Is called whenever the server has answered well.
    """

    url: str
    settings: tuple[str, ...] = ()
    gguf: files.StrPath | None = None
    namespace: str = ""
    answered: Callable[[], None] = lambda: None


def error_response(status: int, message: str) -> web.Response:
    kind = "invalid_request_error" if status < 500 else "unavailable_error"
    return web.json_response({"error": {"code": status, "message": message, "type": kind}}, status=status)


def no_answer() -> web.Response:
    return error_response(503, "llama-server does not answer. It may be starting: try again.")


def _passed_on(headers: Mapping[str, str], *others: str) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for name in (*_OWN_HEADERS, *others):
        kept.popall(name, None)
    return kept


def _model_in(raw: bytes) -> str | None:
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        return model if isinstance(model := json.loads(raw).get("model"), str) else None
    return None


class Proxy:
    def __init__(self, session: aiohttp.ClientSession, upstream: Upstream, keeper: Keeper) -> None:
        self.session, self.upstream, self.keeper, self.report = session, upstream, keeper, Report()
        self._pools: dict[tuple[str, str], Pool] = {}  # By the model's file and its name.
        self._needs_key = False
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def problems(self) -> list[str]:
        return [f"A model's caches are not kept. {pool.problem}" for pool in self._pools.values() if pool.problem]

    def caller(self, request: web.Request) -> Caller:
        return Caller.for_client(self.session, self.upstream.url, request.headers)

    async def admit(self, caller: Caller) -> tuple[str, Any]:
        """Has the server check the client's key. Returns the key's namespace, and the server's properties."""
        props = await caller.call("/props")
        self.upstream.answered()
        if caller.credentials and not self._needs_key:  # Clients send a key even to a server that ignores it.
            try:
                await dataclasses.replace(caller, credentials={}).call("/props")
            except Refused as error:
                if error.status != web.HTTPUnauthorized.status_code:
                    raise
                self._needs_key = True
        keyed = self._needs_key and caller.credentials
        return f"{self.upstream.namespace} {caller.key_digest}" if keyed else self.upstream.namespace, props

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
            raw = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, f"The request is over kvdelta's limit of {MAX_BODY_BYTES >> 20} MiB. Send less.")
        if request.method != "POST" or request.path.endswith(_NEED_NO_SLOT):
            return await self._forward(request, raw)
        try:
            return await self._post(request, raw)
        except EngineError:  # A wrong key, a bad request or a server that is not ready: it says so best itself.
            return await self._forward(request, raw)

    async def _post(self, request: web.Request, raw: bytes) -> web.StreamResponse:
        caller, prompt = self.caller(request), Prompt.parse(request.path, raw)
        namespace, props = await self.admit(caller)
        if props.get("role") == "router":
            caller = dataclasses.replace(caller, model=_model_in(raw))
            await self._save_other_models(caller.model if prompt else None)
        if not prompt:
            return await self._pass_through(request, raw, caller, namespace)
        pool, ids = await self._pool(caller, props), None
        if not prompt.has_adapters:
            with contextlib.suppress(Refused):
                ids = await prompt.tokens(caller)
        if pool.problem or (ids is None and not prompt.has_adapters):
            return await self._pass_through(request, raw, caller, namespace)
        record = Record(namespace, request.path, caller.model, 0 if ids is None else len(ids))
        if ids is None:
            record.reason = "a request with adapters of its own shares no cache"
        slot = await pool.take(namespace, np.zeros(0, np.int32) if ids is None else ids, prompt.slot)
        turn = Turn(pool, slot, caller, prompt, ids, record)
        preparing = self._spawn(turn.prepare())  # A client that leaves must not interrupt a restore.
        try:
            return await self._forward(request, await asyncio.shield(preparing), turn)
        finally:
            pool.give_back(slot)
            self._spawn(self._finish(preparing, turn, record, ids))

    async def _finish(self, preparing: asyncio.Task[bytes], turn: Turn, record: Record, ids: Ids | None) -> None:
        await preparing
        await turn.settle()
        self.report.add(record, ids)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _pool(self, caller: Caller, props: Any) -> Pool:
        props = props if caller.model is None else await caller.call("/props")
        try:
            adapters = [{"path": x["path"], "scale": x["scale"]} for x in await caller.call("/lora-adapters")]
            setup = Setup(props, adapters, await self._settings(caller), self.upstream.gguf)
            key = props["model_path"], props.get("model_alias")
            if key not in self._pools or self._pools[key].setup.essentials != setup.essentials:
                self._pools[key] = Pool(self.keeper, setup)
        except (LookupError, TypeError) as error:
            raise EngineError(f"The server's properties lack {error}.") from error
        return self._pools[key]

    async def _settings(self, caller: Caller) -> tuple[str, ...]:
        """A router says what it started each model with."""
        if caller.model is None:
            return self.upstream.settings
        models = (await dataclasses.replace(caller, model=None).call("/models"))["data"]
        named = (each for each in models if caller.model in (each["id"], *each.get("aliases", ())))
        return cache_settings([word for each in named for word in each["status"].get("args", ())], os.environ)

    async def _save_other_models(self, model: str | None) -> None:
        """A router may unload them to make room."""
        for pool in list(self._pools.values()):
            if any(slot.unsaved and slot.held and slot.held.caller.model != model for slot in pool.slots):
                await asyncio.shield(self._spawn(pool.save_all()))

    async def _pass_through(
        self, request: web.Request, raw: bytes, caller: Caller, namespace: str
    ) -> web.StreamResponse:
        """The server may give such a request any idle slot."""

        async def prepare() -> None:
            for pool in list(self._pools.values()):
                await pool.save_all()
                for slot in pool.slots:
                    if slot.held and slot.held.namespace != namespace and slot.held.caller.model == caller.model:
                        with contextlib.suppress(EngineError):
                            await pool.vacate(slot, caller)

        await asyncio.shield(self._spawn(prepare()))
        try:
            return await self._forward(request, raw)
        finally:
            if request.path.startswith(_CHANGE_SLOTS) and request.query.get("action") != "save":
                for pool in self._pools.values():
                    for slot in pool.slots:
                        pool.forget(slot)

    async def _forward(self, request: web.Request, body: bytes, turn: Turn | None = None) -> web.StreamResponse:
        url, response = URL(self.upstream.url + request.rel_url.raw_path_qs, encoded=True), None
        headers = _passed_on(request.headers, "Content-Encoding", *(["Accept-Encoding"] if turn else []))
        try:
            sending = self.session.request(
                request.method, url, data=body or None, headers=headers, allow_redirects=False
            )
            async with sending as reply:
                if reply.ok:
                    self.upstream.answered()
                response = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
                response.content_length = reply.content_length
                await response.prepare(request)
                async for piece in reply.content.iter_any():
                    if turn:
                        turn.see(piece)
                    await response.write(piece)
                if turn:
                    turn.completed = reply.ok
        except (aiohttp.ClientError, ConnectionError, asyncio.TimeoutError):
            if response is None:
                return no_answer()
            if request.transport:  # So that the client does not take a part of the reply for the whole.
                request.transport.close()
        return response

    async def save_idle_slots(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
            for pool in list(self._pools.values()):
                await asyncio.shield(self._spawn(pool.save_idle()))

    async def save_everything(self) -> None:
        """Once no more requests come."""
        while self._tasks:
            await asyncio.gather(*self._tasks, return_exceptions=True)
        for pool in self._pools.values():
            await pool.save_all(waits=True)
            pool.costs.remember()
