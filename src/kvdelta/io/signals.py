"""The signals by which a user or the system asks a process to stop."""

import signal
import sys

if sys.platform == "win32":
    STOP_SIGNALS = (signal.SIGINT, signal.SIGBREAK)  # Ctrl-C and Ctrl-Break.
else:
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def heeded() -> list[signal.Signals]:
    """Return the stop signals to handle. One that is ignored, as SIGHUP is under nohup, stays so, unless it is SIGINT.

    A script's background jobs start with SIGINT ignored, and the script may still send it on purpose.
    """
    return [each for each in STOP_SIGNALS if each == signal.SIGINT or signal.getsignal(each) != signal.SIG_IGN]
