"""The interface between an operation and the runtime."""

from typing import Protocol


class KernelConfig(Protocol):
    """A frozen dataclass that determines one compiled kernel. Its `repr` is part of the cache key."""

    def __hash__(self) -> int: ...

    @property
    def module(self) -> str:
        """The name of the device module, which is imported only for compilation.

        It defines `build(config)`, which returns a `cute.jit` callable and the fake arguments to compile it with.
        The runtime appends the stream, so the callable takes one as its last parameter and callers never pass it.
        """
