"""Anthropic's and OpenAI's other requests as chat completions, since llama-server applies its template only to those.

The server makes the same conversion for itself, and compares tokens before it reuses any. So a difference here costs
reuse, and never changes a reply.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

# One client puts a new checksum at the start of every system prompt. The server blanks it.
_BILLING_CHECKSUM = re.compile(r"^(x-anthropic-billing-header:.*?cch=).{5};", re.DOTALL)


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _joined(blocks: list[Json], kind: str) -> str:
    return "".join(block.get(kind, "") for block in blocks if block["type"] == kind)


def _tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _anthropic_turn(message: Json) -> Iterator[Json]:
    if not isinstance(blocks := message.get("content"), list):
        yield message
        return
    calls = [
        _tool_call(x["id"], x["name"], json.dumps(x.get("input", {}), separators=(",", ":"), ensure_ascii=False))
        for x in blocks
        if x["type"] == "tool_use"
    ]
    texts = [block for block in blocks if block["type"] == "text"]
    filled = {"content": texts, "tool_calls": calls, "reasoning_content": _joined(blocks, "thinking")}
    if any(filled.values()):
        yield {"role": message["role"], "content": ""} | {name: each for name, each in filled.items() if each}
    for result in (block for block in blocks if block["type"] == "tool_result"):
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": _tool_result(result.get("content"))}


def _tool_result(content: Any) -> str | list[Json]:
    """A result stays a list of parts only if it refers to a deferred tool."""
    blocks = [block for block in _blocks(content) if block["type"] in ("text", "tool_reference")]
    if all(block["type"] == "text" for block in blocks):
        return _joined(blocks, "text")
    return [
        {"type": "text", "text": block.get("text", "")}
        if block["type"] == "text"
        else {"type": "tool_reference", "name": block.get("tool_name", "")}
        for block in blocks
    ]


def from_messages(body: Json) -> Json:
    chat: Json = {"messages": [each for message in body["messages"] for each in _anthropic_turn(message)]}
    if body.get("system") is not None:
        texts = (_BILLING_CHECKSUM.sub(r"\1fffff;", block.get("text", "")) for block in _blocks(body["system"]))
        chat["messages"].insert(0, {"role": "system", "content": "".join(texts)})
    for tool in body.get("tools") or ():
        described = {"description": tool.get("description", ""), "parameters": tool.get("input_schema", {})}
        deferral = {name: tool[name] for name in ("defer_loading",) if name in tool}
        function = {"name": tool["name"], **described}
        chat.setdefault("tools", []).append({"type": "function", "function": function, **deferral})
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        chat["tool_choice"] = "required"
    if effort := (body.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat | {name: body[name] for name in ("chat_template_kwargs",) if name in body}


def _texts(content: Any) -> list[Json]:
    return [{"type": "text", "text": block["text"]} for block in _blocks(content)]


def _responses_item(item: Json) -> Json:
    match item.get("type"):
        case "function_call":
            return {"role": "assistant", "tool_calls": [_tool_call(item["call_id"], item["name"], item["arguments"])]}
        case "function_call_output":
            output = item["output"] if isinstance(item["output"], str) else _texts(item["output"])
            return {"role": "tool", "tool_call_id": item["call_id"], "content": output}
        case "reasoning":
            return {"role": "assistant", "content": [], "reasoning_content": item["content"][0]["text"]}
    return {"role": item["role"], "content": _texts(item["content"])}


def from_responses(body: Json) -> Json:
    messages: list[Json] = [{"role": "system", "content": body["instructions"] or ""}] if "instructions" in body else []
    if isinstance(body["input"], str):
        messages.append({"role": "user", "content": body["input"]})
    for message in map(_responses_item, () if isinstance(body["input"], str) else body["input"]):
        if messages and messages[-1]["role"] == message["role"] == "assistant":  # A reply comes as several items.
            for name, part in message.items():
                messages[-1][name] = messages[-1].get(name, []) + part if isinstance(part, list) else part
        else:
            messages.append(message)
    chat: Json = {
        name: body[name] for name in ("tool_choice", "parallel_tool_calls", "chat_template_kwargs") if name in body
    }
    for tool in (tool for tool in body.get("tools") or () if tool["type"] == "function"):
        function = {name: each for name, each in tool.items() if name != "type"}
        chat.setdefault("tools", []).append(
            {"type": "function", "function": function | {"strict": tool.get("strict", True)}}
        )
    if effort := (body.get("reasoning") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat | {"messages": messages}


def without_tool_references(chat: Json) -> Json:
    """Old builds drop the references to deferred tools from a tool's result."""
    messages = [
        each | {"content": _joined(each["content"], "text")}
        if each.get("role") == "tool" and isinstance(each["content"], list)
        else each
        for each in chat["messages"]
    ]
    return chat | {"messages": messages}
