"""The emulator's exceptions. A fault raised while a kernel runs names its PTX line, CTA and warp."""


class KernelFault(RuntimeError):
    """A kernel did something that is wrong or undefined on a GPU, or that the emulator cannot execute."""

    ptx = ""  # the text that its line numbers refer to


class Unsupported(KernelFault):
    """An instruction, modifier or descriptor mode that the emulator does not model."""


class InvalidLaunch(KernelFault):
    """A launch that the driver would reject."""


class BadAccess(KernelFault):
    """An address that is out of bounds or misaligned."""


class Deadlock(KernelFault):
    """Every remaining warp waits for an event that cannot occur."""


class Race(KernelFault):
    """Two accesses, one of them a write, that no barrier, wait or fence orders."""


class UninitialisedRead(KernelFault):
    """A result depends on shared or tensor memory that the kernel never wrote."""


class ProtocolError(KernelFault):
    """A barrier, tensor memory or a collective instruction was used in violation of its protocol."""


class BudgetExceeded(KernelFault):
    """A cluster ran more instructions than `emulate` allows."""
