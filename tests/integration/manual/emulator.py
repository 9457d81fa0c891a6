import cutlass.cute as cute
import torch
from cutlass.cute.runtime import from_dlpack  # noqa: F401


@cute.kernel
def copy(source: cute.Tensor, target: cute.Tensor):
    target[cute.arch.thread_idx()[0]] = source[cute.arch.thread_idx()[0]]


@cute.jit
def my_function(source: cute.Tensor, target: cute.Tensor):
    copy(source, target).launch(grid=(1, 1, 1), block=(32, 1, 1))


a, b = torch.arange(32.0), torch.zeros(32)
