"""Time one emulated decode step: 1 token, 16 heads, 256 keys. Run it twice, since the first run compiles."""

import time

import dsv4
from dsv4.reference.inputs import Generator


def main() -> None:
    generator = Generator("cpu")
    step = generator.make_decode_inputs(1, 16, 128, generator.make_cache(256), generator.make_cache(512))
    for label in ("first call", "second call", "third call"):
        with dsv4.emulator.emulate("sm_90a") as emulation:
            start = time.perf_counter()
            dsv4.sparse_attention(*step)
            print(f"{label}: {time.perf_counter() - start:.2f} s for {emulation.instructions} warp instructions")


if __name__ == "__main__":
    main()
