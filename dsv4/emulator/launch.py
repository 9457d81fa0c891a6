"""Launch parameters, and the driver's limits on them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dsv4.emulator.faults import InvalidLaunch

Triple = tuple[int, int, int]


class Device(NamedTuple):
    capability: tuple[int, int]
    sm_count: int
    shared_bytes: int  # maximum per CTA
    cluster_size: int


DEVICES = {
    "sm_80": Device((8, 0), 108, 163 * 1024, 1),
    "sm_90a": Device((9, 0), 132, 227 * 1024, 16),
    "sm_100a": Device((10, 0), 148, 227 * 1024, 16),
}


@dataclass(frozen=True)
class Options:
    """The arguments of `emulate`."""

    device: Device
    seed: int
    check: bool
    strict: bool
    budget: int
    clusters: Sequence[int] | Callable[[int], Iterable[int]] | None


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: Triple
    block: Triple
    cluster: Triple
    shared_bytes: int  # dynamic
    parameters: list[bytes]
    use_pdl: bool = False  # programmatic dependent launch

    @property
    def warp_count(self) -> int:
        return -(-math.prod(self.block) // 32)

    @property
    def cluster_counts(self) -> Triple:
        x, y, z = (extent // size for extent, size in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    def validate_limits(self, device: Device, static_bytes: int, directives: dict[str, list[int]]) -> None:
        threads, shared = math.prod(self.block), static_bytes + self.shared_bytes
        required = tuple([*directives.get("reqntid", self.block), 1, 1][:3])
        max_threads = math.prod(directives.get("maxntid", [1024]))
        rules = {
            f"grid {self.grid} must be from (1, 1, 1) to (2147483647, 65535, 65535)": (
                min(self.grid) > 0 and self.grid[0] < 2**31 and max(self.grid[1:]) < 2**16
            ),
            f"block {self.block} must have 1 to {max_threads} threads": 0 < threads <= max_threads
            and self.block[2] <= 64,
            f"block {self.block} must be {required}, which the kernel was compiled for": self.block == required,
            f"cluster {self.cluster} must have 1 to {device.cluster_size} CTAs and divide grid {self.grid}": (
                0 < math.prod(self.cluster) <= device.cluster_size
                and all(extent % size == 0 for extent, size in zip(self.grid, self.cluster, strict=True))
            ),
            f"{shared} bytes of shared memory must be at most {device.shared_bytes}": shared <= device.shared_bytes,
        }
        for rule, is_valid in rules.items():
            if not is_valid:
                raise InvalidLaunch(rule)
