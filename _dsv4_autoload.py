"""The hook that `import torch` calls, so that DSV4_EMULATE also covers scripts that use CUDA before importing dsv4.

It is outside the package so that programs without DSV4_EMULATE do not import dsv4.
"""

import importlib
import os
import sys


def autoload() -> None:
    if os.environ.get("DSV4_EMULATE"):
        try:
            importlib.import_module("dsv4")
        except ValueError as error:  # an invalid DSV4_EMULATE must not break torch; `import dsv4` raises it again
            print(f"dsv4: error: {error}. Emulation is off, and `import dsv4` will fail.", file=sys.stderr)
