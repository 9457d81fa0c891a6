"""Latent attention (MLA) over paged BF16 caches."""
