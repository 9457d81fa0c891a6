"""Runs compiled kernels on a CPU, by interpreting their PTX. See docs/emulator.md."""

from dsv4.emulator.emulation import Emulation, emulate
from dsv4.emulator.faults import (
    BadAccess,
    BudgetExceeded,
    Deadlock,
    InvalidLaunch,
    KernelFault,
    ProtocolError,
    Race,
    UninitialisedRead,
    Unsupported,
)

__all__ = [
    "BadAccess",
    "BudgetExceeded",
    "Deadlock",
    "Emulation",
    "InvalidLaunch",
    "KernelFault",
    "ProtocolError",
    "Race",
    "UninitialisedRead",
    "Unsupported",
    "emulate",
]
