"""What the proxy does with a client's request: give it a slot and its cache, or pass it on untouched."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from kvdelta.engines.llamacpp.client import Caller, Refused, namespace_of
from kvdelta.engines.llamacpp.process import Process
from kvdelta.engines.llamacpp.proxy import access, forwarding, prompts
from kvdelta.engines.llamacpp.proxy.figures import Figures
from kvdelta.engines.llamacpp.proxy.forwarding import MAX_BODY_BYTES, error_response
from kvdelta.engines.llamacpp.proxy.keeper import Keeper
from kvdelta.engines.llamacpp.proxy.model import Model
from kvdelta.engines.llamacpp.proxy.pool import Pool
from kvdelta.engines.llamacpp.proxy.prompts import Prompt, PromptTokens
from kvdelta.engines.llamacpp.proxy.report import Record, Report
from kvdelta.engines.llamacpp.proxy.tasks import Tasks
from kvdelta.engines.llamacpp.proxy.turn import Turn
from kvdelta.engines.llamacpp.proxy.upstream import Upstream
from kvdelta.errors import EngineError

_NEED_NO_SLOT = (
    *("/tokenize", "/detokenize", "/apply-template", "/count_tokens", "/input_tokens"),
    *("/streams/lookup", "/control", "/props", *access.TOOL_ROUTES),
)
_IDLE_CHECK_SECONDS, _SETTLING_SECONDS, _REPORTING_SECONDS = 0.5, 10.0, 2.0


class Client(NamedTuple):
    """A client whose key the server has accepted."""

    caller: Caller
    namespace: str
    props: Any  # The server's reply to `/props`.


def _model_in(request: web.Request, raw: bytes) -> str | None:
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        return model if isinstance(model := json.loads(raw).get("model"), str) else None
    return request.query.get("model")


class Proxy:
    """Handles every request but those for the status page.

    Args:
        hosts: The addresses that it listens on.

    Attributes:
        is_starting: Whether the proxy's own server has yet to be checked and made ready.
    """

    def __init__(
        self, session: aiohttp.ClientSession, upstream: Upstream, keeper: Keeper, hosts: Sequence[str]
    ) -> None:
        self.session, self.upstream, self.keeper, self.report = session, upstream, keeper, Report()
        self.hosts, self.is_starting, self.needs_key = hosts, upstream.typed is not None, False
        self._pools: dict[str | None, Pool] = {}  # By the model's name in a router.
        self._tasks, self._reports, self._finding = Tasks(), Tasks(), asyncio.Lock()

    @property
    def problems(self) -> list[str]:
        models = (pool.model.problem for pool in self._pools.values())
        found = [f"A model's caches are not stored. {problem}" for problem in models if problem]
        return [*found, self.keeper.problem] if self.keeper.problem else found

    async def admit(self, request: web.Request) -> Client:
        """Have the server check the client's key and origin. Raises `Refused` as the server would refuse it."""
        caller = Caller.for_client(self.session, self.upstream.url, request.headers)
        return await self.admit_caller(caller, access.origin_headers(request, caller.url))

    async def admit_caller(self, caller: Caller, headers: dict[str, str] | None = None) -> Client:
        props = await caller.call("/props", headers=headers)
        if caller.credentials and not self.needs_key:  # Clients send a key even to a server that ignores it.
            try:
                await dataclasses.replace(caller, credentials={}).call("/props")
            except Refused as error:
                if error.status != web.HTTPUnauthorized.status_code:
                    raise
                self.needs_key = True
        self.needs_key &= bool(caller.credentials)  # The server may have been started again without its keys.
        namespace = self.upstream.namespace
        return Client(caller, namespace_of(namespace, caller.api_key) if self.needs_key else namespace, props)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
            raw = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, f"The request is over kvdelta's limit of {MAX_BODY_BYTES >> 20} MiB. Send less.")
        uses_slots = forwarding.is_websocket(request) or (
            request.method == "POST" and not request.path.endswith(_NEED_NO_SLOT)
        )
        if self.is_starting and (request.method != "GET" or uses_slots or request.path.endswith("/health")):
            return error_response(503, "Loading model")
        if (refusal := await self._refusal(request)) is not None:
            return refusal
        if not uses_slots:
            return await self._forward(request, raw)
        prompt = Prompt.parse(request.path, raw)
        try:
            return await self._with_slots(request, raw, prompt)
        except EngineError:  # The server says best itself that a key is wrong, or that it is not ready.
            unshared = prompt.with_options({"cache_prompt": False}) if prompt and self.needs_key else raw
            return await self._forward(request, unshared)

    async def _refusal(self, request: web.Request) -> web.Response | None:
        """Refuse what the server would, had it been given the user's own address and flags."""
        typed, path = self.upstream.typed, request.path.rstrip("/")
        if typed and path == "/slots" and not typed.is_on("slots", True):
            return error_response(501, "This server does not support slots endpoint. Start it with `--slots`")
        if typed and path.startswith("/slots/") and not typed.value("slot-save-path"):
            return error_response(501, "This server does not support slots action. Start it with `--slot-save-path`")
        if path in access.TOOL_ROUTES and access.is_public(self.hosts):
            try:
                await Caller(self.session, self.upstream.url, {}).call("/props")
            except EngineError as error:
                asks_for_key = isinstance(error, Refused) and error.status == web.HTTPUnauthorized.status_code
                return None if asks_for_key else forwarding.no_answer()
            process = await asyncio.to_thread(self.upstream.find_process)
            if not access.allows_open_tools(process.options if process else typed):
                return error_response(403, access.EXPOSED_TOOLS)
        return None

    async def _with_slots(self, request: web.Request, raw: bytes, prompt: Prompt | None) -> web.StreamResponse:
        client = await self.admit(request)
        if client.props.get("role") == "router":
            name = _model_in(request, raw)
            await self._tasks.finish(self._save_other_models(name if prompt else None))
            if not prompt and (name not in self._pools or request.path.startswith("/models")):
                return await self._forward(request, raw)
            caller = dataclasses.replace(client.caller, model=name)
            client = Client(caller, client.namespace, await caller.call("/props"))
        pool = await self._tasks.finish(self.pool(client))
        if request.path.startswith("/slots/") and request.query.get("action") not in ("save", "erase"):
            pool.model.note_inexact_rows()
        if pool.model.is_left_alone:
            for slot in pool.slots:
                slot.forget()
            return await self._forward(request, raw)
        if prompt:
            return await self._complete(request, prompt, pool, client)
        if pool.model.has_several_keys and prompts.is_completion(request.path):
            return error_response(400, "The request is not a JSON object that kvdelta can read. Check its body.")
        return await self._pass_through(request, raw, pool, client)

    async def _complete(self, request: web.Request, prompt: Prompt, pool: Pool, client: Client) -> web.StreamResponse:
        def turn(tokens: PromptTokens) -> Turn:
            record = Record(client.namespace, request.path, client.caller.model, len(tokens.ids))
            return Turn(pool, self._tasks, client.caller, prompt, tokens, record)

        first, *others = await prompt.read(client.caller, pool.model.is_old_build, max(len(pool.slots), 2))
        if others and not (pool.model.may_mix_rows or prompt.asks_for_shifts):
            for tokens in (first, *others)[: len(pool.slots)]:
                await turn(tokens).fill_only()
            return await self._pass_through(request, prompt.raw, pool, client)
        # The server must not choose slots for several prompts here, so they run one after another in one slot.
        own = turn(first._replace(is_exact=False) if others else first)
        try:
            return await own.run(functools.partial(self._forward, request))
        finally:
            if first.is_exact and not others:
                self._reports.start(self._report(own, first))

    async def _report(self, turn: Turn, tokens: PromptTokens) -> None:
        self.report.add(await turn.record(), tokens.ids)

    async def complete_report(self) -> None:
        """Wait a moment for the figures of requests that have just ended, so that a client finds its own."""
        await self._reports.wait(_REPORTING_SECONDS)

    async def _pass_through(self, request: web.Request, raw: bytes, pool: Pool, client: Client) -> web.StreamResponse:
        """Forward a request for which the server may take or change any idle slot."""
        model, changes_adapters = pool.model, request.path == "/lora-adapters"
        is_exclusive = model.has_several_keys and not (changes_adapters or forwarding.is_websocket(request))
        label = await model.label(client.namespace, None, client.caller) if is_exclusive else None
        leave = await pool.gate.enter(label, True) if is_exclusive else lambda: None
        try:
            await self._tasks.finish(pool.save_all())
            if is_exclusive:
                await self._tasks.finish(pool.vacate_all(client.caller, but=label))
            model.adapter_changes += changes_adapters
            return await self._forward(request, raw)
        finally:
            leave()
            model.adapter_changes += changes_adapters
            if request.path.startswith("/slots/") and request.query.get("action") != "save":
                index = request.path.removeprefix("/slots/")
                for slot in (
                    [pool.slots[int(index) % len(pool.slots)]] if re.fullmatch("[0-9]{1,9}", index) else pool.slots
                ):
                    slot.forget()
            elif not changes_adapters:
                self._tasks.start(pool.notice(client.caller))

    async def _forward(self, request: web.Request, body: bytes, seen: Figures | None = None) -> web.StreamResponse:
        if forwarding.is_websocket(request):
            return await forwarding.forward_websocket(self.session, self.upstream.url, request)
        return await forwarding.forward(self.session, self.upstream.url, request, body, seen)

    async def pool(self, client: Client) -> Pool:
        """Return the slots of the model that a client asks for, ready for use."""
        async with self._finding:
            pool = self._pools.get(client.caller.model)
            if pool and pool.model.may_reload:
                await pool.notice(client.caller)
            if not pool or not pool.model.is_described_by(client.props):
                pool = self._pools[client.caller.model] = await self._new_pool(client)
        await pool.open(client.caller)
        return pool

    async def _new_pool(self, client: Client) -> Pool:
        caller, server = client.caller, await asyncio.to_thread(self.upstream.find_process)
        options = server.options if server else None
        has_several_keys = self.needs_key and (not options or len(options.api_keys) != 1)
        try:
            process = await self._model_process(server, caller) if server and caller.model else server
            model = Model(self.upstream, client.props, await caller.call("/lora-adapters"), process, has_several_keys)
            return Pool(model, self.keeper, None if has_several_keys else client.namespace)
        except (LookupError, TypeError) as error:
            raise EngineError(f"The server's properties lack {error}.") from error

    async def _model_process(self, router: Process, caller: Caller) -> Process | None:
        models = (await dataclasses.replace(caller, model=None).call("/models"))["data"]
        named = (each for each in models if caller.model in (each["id"], *each.get("aliases", ())))
        return await asyncio.to_thread(
            router.child, [word for each in named for word in each["status"].get("args", ())]
        )

    async def _save_other_models(self, wanted: str | None) -> None:
        """A router may unload them to make room."""
        for name, pool in list(self._pools.items()):
            if name != wanted:
                await pool.save_all()

    async def save_idle_slots(self) -> None:
        """Run until it is cancelled."""
        while True:
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
            for pool in list(self._pools.values()):
                await self._tasks.finish(pool.save_idle())
            self.keeper.tend()

    async def save_everything(self) -> None:
        """Save every slot, once no more requests come."""
        self.keeper.shelf.keep_all_waiting()
        await self._tasks.wait(_SETTLING_SECONDS)
        for pool in self._pools.values():
            if not pool.model.problem:
                await pool.save_all()
            pool.model.costs.save_prefill_rate()
