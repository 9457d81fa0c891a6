import atexit
import math  # noqa: F401

import torch
import torch.distributed as dist

import dsv4

q, k, v = torch.randn(3, 1, 128, 1, 128, dtype=torch.bfloat16, device="cuda")
query_start = key_start = torch.tensor([0, 50, 128], dtype=torch.int32, device="cuda")
out_a, lse_a = their_out, their_lse = dsv4.attention(q, k, v, causal=True)
out_b, lse_b = dsv4.attention(q, v, k, causal=True)
sink = torch.zeros(1, device="cuda")

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
atexit.register(dist.destroy_process_group)
group = dist.group.WORLD
