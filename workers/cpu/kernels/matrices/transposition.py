"""Turn a matrix's rows into the panels of formats.py. NumPy would take ten times as long."""

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.memory import data, load, store, vector_at
from samplepool.sampling.cpu.simd import LANES, Llvm, Typed, lanes_of, primitive
from samplepool.workers.cpu.kernels.matrices.formats import FLOAT16, FLOAT32, PANEL

PAIRS = -1  # In place of a format: bfloat16 whose words keep their two inputs.
_LOW_HALF = 0xFFFF
_HIGH_HALF = 0xFFFF0000


@primitive
def transpose_square(*kinds: Llvm) -> Typed:
    """(source, stride, target): 16 x 16 words go to every other vector from `target` on."""

    def emit(_: Llvm, builder: Llvm, source: Llvm, stride: Llvm, target: Llvm) -> None:
        word = ir.IntType(32)
        starts = (
            builder.gep(source, [builder.mul(stride, stride.type(at))]) for at in range(LANES)
        )
        rows = [builder.load(vector_at(builder, start, word), align=1) for start in starts]
        # Zipping each row with the one eight further on, four times over, transposes them.
        zipped = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        halves = lanes_of(zipped[:LANES]), lanes_of(zipped[LANES:])
        for _ in range(4):
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]
        for index, row in enumerate(rows):
            address = builder.gep(target, [stride.type(index * PANEL)])
            builder.store(row, vector_at(builder, address, word), align=1)

    return types.void, emit


@kernel
def transpose_panels(
    words: NDArray[np.uint32], weight_type: int, panels: NDArray[np.uint32]
) -> None:
    """`words` is a matrix of whole panels, viewed as words, with a multiple of 16 in each row.

    A word of 16-bit weights has two inputs of one output, and gets one input of two outputs. Those
    are c and c + 16 in bfloat16, and neighbours in float16.
    """
    width = words.shape[1]
    stride = 2 * width if weight_type == FLOAT16 else width
    second = width if weight_type == FLOAT16 else LANES * width
    for panel in range(len(panels)):
        for start in range(0, width, LANES):
            source = data(words[panel * PANEL]) + start
            target = data(panels[panel]) + start * PANEL
            transpose_square(source, stride, target)
            transpose_square(source + second, stride, target + LANES)
            for at in range(0, 0 if weight_type == FLOAT32 else LANES * PANEL, PANEL):
                low = load(target + at)
                high = load(target + (at + LANES))
                if weight_type == PAIRS:
                    store(target + at, (low << 16) | (low >> 16))
                    store(target + (at + LANES), (high << 16) | (high >> 16))
                    continue
                store(target + at, (low & _LOW_HALF) | (high << 16))
                store(target + (at + LANES), (low >> 16) | (high & _HIGH_HALF))
