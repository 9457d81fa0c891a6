"""Prints the files of the built kernels for ARCH [OPERATION...], relative to the cache directory.

It runs as a script against the tree that is to be sent, whose dsv4 may be another commit's.
"""

import inspect
import sys
from typing import Any

import dsv4
from dsv4.runtime import cache

if __name__ == "__main__":
    arch, *operations = sys.argv[1:]
    registry: Any = inspect.getmodule(dsv4.warmup)  # The module and the function differ between commits.
    list_configs = getattr(registry, "list_configs", None) or registry.configs
    entries = [cache.get(config, arch) for config in list_configs(arch, operations)]
    for path in (
        entries[0].runtime_library,
        *(path for entry in entries for path in entry.file(".so").parent.iterdir()),
    ):
        print(path.relative_to(cache.cache_dir()))
    print("manifest.json")
