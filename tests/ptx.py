"""Compiles every Triton program for one architecture, as the self-test launches them, and prints the PTX as JSON.

It needs no GPU, and a process of its own: Triton cannot compile once it has been imported to interpret.
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvdelta import kernels
from kvdelta.kernels import selftest
from kvdelta.kernels.triton import TritonKernels, streams


def main(architecture):
    driver, run, compiled = mock.Mock(), triton.JITFunction.run, {}
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)

    def compile_only(program, *arguments, grid, warmup, **options):
        kernel = run(program, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = {"name": kernel.name, "ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared}

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "device"),
        mock.patch.object(streams, "_ends", lambda buffer, starts, stops: [buffer[:0].numpy()] * len(stops)),
    ):
        for case in selftest.GOLDEN:
            selftest.digest(TritonKernels(torch.device("cpu"), kernels.select("reference")), case)
    json.dump(list(compiled.values()), sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
