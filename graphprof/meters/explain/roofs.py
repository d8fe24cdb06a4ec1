"""A machine's roofs: the fastest that its devices multiply and move memory, as measured or as the user gives them."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from numbers import Real
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from graphprof.core.errors import check_choice
from graphprof.core.recording import Path, Roof
from graphprof.core.roofline import dtype_of

Kernel = tuple[Callable[[], object], int]  # What to time, and the MACs or the bytes of one call.

_DTYPES = ("float32", "float16", "bfloat16", "float64", "int8", "float8")
_KERNEL_S = 0.07  # For each kernel. A dtype has two, and so has the bandwidth.
_GRACE_S = 0.3  # For a kernel that has not yet reached a large enough size.
_LONG_ENOUGH_S = 0.002  # A call that takes this long is not held back by its fixed costs.
_SIZES, _LEAST_SIZE = [64 << step for step in range(8)], 256
_BYTES_PER_THREAD = 64 << 20  # Of the buffer that is moved, which must be well beyond the caches.
_ROW = 2048
_EXAMPLE = '{"flops_per_s": 19.5e12, "bytes_per_s": 1.5e12}'
_measuring = threading.Lock()  # Two measurements at once would halve each other.


class GivenRoofs(NamedTuple):
    flops_per_s: Mapping[str, float]  # By dtype, with two FLOPs for a MAC, as on a data sheet.
    bytes_per_s: float


def checked_roofs(roofs: object) -> GivenRoofs | None:
    """The `roofs` option. One figure for `flops_per_s` serves every dtype."""
    if roofs is None:
        return None
    if not isinstance(roofs, Mapping):
        raise TypeError(f"roofs must be a dict such as {_EXAMPLE}, not {roofs!r}")
    for key in roofs:
        check_choice("key in roofs:", key, GivenRoofs._fields)
    if missing := [key for key in GivenRoofs._fields if key not in roofs]:
        raise ValueError(f"roofs lacks {' and '.join(missing)}: give both, as in {_EXAMPLE}")
    flops = roofs["flops_per_s"]
    by_dtype = flops if isinstance(flops, Mapping) else dict.fromkeys(_DTYPES, flops)
    rates = {str(dtype).removeprefix("torch."): _rate("flops_per_s", rate) for dtype, rate in by_dtype.items()}
    for dtype in rates:
        check_choice("dtype in roofs:", dtype, _DTYPES)
    if "float32" not in rates:
        raise ValueError("flops_per_s in roofs needs a figure for 'float32', which bounds the ops that are no products")
    return GivenRoofs(rates, _rate("bytes_per_s", roofs["bytes_per_s"]))


def _rate(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1e6 <= float(value) < 1e30:
        raise ValueError(f"{key} in roofs must be a number of at least 1e6, such as 1.5e12 for 1.5 T, not {value!r}")
    return float(value)


def roofs_for(paths: Iterable[Path], given: GivenRoofs | None = None) -> tuple[Roof, ...]:
    """For each device and dtype of the metered ops. Given figures are of the accelerators, if any was used."""
    used = {(op.device, dtype_of(op)) for path in paths for op in (*path.metering.ops, *path.metering.moves)}
    devices = {device for device, _ in used} - {"meta"}
    roofs = []
    for device, dtype in sorted(used | {(device, "float32") for device in devices}):
        threads = torch.get_num_threads() if device == "cpu" else 0
        if given and device in (devices - {"cpu"} or devices):
            if dtype in given.flops_per_s:
                roofs.append(Roof(device, dtype, threads, given.flops_per_s[dtype] / 2, given.bytes_per_s, given=True))
        elif device in devices and dtype in _DTYPES:
            with _measuring, _disable_current_modes(), torch.no_grad():
                rates = _peak_macs(device, dtype, threads), _bandwidth(device, threads)
            roofs += [Roof(device, dtype, threads, *rates)] if all(rates) else []
    return tuple(roofs)


@cache
def _peak_macs(device: str, dtype: str, threads: int) -> float:
    """Libraries differ in which they do best. 0 if the device has neither kernel. `threads` is for the cache."""
    kernels = (_int8_product, _int8_linear) if dtype == "int8" else (_product, _convolution)
    best = 0.0
    for make in kernels:
        with suppress(Exception), torch.autocast(torch.device(device).type, enabled=False):
            best = max(best, _peak_of(partial(make, device=device, dtype=dtype), device))
    return best


def _peak_of(make: Callable[[int], Kernel], device: str) -> float:
    """Doubles the size until the time follows it. On a busy machine a small call only waits for its threads."""
    deadline, best, longest = time.perf_counter() + _KERNEL_S, 0.0, 0.0
    for size in _SIZES:
        run, macs = make(size)
        seconds = _fastest([run], device, 0)
        best = max(best, macs / seconds)
        has_followed = size >= _LEAST_SIZE and seconds > max(_LONG_ENOUGH_S, 3 * longest)
        if has_followed or (size > _LEAST_SIZE and time.perf_counter() > deadline + _GRACE_S):
            break
        longest = max(longest, seconds)
    return best if time.perf_counter() > deadline else max(best, macs / _fastest([run], device, deadline))


@cache
def _bandwidth(device: str, threads: int) -> float:
    """The faster of a copy and of plain reading, as a product with a vector does it. 0 if there is no room."""
    with suppress(Exception), torch.autocast(torch.device(device).type, enabled=False):
        size, count = _BYTES_PER_THREAD * min(max(threads or 8, 2), 8), 8 if device == "cpu" else 1
        halves = _filled((2, count, size // (8 * count * _ROW), _ROW), device, "float32")
        vector = _filled((_ROW,), device, "float32")
        copies = [partial(target.copy_, source) for target, source in zip(*halves, strict=True)]
        readings = [partial(torch.mv, rows, vector) for rows in halves.flatten(0, 1)]
        return size / min(_fastest(parts, device, time.perf_counter() + _KERNEL_S) for parts in (copies, readings))
    return 0.0


def _fastest(parts: Sequence[Callable[[], object]], device: str, deadline: float) -> float:
    """The time to run all the parts, in the best of at least two rounds, since the first may build a kernel.

    Each part is taken to last their median, as on a busy machine some are interrupted.
    """
    rounds: list[float] = []
    while len(rounds) < 2 or time.perf_counter() < deadline:
        rounds.append(len(parts) * median([_seconds(part, device) for part in parts]))
    return min(rounds)


def _seconds(run: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    run()
    if device != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def _filled(shape: tuple[int, ...], device: str, dtype: str) -> Tensor:
    """Not with random numbers, which would change the generator's state."""
    return torch.ones(shape, device=device, dtype=getattr(torch, dtype))


def _product(size: int, device: str, dtype: str) -> Kernel:
    left, right = (_filled((size, size), device, dtype) for _ in range(2))
    return lambda: torch.mm(left, right.T), size**3


def _convolution(size: int, device: str, dtype: str) -> Kernel:
    """With a 1 by 3 filter, for which no library has an algorithm that saves multiplications."""
    channels = min(size // 2, 256)
    shapes = (1, channels, size * size // channels // 32, 34), (channels, channels, 1, 3)
    image, weight = (_filled(shape, device, dtype).to(memory_format=torch.channels_last) for shape in shapes)
    return lambda: torch.conv2d(image, weight), size * size * channels * 3


def _int8_product(size: int, device: str, dtype: str) -> Kernel:
    left, right = (_filled((size, size), device, dtype) for _ in range(2))
    return lambda: torch._int_mm(left, right.T), size**3


def _int8_linear(size: int, device: str, dtype: str) -> Kernel:
    values = _filled((size, size), device, "float32")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated these dtypes.
        weight = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(values, 1.0, 0, torch.qint8), None)
        rows = torch.quantize_per_tensor(values, 1.0, 0, torch.quint8)
    return lambda: torch.ops.quantized.linear(rows, weight, 1.0, 0), size**3
