import torch

import dsv4
from dsv4.formats import nvfp4

model = dsv4.Nvfp4Linear(*nvfp4.quantize(torch.randn(64, 64))).cuda()
batch = torch.randn(3, 64, dtype=torch.bfloat16, device="cuda")
