"""Arguments for `rope_and_insert`."""

import dsv4
from dsv4.reference.inputs import Generator


def make_poisoned_cache(device, slots=40, page_size=4):
    cache = dsv4.V4Cache.empty(slots, page_size, device)
    cache.pages._base.fill_(0xFF)
    return cache


def make_arguments(device, tokens=5, heads=3, page_size=4):
    generator = Generator(device)
    return {
        "q": generator.make_queries(tokens, heads),
        "kv": generator.make_rows(tokens),
        "cache": make_poisoned_cache(device, 2 * tokens + 3, page_size),
        "slots": generator.sample_normal(2 * tokens).argsort()[:tokens],
        "positions": generator.sample_integers(3000, tokens).long(),
        "cos_sin": dsv4.Rope.v4(compressed=True).table(3000, device),
    }
