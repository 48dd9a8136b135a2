"""A llama-server's options, read as it reads them: its config files, then its variables, then its flags."""

import csv
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from kvdelta.io import files

_VARIABLE = "LLAMA_ARG_"
_ALIASES = {
    "ag": "agent",
    "c": "ctx-size",
    "cram": "cache-ram",
    "endpoint-slots": "slots",
    "gan": "grp-attn-n",
    "gaw": "grp-attn-w",
    "llama-api-key": "api-key",
    "md": "spec-draft-model",
    "model-draft": "spec-draft-model",
    "no-ag": "no-agent",
    "no-webui-mcp-proxy": "no-ui-mcp-proxy",
    "ple": "shard",
    "sps": "slot-prompt-similarity",
    "ub": "ubatch-size",
    "webui-mcp-proxy": "ui-mcp-proxy",
}
_OTHER_VARIABLES = ("LLAMA_API_KEY", "LLAMA_ATTN_ROT_DISABLE", "LLAMA_MOE_RANDOM_ROUTING")
_CHANGES_ROWS = re.compile(r"(rope-|yarn-|control-vector|override-kv|grp-attn|shard|llama-attn-rot|llama-moe).*")
_FALSE = ("off", "disabled", "false", "0")
_INI_LINE = re.compile(r"\[(?P<section>[^]]*)\]|(?P<key>[\w.-]+)[ \t]*=[ \t]*(?P<value>[^;#]*)")
_COLON = re.compile(r"(?<!^[A-Za-z]):|:(?![\\/])")  # Any but that of a Windows drive.
_DEFAULT_CACHE_MIB = 8192
_PRESET_PORTS = {"embd-gemma-": 8011, "fim-qwen-": 8012, "gpt-oss-": 8013, "vision-gemma-": 8014}
_PRESET_WITH_CACHE_REUSE = "fim-qwen-"


class Option(NamedTuple):
    name: str  # Its long flag, without the dashes.
    values: tuple[str, ...]
    spelling: str  # The flag, the variable or the config file's key, as the user wrote it.
    source: Literal["file", "variable", "flag"]


def name_of(spelling: str) -> str:
    """Return the long name of a flag, a variable or a config file's key. llama.cpp reads `_` as `-`."""
    name = spelling.removeprefix(_VARIABLE).lstrip("-").replace("_", "-")
    name = name.lower() if spelling.startswith("LLAMA_") else name
    return _ALIASES.get(name, name)


def is_flag(word: str) -> bool:
    return bool(re.fullmatch(r"--?[A-Za-z][\w.-]*", word))


def config_files(environment: Mapping[str, str]) -> list[Path]:
    """Return the system's config file and the user's, where they exist."""
    if os.name == "nt":
        folders = [environment.get("PROGRAMDATA"), environment.get("APPDATA")]
    else:
        folders = ["/etc", environment.get("XDG_CONFIG_HOME") or f"{environment.get('HOME') or Path.home()}/.config"]
    paths = [Path(folder, "llama.cpp", "config.ini") for folder in folders if folder]
    return [path for path in paths if files.is_file(path)]


def _text_of(path: Path) -> str:
    """Return a file's text as the server reads it: any bytes, and only the system's own line ends as line feeds."""
    return files.read_bytes(path).decode(sys.getfilesystemencoding(), "surrogateescape").replace(os.linesep, "\n")


def _from_file(path: Path) -> Iterator[Option]:
    """Only two sections apply to every server: `*`, and then the one without a heading."""
    sections: dict[str, list[Option]] = {"*": [], "default": []}
    current = sections["default"]
    for line in _text_of(path).splitlines():
        if found := _INI_LINE.match(line.strip()):
            if found["key"]:
                current.append(Option(name_of(found["key"]), (found["value"].strip(),), found["key"], "file"))
            else:
                current = sections[found["section"].strip()] = []
    yield from (*sections["*"], *sections["default"])


def _from_flags(words: Sequence[str]) -> Iterator[Option]:
    for at, word in enumerate(words):
        if is_flag(word):
            values = tuple(itertools.takewhile(lambda each: not is_flag(each), words[at + 1 :]))
            name = name_of(word)
            # An API key may itself look like a flag.
            yield Option(name, tuple(words[at + 1 : at + 2]) if name == "api-key" else values, word, "flag")


def _items(text: str) -> list[str]:
    return [item for row in csv.reader(text.splitlines()) for item in row if item.strip()]


