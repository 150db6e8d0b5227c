"""What every CPU kernel is built from. Nothing here knows a particular cell or op.

- `kernel`: the `@Kernel` decorator, which packs a call's arguments and starts the threads.
- `threads`: a kernel's group of threads, with its barrier and its ways to divide work.
- `compilation`, `machine_code`, `code_cache`: from Python to LLVM's IR, from that to code, and its cache.
- `pointers`, `vectors`, `memory`: raw pointers, SIMD registers and large buffers.
- `tiles`, `microkernels`, `product`: the innermost loops of a matrix product, and how kernels call them.
- `packing`, `bfloat16`: the layout of their operands.
- `matmul`: the large products outside a time loop. `recurrence`: the product inside one.
"""
