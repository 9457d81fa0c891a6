import pytest

from dsv4.kernels.common.smem_allocator import SmemAllocator


def test_addresses_are_aligned_and_size_excludes_the_base():
    smem = SmemAllocator(base=1024)
    assert [smem.allocate_bytes(3), smem.allocate_mbarriers(2), smem.allocate_bytes(4, 128)] == [1024, 1032, 1152]
    assert smem.size == 132


def test_rejects_an_allocation_past_the_capacity():
    smem = SmemAllocator(capacity=16)
    smem.allocate_bytes(16)
    with pytest.raises(ValueError, match="byte_count=1 at offset 16 exceeds the 16 bytes"):
        smem.allocate_bytes(1)
