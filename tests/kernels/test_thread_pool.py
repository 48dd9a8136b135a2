"""The native core's own threads. It prefers torch's, so each test runs in a process that has not loaded torch."""

import subprocess
import sys
import textwrap

import pytest

from kvdelta.kernels import _native

OPENING = """
import importlib.util, os, sys, threading, time, psutil
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
spec.loader.exec_module(native := importlib.util.module_from_spec(spec))

def meet(count, then=lambda: None):
    '''Return the threads of one call, all of which must be at work at once.'''
    barrier, seen = threading.Barrier(count, timeout=30), set()
    native.on_threads(lambda: (barrier.wait(), then(), seen.add(threading.get_native_id())), count)
    assert len(seen) == count
    return seen
"""
PROGRAMS = {
    "workers are kept, and sleep when idle": """
        assert meet(3) == meet(3) and psutil.Process().num_threads() == 3
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.05 and meet(3)
    """,
    "a call from a worker gets workers of its own": """
        inner = []
        meet(3, lambda: inner.append(meet(2)))
        assert len(inner) == 3
    """,
    "calls from several threads each do all their work before they return": """
        def call(results):
            for size in range(300):
                left, done = iter(range(size % 7)), []
                native.on_threads(lambda: [(time.sleep(0), done.append(each)) for each in left], 3)
                results.append(len(done) == size % 7)
        results = []
        callers = [threading.Thread(target=call, args=[results]) for _ in range(3)]
        [each.start() for each in callers], [each.join() for each in callers]
        assert results == [True] * 900
    """,
    "both sides of a fork have workers, even if another thread was using some": """
        inside, forked = threading.Event(), threading.Event()
        other = threading.Thread(target=meet, args=[2, lambda: (inside.set(), forked.wait())])
        other.start(), inside.wait(), meet(3)
        child = os.fork()
        meet(4)
        if not child:
            os._exit(0)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_pool(name):
    program = OPENING + textwrap.dedent(PROGRAMS[name])
    done = subprocess.run([sys.executable, "-c", program, _native.__file__], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
