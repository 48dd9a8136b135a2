"""What a rank's threads have done since its last step, for the planner and for vLLM's metrics."""

import contextlib
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

from kvdelta.engines.vllm.messages import Report
from kvdelta.errors import StoreWarning, cause_of


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._report, self._counts, self._gauges = Report(), Counter[str](), dict[str, float]()

    def add(self, report: Report | None = None, **amounts: float) -> None:
        """Add to the next report, and to the counters."""
        with self._lock:
            self._report = self._report + report if report else self._report
            self._counts.update(amounts)

    def set_gauges(self, **values: float) -> None:
        with self._lock:
            self._gauges |= values

    def take_report(self) -> Report:
        with self._lock:
            report, self._report = self._report, Report()
        return report

    def take_metrics(self) -> dict[str, float]:
        with self._lock:
            metrics, self._counts, self._gauges = dict(+self._counts) | self._gauges, Counter(), {}
        return metrics


@contextlib.contextmanager
def warn_on_failure(what: str, then: Callable[[Exception], None] = lambda _: None) -> Iterator[None]:
    """Turn any exception into a warning, after passing it to `then`. No failure of a cache may stop the engine."""
    try:
        yield
    except Exception as error:
        then(error)
        warnings.warn(f"A cache was not {what}. {cause_of(error)}", StoreWarning, stacklevel=1)