@dataclass(frozen=True)
class Options:
    """All of one server's options.

    Args:
        given: In the order in which the server applies them, so that the last of one name wins.
        folder: The server's working directory, from which its relative paths start.
    """

    given: tuple[Option, ...]
    folder: Path

    @classmethod
    def read(cls, words: Sequence[str], environment: Mapping[str, str], folder: Path) -> "Options":
        in_files = [option for path in config_files(environment) for option in _from_file(path)]
        variables = [
            Option(name_of(name), (value,), name, "variable")
            for name, value in environment.items()
            if name.startswith(_VARIABLE) or name in _OTHER_VARIABLES
        ]
        return cls((*in_files, *variables, *_from_flags(words)), folder)

    def values(self, name: str) -> list[str]:
        return [value for option in self.given if option.name == name for value in option.values[:1] if value]

    def value(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def number(self, name: str, default: float) -> float:
        """Return an option's number. The server itself refuses to start with one that is no number."""
        found = re.match(r"\s*-?\d*\.?\d+", self.value(name) or "")
        return float(found[0]) if found else default

    def is_on(self, name: str, default: bool = False) -> bool:
        """Return the state of a switch, which may also be written with `no-` before its name."""
        for option in reversed(self.given):
            if option.name in (name, f"no-{name}"):
                said = option.source == "flag" or option.values[0].lower() not in _FALSE
                return said == (option.name == name)
        return default

    @property
    def hosts(self) -> list[str]:
        return [host.strip() for host in _items(self.value("host") or "127.0.0.1")]

    @property
    def port(self) -> str:
        """The last that `--port` or a preset such as `--fim-qwen-7b-default` has chosen."""
        for option in reversed(self.given):
            if option.name == "port" and option.values != ("",):
                return "".join(option.values[:1])
            for preset, port in _PRESET_PORTS.items():
                if option.name.startswith(preset):
                    return str(port)
        return "8080"

    @property
    def api_keys(self) -> list[str]:
        keys = [key for value in self.values("api-key") for key in _items(value)]
        for name in self.values("api-key-file"):
            lines = _text_of(self.folder / name).split("\n")
            keys += [line for line in lines if line and not line.startswith("#")]
        return list(dict.fromkeys(keys))

    @property
    def has_tools(self) -> bool:
        """Whether clients can have the server run commands or fetch pages."""
        lists = ("tools", "mcp-servers-config", "mcp-servers-json")
        return any(map(self.value, lists)) or self.is_on("agent") or self.is_on("ui-mcp-proxy")

    @property
    def cache_bytes(self) -> float:
        """The size of the server's own cache of prompts in host memory."""
        size = self.number("cache-ram", _DEFAULT_CACHE_MIB)
        return float("inf") if size < 0 else size * (1 << 20)

    @property
    def shifts_rows(self) -> bool:
        """Whether the server may move rows to other positions, after which they differ from a prefill's."""
        preset = any(option.name.startswith(_PRESET_WITH_CACHE_REUSE) for option in self.given)
        return self.is_on("context-shift") or self.number("cache-reuse", preset) > 0

    @property
    def row_files(self) -> list[Path]:
        """The files that the options in `row_settings` name."""
        paths = (self.folder / item for option in self._changing_rows for item in _parts(option))
        return [path for path in paths if files.is_file(path)]

    def row_settings(self, build: str) -> tuple[str, ...]:
        """Describe the options under which the same GGUF gives other rows. A file counts by its contents.

        Args:
            build: The server's version. It counts where a config file has such an option, as old servers ignore those.
        """
        from kvdelta.format.digests import file_digest  # It loads NumPy, which the server's start must not wait for.

        found = []
        for option in self._changing_rows:
            paths = {item: self.folder / item for item in _parts(option)}
            items = [file_digest(paths[x]) if files.is_file(paths[x]) else x for x in _parts(option)]
            if option.source == "flag":
                found.append(" ".join([option.spelling.replace("_", "-"), *items]))
            elif option.source == "variable":
                found.append(f"{option.spelling}={','.join(items)}")
            else:
                found.append(" ".join([f"config.ini:{option.name}", *items, build]))
        return tuple(sorted(found, key=lambda setting: setting.split()[0]))

    @property
    def _changing_rows(self) -> list[Option]:
        return [option for option in self.given if _CHANGES_ROWS.fullmatch(option.name)]


def _parts(option: Option) -> list[str]:
    """Split values such as `a.gguf:0.5,b.gguf:1` into file names and numbers."""
    return [part for value in option.values for item in _items(value) for part in _COLON.split(item)]
