"""A GPU kernel that may be missing or wrong on a machine, and so is tried before it is trusted."""

import logging
from collections.abc import Callable
from importlib.util import find_spec

import torch

from planner.hardware.profiles import FAST_PATHS

log = logging.getLogger(__name__)

KernelCheck = Callable[[torch.device], None]


class FastPath:
    """One of the planner's `FAST_PATHS`, with a check that compares it with the plain path and raises.

    `verdicts` says by device whether it runs. The meta device stands for a GPU on which all of them work.
    """

    def __init__(
        self, name: str, check: KernelCheck, fallback: str | None = None, module: str | None = None
    ) -> None:
        """One that the planner does not know says itself what happens without it.

        If it needs a `module` that few have installed, the lack of that is not worth a warning.
        """
        self._module = module
        self.name, self.check, self._fallback = name, check, fallback or FAST_PATHS[name]
        self.verdicts = {torch.device("cpu"): False, torch.device("meta"): True}

    def usable(self, device: torch.device) -> bool:
        if device not in self.verdicts and self._module and not find_spec(self._module):
            self.verdicts[device] = False
        if device not in self.verdicts:
            self.verdicts[device] = True  # so that the check takes the path
            try:
                # The first use may be inside a checkpoint, which would take the check's tensors for its own.
                own_tensors = torch.autograd.graph.saved_tensors_hooks(
                    torch.Tensor.detach, torch.Tensor.detach
                )
                with torch.inference_mode(False), torch.enable_grad(), own_tensors:
                    self.check(device)
            except torch.OutOfMemoryError:
                del self.verdicts[device]
                raise
            except Exception as error:  # compilers and drivers raise many kinds
                self.give_up(device, error)
        return self.verdicts[device]

    def give_up(self, device: torch.device, error: Exception) -> None:
        self.verdicts[device] = False
        reason = " ".join(str(error).split())[:300]
        log.warning(
            "%s does not work on %s, so %s. %s: %s",
            self.name,
            device,
            self._fallback,
            type(error).__name__,
            reason,
        )
