"""Run the kernels' code for newer CPUs on any CPU, with its instructions in plain arithmetic.

The stand-ins follow the pseudocode of Intel's manual.
"""

from llvmlite import ir

from samplepool.sampling.cpu import jit, simd
from samplepool.sampling.cpu.simd import emit_fma, lanes_of
from samplepool.workers.cpu.kernels.matrices import features

CPUS = {
    "Zen 4": {"AVX512", "AVX512_BF16", "AVX512_VNNI", "VNNI", "IS_AMD"},
    "Ice Lake": {"AVX512", "AVX512_VNNI", "VNNI"},
    "Alder Lake": {"VNNI"},
}


def vpdpbusd(builder, sums, unsigned, signed):
    def each(value):
        return lanes_of([value] * sums.type.count)

    for byte in range(4):
        first = builder.lshr(builder.shl(unsigned, each(24 - 8 * byte)), each(24))
        second = builder.ashr(builder.shl(signed, each(24 - 8 * byte)), each(24))
        sums = builder.add(sums, builder.mul(first, second))
    return sums


def vdpbf16ps(builder, sums, *pairs):
    upper = (builder.and_(words, lanes_of([0xFFFF0000] * 16)) for words in pairs)
    lower = (builder.shl(words, lanes_of([16] * 16)) for words in pairs)
    for half in (upper, lower):
        sums = emit_fma(builder, *(builder.bitcast(words, sums.type) for words in half), sums)
    return sums


def vpshufb(builder, table, indices):
    """For indices below 16, in a table that is the same for each 16 bytes."""
    found = table.type(None)
    for index in range(16):
        matches = builder.icmp_unsigned("==", indices, indices.type([index] * 64))
        entry = ir.Constant(table.type, [table.constant[index]] * 64)
        found = builder.select(matches, entry, found)
    return found


STAND_INS = {
    "llvm.x86.avx512.vpdpbusd.512": vpdpbusd,
    "llvm.x86.avx512.vpdpbusd.256": vpdpbusd,
    "llvm.x86.avx512bf16.dpbf16ps.512": vdpbf16ps,
    "llvm.x86.avx512.pshuf.b.512": vpshufb,
}


def pretend(cpu):
    """Call it before any kernel is imported, in a process whose kernel cache is its own."""
    for feature in set.union(*CPUS.values()):
        setattr(features, feature, feature in CPUS[cpu])
    jit.has_avx512 = lambda: features.AVX512
    real_call = simd.call

    def call(builder, name, result, *values):
        if name in STAND_INS:
            return STAND_INS[name](builder, *values)
        return real_call(builder, name, result, *values)

    simd.call = call
