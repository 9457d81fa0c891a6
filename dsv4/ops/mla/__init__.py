"""Multi-head latent attention (MLA) over a paged cache."""
