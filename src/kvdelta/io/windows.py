"""The calls to Windows that Python's library does not wrap. Import this only there."""

import ctypes
import os
import sys
from ctypes import wintypes
from pathlib import Path

assert sys.platform == "win32"

import _winapi  # noqa: E402
import msvcrt  # noqa: E402

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = _kernel.CreateJobObjectW.restype = ctypes.c_ssize_t

_SHARE_ALL = 7  # Others may read, write, rename and delete the file.
_CREATE_ALWAYS = 2
_OPEN_LINK_OR_FOLDER = 0x0220_0000  # FILE_FLAG_OPEN_REPARSE_POINT and FILE_FLAG_BACKUP_SEMANTICS.
_FILE_BASIC_INFO = 0
_TICKS_A_SECOND, _SECONDS_FROM_1601_TO_1970 = 10_000_000, 11_644_473_600
_JOB_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000


class _BasicInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("created", "read", "written", "changed", "attributes")]


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, in a 64-bit process. Only its flags are used."""

    _fields_ = [("time_limits", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("others", ctypes.c_uint32 * 31)]


def _check(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def open_shared(path: str, flags: int) -> int:
    """An `opener` for the modes `rb` and `wb+`, whose files can be renamed and deleted while they are open."""
    access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
    creation = _CREATE_ALWAYS if flags & os.O_TRUNC else _winapi.OPEN_EXISTING
    return msvcrt.open_osfhandle(_open(path, access, creation, 0), os.O_NOINHERIT)


def _open(path: str, access: int, creation: int, flags: int) -> int:
    """`_winapi.CreateFile` cannot be used, since older Pythons give it names in the wrong encoding."""
    handle: int = _kernel.CreateFileW(path, wintypes.DWORD(access), _SHARE_ALL, None, creation, flags, None)
    if handle == -1:
        raise OSError(None, ctypes.FormatError(code := ctypes.get_last_error()), path, code)
    return handle


def change_time(path: Path) -> float:
    """Return when a file was last written or renamed. Python's `st_ctime` is the time of its creation here."""
    handle, info = _open(str(path), 0, _winapi.OPEN_EXISTING, _OPEN_LINK_OR_FOLDER), _BasicInfo()
    try:
        query = _kernel.GetFileInformationByHandleEx
        _check(query(wintypes.HANDLE(handle), _FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info)))
    finally:
        _winapi.CloseHandle(handle)
    ticks: int = max(info.created, info.written, info.changed)  # FAT keeps no time of change.
    return ticks / _TICKS_A_SECOND - _SECONDS_FROM_1601_TO_1970


def end_descendants_at_exit() -> None:
    """Have Windows kill every process that this one starts from now on, and theirs, when it ends in any way.

    They all join this process's job object, whose only handle stays open until then.
    """
    job, limits = wintypes.HANDLE(_check(_kernel.CreateJobObjectW(None, None))), _JobLimits(flags=_KILL_ON_JOB_CLOSE)
    _check(_kernel.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)))
    _check(_kernel.AssignProcessToJobObject(job, wintypes.HANDLE(_winapi.GetCurrentProcess())))
