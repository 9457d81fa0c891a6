"""GPU architecture names, the backends that run on each, and compilation targets."""

import re
from dataclasses import dataclass

ARCH_OF_CAPABILITY = {
    (8, 0): "sm_80",
    (8, 6): "sm_86",
    (8, 9): "sm_89",
    (9, 0): "sm_90a",
    (10, 0): "sm_100a",
    (10, 3): "sm_103a",
    (12, 0): "sm_120",
    (12, 1): "sm_121",
}
PRE_HOPPER_ARCHS = ("sm_80", "sm_86", "sm_89")
"""The architectures before Hopper, which lack programmatic dependent launch and the sm_90 instructions."""

BACKENDS = ("sm90", "sm100", "sm80")
"""The values of a `backend` argument: wgmma (Hopper), tcgen05 (Blackwell) and mma.sync (every architecture)."""
BACKENDS_BY_ARCH: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(ARCH_OF_CAPABILITY.values(), ("sm80",)),
    "sm_90a": ("sm90", "sm80"),
    "sm_100a": ("sm100", "sm80"),
    "sm_103a": ("sm100", "sm80"),
}
"""The backends that run on each supported architecture, fastest first."""


class UnsupportedGpuError(RuntimeError):
    """The operation has no kernel for this GPU."""


@dataclass(frozen=True)
class Target:
    """The GPU properties that kernel selection may depend on."""

    arch: str
    sm_count: int


def get_arch(capability: tuple[int, int]) -> str:
    """The compiler's name for a compute capability, such as "sm_90a" for (9, 0)."""
    return ARCH_OF_CAPABILITY.get(capability, "sm_{}{}".format(*capability))


def get_native_backend(arch: str) -> str | None:
    """The fastest backend of `arch`, or None if `arch` is unsupported."""
    return BACKENDS_BY_ARCH[arch][0] if arch in BACKENDS_BY_ARCH else None


def list_archs(*backends: str) -> list[str]:
    """The architectures on which at least one of `backends` runs."""
    return [arch for arch, arch_backends in BACKENDS_BY_ARCH.items() if set(backends) & set(arch_backends)]


def check_backend_name(backend: str | None) -> None:
    """Raise ValueError unless `backend` is None or in `BACKENDS`."""
    if backend not in (None, *BACKENDS):
        raise ValueError(f"backend is {backend!r}, but must be None or one of {', '.join(map(repr, BACKENDS))}")


def parse_arch(name: str) -> str:
    """The compiler's name for an architecture spelled as "sm_90a", "SM_90", "sm90", "90" or "9.0", for example."""
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])[af]?", str(name).strip().lower())
    if match is None:
        raise ValueError(f"arch is {name!r}, but must be a GPU architecture such as sm_90a, sm_100 or 90")
    return get_arch((int(match[1]), int(match[2])))
