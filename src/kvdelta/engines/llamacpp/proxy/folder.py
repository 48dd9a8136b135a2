"""The folder through which slot files pass between the server and the proxy."""

import asyncio
import contextlib
import functools
import logging
import shutil
from pathlib import Path

import psutil

from kvdelta.engines.llamacpp import server
from kvdelta.engines.llamacpp.proxy.guardian import Guardian
from kvdelta.io import files, scratch

_MEMORY = Path("/dev/shm")

_log = logging.getLogger(__name__)


class SlotFolder:
    """The server has one folder for slot files. A file that fits in memory is a link from there into `/dev/shm`.

    Args:
        path: The server's `--slot-save-path`.
        guardian: What deletes the files in memory if the proxy is killed. A server that the proxy did not start has
            none, and keeps every file in `path`, since it may be in a container.
    """

    def __init__(self, path: Path, guardian: Guardian | None) -> None:
        self.path, self._guardian = path, guardian
        self._memory: Path | None = None
        self._folders = contextlib.ExitStack()

    def has_memory_for(self, size: float) -> bool:
        """The server and the process that codes a file need memory too, so a file may take a third of what is free."""
        try:
            is_possible = self._guardian is not None and size < shutil.disk_usage(_MEMORY).free
        except OSError:  # Only Linux has such a folder.
            return False
        return is_possible and size < psutil.virtual_memory().available / 3

    def new_file(self, *, in_memory: bool) -> Path:
        """Return a path for the server or the proxy to write."""
        path = server.slot_path(files.make_folder(self.path))  # A cleaner may have deleted the folder.
        if in_memory and self._guardian:
            try:
                path.symlink_to(self._memory_folder(self._guardian) / path.name)
            except OSError as error:
                _log.debug("A slot file goes to disk, since %s cannot take it: %s", _MEMORY, error)
        return path

    def _memory_folder(self, guardian: Guardian) -> Path:
        if not (self._memory and self._memory.is_dir()):
            self._memory = self._folders.enter_context(scratch.folder(_MEMORY))
            guardian.watch(self._memory)
        return self._memory

    def close(self) -> None:
        self._folders.close()


def delete(path: Path) -> None:
    for each in (path.resolve(), path):
        try:
            files.patiently(functools.partial(each.unlink, missing_ok=True))
        except OSError as error:
            _log.warning("The slot file %s was not deleted: %s", each, error.strerror)


async def discard(path: Path) -> None:
    """Deleting a large file takes long enough to hold up the replies that are streaming."""
    await asyncio.to_thread(delete, path)
