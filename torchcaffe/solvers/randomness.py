"""Torch's global generators, from which fillers, data layers and Dropout draw."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..errors import UsageError

States = list[Tensor]  # the host's, and then the device's if it has a generator


def random_states(device: torch.device) -> States:
    if device.type in ("cpu", "meta"):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def set_random_states(device: torch.device, states: States) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)


class Randomness:
    """A solver's random numbers: the process's, or with `generator` a stream of its own."""

    def __init__(self, device: torch.device, generator: torch.Generator | None) -> None:
        if not isinstance(generator, torch.Generator | None):
            raise UsageError(f"generator must be a torch.Generator, not {generator!r}")
        self._device, self._generator = device, generator
        self._own: States | None = None

    def draw_seed(self) -> int:
        device = "cpu" if self._generator is None else self._generator.device
        return int(torch.randint(2**62, (), generator=self._generator, device=device))

    def seed(self, seed: int) -> None:
        if self._generator is None:
            torch.manual_seed(seed)
        else:
            devices = [torch.device("cpu"), self._device][: len(random_states(self._device))]
            self._own = [torch.Generator(d).manual_seed(seed).get_state() for d in devices]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The solver's own stream stands in for the global ones, which are then put back."""
        if self._own is None:
            yield
            return
        theirs = random_states(self._device)
        try:
            set_random_states(self._device, self._own)
            yield
        finally:
            self._own = random_states(self._device)
            set_random_states(self._device, theirs)
