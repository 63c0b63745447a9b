"""Recording a function's kernels as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable

import torch

Work = Callable[[], object]

WORTHWHILE = 200  # replays, which pay for a capture and its check
_WAIT = "called a synchronizing CUDA operation"


class CudaRecorder:
    """Its three methods are all that a stand-in needs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def stream_for_replay(self) -> object | None:
        """The one that a replay would run on; None while the caller records a graph of its own."""
        if torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(self._device).cuda_stream

    def rehearse(self, work: Work) -> bool:
        """Run it on the stream that will record it. False if it waits for the device, since a
        capture that fails in that way can leave torch's generator and allocator unusable.
        """
        waiting: set[int] = set()
        main, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()

        def note(message: object, *where: object) -> None:
            if _WAIT in str(message):
                waiting.add(threading.get_ident())  # a data layer's thread may wait as it likes

        self._stream.wait_stream(main)
        with warnings.catch_warnings(), torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            warnings.showwarning = note  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                torch.cuda.synchronize(self._device)
        return threading.get_ident() not in waiting

    def record(self, work: Work) -> Work:
        """A function that launches the same kernels on the same memory."""
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # The outer block restores the caller's stream even if the capture fails to end.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), capture:
            work()
        return graph.replay


RECORDERS: dict[str, Callable[[torch.device], CudaRecorder]] = {"cuda": CudaRecorder}
