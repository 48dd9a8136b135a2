"""Compiles every Triton program for one architecture, and prints the PTX and the assembler's reports as JSON.

It needs no GPU, and a process of its own: Triton cannot compile once it has been imported to interpret.
"""

import contextlib
import io
import json
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvdelta import kernels
from kvdelta.arrays import BF16, CPU
from kvdelta.kernels import selftest
from kvdelta.kernels.codes import CodeModel, Layout, Planes
from kvdelta.kernels.components import analyse, synthesise
from kvdelta.kernels.interface import HeadGains, LayerModel, LayerSlice, Matrix, Stream, hadamard_size
from kvdelta.kernels.scan import CLASSES, SOURCES, Part, Scan, ScanModel
from kvdelta.kernels.triton import TritonKernels
from kvdelta.profiles.parts import independent_model

TOKENS, HIDDEN, INNER, HEADS, DIM = 300, 4096, 14336, 8, 128  # Llama-3-8B's.


def ints(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def floats(*shape):
    return np.zeros(shape, np.float32)


def launch_at_8b_shapes(backend):
    bounds = [0, 256, TOKENS]

    def product(inputs, outputs, turned, gated=False):
        rows, turn = outputs * (1 + gated), hadamard_size(inputs) if turned is True else turned or 1
        weights = ints(rows, inputs, dtype=np.int8), *floats(2, rows), *floats(2, inputs)
        return backend.product(Matrix(*weights, turn, outputs, gated))

    x = floats(TOKENS, HIDDEN)
    product(3072, 3072, False)(x[:, 1024:])
    product(640, 2048, False).add_scaled(x[:, :640], floats(TOKENS), x[:, :2048], bounds, False)
    product(HIDDEN, 2048, True).prepare(x, 1e-5, remainder=True)
    product(INNER, HIDDEN, True)(product(HIDDEN, INNER, True, gated=True)(x, epsilon=1e-5), into=x)
    product(HIDDEN, HIDDEN, True)(x, into=x)
    context, gains = floats(2, HEADS, 2 * TOKENS, DIM), HeadGains(*floats(3, HEADS, DIM))
    backend.attend(x, *floats(2, TOKENS, DIM // 2), *context, gains, 4, 1 << 24)

    for heads, lanes, cut in ((HEADS, 32, True), (HEADS // 2, 128, False), (HEADS, 256, False)):
        rows, width, blocks = floats(2, heads, TOKENS, DIM).astype(BF16), 2 * heads * DIM, heads * DIM // 16
        pairs = 16 * blocks * (blocks - 1)
        levels, regression = (
            (ints(blocks, 2 * blocks), ints(blocks)),
            (ints(pairs, 32, dtype=np.int8), floats(pairs)),
        )
        coder = backend.coder(LayerModel(ints(width), ints(blocks), *levels, floats(width), regression, 4))
        rest = floats(width), x[:, :width], floats(2, width), *floats(2, TOKENS, 64), ints(blocks, TOKENS), bounds
        layer_slice = LayerSlice(*rows, *rest, absorb=True)
        coder.decode(layer_slice, [Stream(lanes, stream, cut) for stream in coder.encode(layer_slice, lanes, cut)[0]])
        coder.emit(layer_slice)
        backend.checksum(list(rows), TOKENS, bounds)

    width = 1024
    coder, own = backend.coder(independent_model(ints(width), ints(width // 32), 1)), floats(TOKENS, 768)
    rest = floats(width), floats(1, width), floats(1, width), *floats(2, TOKENS, 64), ints(0, TOKENS), [0, TOKENS]
    group, model = LayerSlice(*rows[:, :4], *rest), ScanModel(floats(CLASSES, 24, SOURCES), ints(768))
    backend.run([partial(analyse, coder, group, product(width, 768, 128), own, product(width, 1, False))])
    backend.scan(Scan(model, ints(TOKENS, 3), floats(TOKENS), own, floats(1, 768), [Part(bytes(999), 256, 256)], [44]))
    backend.run([partial(synthesise, coder, group, product(768, width, 128), own)])

    planes = Planes((512, 384, 200, 64, 24, 16))
    layout, places = Layout(1024, planes, planes), ints(512)
    model = CodeModel(layout, 4, DIM, floats(64), ints(512, 512, dtype=np.int8), *floats(2, 512), places, floats(512))
    backend.code_reader(model)([bytes(layout.size(256))], [4, 260]).attend(floats(4, 4, DIM))


def main(architecture):
    driver, run, compiled, when = mock.Mock(), triton.JITFunction.run, {}, "start-up"
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    triton.knobs.nvidia.dump_ptxas_log = True

    def compile_only(program, *arguments, grid, warmup, **options):
        with contextlib.redirect_stdout(report := io.StringIO()):
            kernel = run(program, *arguments, grid=grid, warmup=True, **options)
        facts = {"name": kernel.name, "ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared}
        compiled.setdefault(kernel.hash, facts | {"report": report.getvalue(), "when": when})

    backend = TritonKernels(CPU, kernels.select("reference"))
    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch.object(torch.cuda, "device"):
        for case in selftest.GOLDEN:
            selftest.digest(backend, case)
        when = "request"
        launch_at_8b_shapes(backend)
    json.dump(list(compiled.values()), sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
