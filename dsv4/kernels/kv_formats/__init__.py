"""The descriptors of the KV cache formats, and the device code that reads them."""
