"""Capturing a training step in a CUDA graph, which launches all its kernels with one call."""

from collections.abc import Callable

import torch

Step = Callable[[], None]
WARM_UP_STEPS = 2
"""cuDNN and Triton select their kernels in these steps, which they cannot do during a capture."""


def capture_cuda_graph(step: Step) -> Step:
    """Return a function that replays the kernels of `step`. This runs `step` several times.

    Raises:
        RuntimeError: `step` synchronises with the host, or cannot be captured for another reason.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator_state = generator.clone_state()
    try:
        # In torch 2.11, a failed capture does not restore the current stream itself.
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                step()
            # By default, a CUDA call from any other thread would invalidate the capture.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
    except BaseException:
        # A failed capture leaves the generator in capture mode, where every sampling call raises.
        generator.graphsafe_set_state(generator_state)
        raise
    finally:
        torch.cuda.synchronize()
    return graph.replay
