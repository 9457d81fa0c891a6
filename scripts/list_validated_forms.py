"""Rewrite dsv4/emulator/validated_forms.json by running third-party Blackwell kernels in the emulator.

Run from the repository root, with the packages that docs/emulator.md names: python -m scripts.list_validated_forms
"""

import json
from pathlib import Path

from tests.integration.emulator.mutations import TOLERANCE
from tests.integration.emulator.third_party_kernels import BLACKWELL, measure_kernel


def main() -> None:
    first_kernel: dict[str, str] = {}
    for name in BLACKWELL:
        error, forms = measure_kernel(name)
        print(f"{name}: worst row's error {error:.1e}", flush=True)
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} gives a wrong result, so it validates no form")
        first_kernel = dict.fromkeys(forms, name) | first_kernel
    Path("dsv4/emulator/validated_forms.json").write_text(json.dumps(first_kernel, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
