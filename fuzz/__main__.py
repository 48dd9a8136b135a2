"""The command. Run it from the repository's root: PYTHONPATH=tests python -m fuzz"""

import argparse
import importlib.util
import os
import sys
import tempfile

INPUTS = {
    "kernel": 850_000,
    "fast": 100_000,
    "scan": 20_000,
    "frame": 90_000,
    "slot": 45_000,
    "decode": 12_000,
    "archive": 4_000,
    "cache": 4_000,
    "profile": 3_000,
    "store": 6_000,
    "gguf": 1_000,
    "codes": 3_000,
    "request": 30_000,
}


def use_extension(path):
    name = "kvdelta.kernels._native"
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def main():
    parser = argparse.ArgumentParser(prog="fuzz", description="Fuzz kvdelta's parsers and decoders.")
    parser.add_argument("--target", action="append", choices=INPUTS, help="Only this target. May be repeated.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1.0, help="Multiplies each target's number of inputs.")
    parser.add_argument("--input", type=int, help="Only the input of this number.")
    parser.add_argument("--extension", help="A build of the extension, in place of the installed one.")
    options = parser.parse_args()
    if options.extension:
        use_extension(options.extension)
    plan = {
        name: range(round(INPUTS[name] * options.share)) if options.input is None else [options.input]
        for name in options.target or INPUTS
    }
    with tempfile.TemporaryDirectory() as home:
        # A mutated file can name any model or profile.
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=home, KVDELTA_HOME=home, OMP_NUM_THREADS="1")
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        from fuzz import runner

        return runner.run(plan, options.seed)


if __name__ == "__main__":
    sys.exit(main())
