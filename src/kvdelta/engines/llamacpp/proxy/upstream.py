"""Where the server behind the proxy is, and what the user has said of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvdelta.engines.llamacpp.options import Options
from kvdelta.engines.llamacpp.process import Process
from kvdelta.io import files


@dataclass(frozen=True)
class Upstream:
    """The server that requests are passed on to.

    Args:
        find_process: Returns the server's process, if it can be seen. It may take a moment.
        typed: The options in the user's command, if the proxy starts the server itself.
        socket: The Unix socket that the server listens on, in place of the URL's port.
    """

    url: str
    find_process: Callable[[], Process | None]
    typed: Options | None = None
    socket: Path | None = None
    gguf: files.StrPath | None = None
    namespace: str = ""
