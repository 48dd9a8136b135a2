"""Runs each target in a process of its own, so that a crash or a hang can be traced to its input."""

import ctypes
import importlib
import multiprocessing
import random
import time
import traceback
import warnings

from kvdelta import KVDeltaError

_HANG_SECONDS = 300
_SETTING_UP = -1


class Tally(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("current", "accepted", "refused", "findings", "seconds")]


def run(plan, seed):
    """Run each target on the input numbers that `plan` gives it, and return whether anything was found."""
    context, inputs, findings = multiprocessing.get_context("fork"), 0, 0
    print(f"{'target':10}{'inputs':>10}{'accepted':>10}{'refused':>10}{'findings':>10}{'CPU s':>8}", flush=True)
    for name, numbers in plan.items():
        tally, target = context.RawValue(Tally, _SETTING_UP), importlib.import_module(f"fuzz.targets.{name}")
        child = context.Process(target=_feed, args=(name, target, numbers, seed, tally))
        if _watch(child, tally):
            tally.findings += 1
            print(f"FINDING: a crash or a hang, with {_arguments(name, seed, tally.current)}")
        counts = (tally.accepted + tally.refused + tally.findings, tally.accepted, tally.refused, tally.findings)
        print(f"{name:10}{''.join(f'{count:10,}' for count in counts)}{tally.seconds:8,}", flush=True)
        inputs, findings = inputs + counts[0], findings + tally.findings
    print(f"{inputs:,} inputs, {findings:,} findings")
    return findings > 0


def _arguments(name, seed, number):
    return f"--target {name} --seed {seed} --input {max(number, 0)}"


def _watch(child, tally):
    child.start()
    while child.is_alive():
        before = tally.current
        child.join(_HANG_SECONDS)
        if child.is_alive() and tally.current == before:
            child.kill()
            child.join()
    return child.exitcode


def _feed(name, module, numbers, seed, tally):
    """Run one target's inputs. A target returns whether it accepted an input, and asserts that the result is right."""
    warnings.simplefilter("ignore")
    target, places = module.Target(random.Random(f"{name} {seed}")), set()
    for number in numbers:
        tally.current = number
        try:
            accepted = target(random.Random(f"{name} {seed} {number}"))
        except KVDeltaError:
            accepted = False
        except Exception as error:
            tally.findings += 1
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (place := (last.filename, last.lineno)) not in places:
                places.add(place)
                print(f"FINDING: {_arguments(name, seed, number)}\n{traceback.format_exc()}", flush=True)
            continue
        tally.accepted += accepted
        tally.refused += not accepted
    tally.seconds = round(time.process_time())
