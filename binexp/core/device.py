"""Select the compute device, and isolate binexp from the calling program's torch settings.

A stage computes on `current_device`. Its inputs and its results are always on the CPU.
"""

import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from binexp.utils.trees import map_leaves

Value = TypeVar("Value")

CPU = torch.device("cpu")
MATMUL_BACKENDS = (torch.backends.cuda, torch.backends.mkldnn)

current_device: ContextVar[torch.device] = ContextVar("current_device", default=CPU)


@cache
def has_native_bfloat16() -> bool:
    """Return whether the CPU has the AVX-512 bfloat16 instructions."""
    return bool(get_host_cpu_features().get("avx512bf16"))


def describe_processor(device: str) -> str:
    """Return the CPU's instruction set and any GPU's name, which select `device`'s kernels."""
    description = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    if has_native_bfloat16():
        description += " bfloat16"
    if "cuda" in device:
        description += f" with {torch.cuda.get_device_name(device)}"
    return description


def is_on_cpu() -> bool:
    """Return whether `current_device` is the CPU."""
    return current_device.get() == CPU


def use_current_device() -> AbstractContextManager[Any]:
    """Return a context in which new tensors and generators are created on `current_device`."""
    return nullcontext() if is_on_cpu() else current_device.get()


def use_cpu() -> AbstractContextManager[Any]:
    """Return a context that reverts `use_current_device`, for code that calls the CPU kernels."""
    return nullcontext() if is_on_cpu() else CPU


def to_device(value: Value) -> Value:
    """Return `value` with all tensors in its fields, lists and dicts on `current_device`."""
    return value if is_on_cpu() else _move_tensors(value, current_device.get())


def to_cpu(value: Value) -> Value:
    """Return `value` with all tensors in its fields, lists and dicts on the CPU."""
    return value if is_on_cpu() else _move_tensors(value, CPU)


def _move_tensors(value: Any, device: torch.device) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, value)


class _ProcessSettings:
    """A reference-counted override of the process-wide default dtype and matmul precision.

    The first thread to enter applies the override. The last to exit restores the caller's values.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count > 1:
                return
            self._restore_stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            self._pin_matmul_precision()

    def _pin_matmul_precision(self) -> None:
        """Set the float32 matmul precision to "highest", and register callbacks that restore it.

        torch has a global setting and one for each backend, and raises if they disagree.
        """
        inherited_precision = torch.backends.fp32_precision  # type: ignore[attr-defined]
        for backend in MATMUL_BACKENDS:
            precision = backend.matmul.fp32_precision
            if precision == inherited_precision:
                precision = "none"  # Continue to inherit after the restore.
            self._restore_stack.callback(setattr, backend.matmul, "fp32_precision", precision)
        with suppress(RuntimeError):  # Raised if the caller changed only a backend's setting.
            global_precision = torch.get_float32_matmul_precision()
            self._restore_stack.callback(torch.set_float32_matmul_precision, global_precision)
        torch.set_float32_matmul_precision("highest")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._restore_stack.close()


_process_settings = _ProcessSettings()


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Compute with gradients, in full float32, on the CPU. Also a decorator; thread-safe.

    This overrides the caller's grad mode, inference mode, autocast, default dtype, default device
    and float32 matmul precision (TF32, bfloat16), and restores them on exit.
    """
    with ExitStack() as stack:
        stack.enter_context(_process_settings)
        stack.enter_context(torch.inference_mode(False))  # This also enables gradients.
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device() != CPU:  # A device context slows every torch call.
            stack.enter_context(CPU)
        yield
