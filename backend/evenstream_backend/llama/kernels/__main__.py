"""Compiles the kernels for every instruction set, for an image that will run with no compiler."""

import platform

from evenstream_backend.llama.kernels.build import CPU_FLAGS, build, compiler_flags

if platform.machine() == "x86_64":
    for instruction_set in CPU_FLAGS:
        print(build(compiler_flags(instruction_set)))
