"""The host's time for one LSTM layer's forward and backward on the Triton kernels, beside another commit's.

python -m benchmarks.host_time COMMIT

It needs no GPU. The kernels are compiled for an H100 and handed to a driver that does nothing, so the
driver's share of each launch is left out. The layer is so small that PyTorch's ops do next to no arithmetic.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.commits import ROOT, files_at

LAYERS = {
    "plain": {},
    "bidirectional": {"bidirectional": True},
    "projected, peepholes and clip": {"proj_size": 8, "peephole": True, "clip_threshold": 30.0},
}
ROUNDS, CALLS = 40, 20


def take_the_cpu_for_a_card():
    """Make `auto` go through its steps for a GPU, and find that our kernels are right and the faster."""

    def seconds(name, *_):
        return 2.0 if name == "native" else 1.0

    from fusedrnn.dispatch import autotune, gpu, self_check

    gpu.DEVICE_TYPE, self_check.fault_of, autotune._seconds = "cpu", lambda *_: None, seconds


def serve(checkout, cache, pipe):
    """In a process of its own: import that checkout's package, and time the layers that the pipe names."""
    sys.path.insert(0, checkout)
    import torch

    import fusedrnn
    from tests.helpers.dry_gpu import DryGpu

    assert Path(fusedrnn.__file__).is_relative_to(checkout)
    os.environ["FUSEDRNN_CACHE"] = cache  # the made-up timings must not reach the real cache
    take_the_cpu_for_a_card()
    torch.set_num_threads(1)
    layers = {name: fusedrnn.LSTM(8, 16, **options, dtype=torch.float16) for name, options in LAYERS.items()}
    input = torch.zeros(2, 2, 8, dtype=torch.float16, requires_grad=True)
    with DryGpu("h100") as gpu:
        for name, backend in iter(pipe.recv, None):
            layer = layers[name]
            with fusedrnn.use_backend(backend):
                gpu.launches.clear()
                leaves, upstream = [input, *layer.parameters()], torch.zeros_like(layer(input)[0])
                start = time.perf_counter()
                for _ in range(CALLS):
                    torch.autograd.grad(layer(input)[0], leaves, upstream)
                pipe.send((time.perf_counter() - start) / CALLS)
                assert gpu.launches, "another back end ran"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    commit, context = parser.parse_args().commit, multiprocessing.get_context("spawn")
    with files_at(commit, "fusedrnn") as other:
        pipes = []
        for checkout in (str(ROOT), other):
            near, far = context.Pipe()
            context.Process(target=serve, args=(checkout, other, far), daemon=True).start()
            far.close()  # so that reading fails, and does not wait, if the process dies
            pipes.append(near)

        def seconds(pipe, case):
            pipe.send(case)
            return pipe.recv()

        for case in itertools.product(LAYERS, ("auto", "triton")):
            rounds = [[seconds(pipe, case) for pipe in pipes] for _ in range(ROUNDS)]
            ours, theirs = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
            print(f"{'; '.join(case)}: {ours:.0f} µs, {ours / theirs:.2f} of {commit}'s {theirs:.0f} µs")
        for pipe in pipes:
            pipe.send(None)


if __name__ == "__main__":
    main()
