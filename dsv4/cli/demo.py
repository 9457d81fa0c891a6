"""`dsv4 demo`"""

import dsv4
from dsv4.bench import decode
from dsv4.bench.timing import Roofline
from dsv4.cli.terminal import console, exit_with_error, use_gpu_or_emulator
from dsv4.numerics.errors import measure
from dsv4.reference.inputs import WINDOW, Generator


def demo() -> None:
    """Run a DeepSeek-V4-Pro decode step on generated data, and print its error, time and roofline bound."""
    with use_gpu_or_emulator() as device:
        on_gpu = device.type == "cuda"
        case = decode.Case(heads=16, top_k=1024, tokens=32 if on_gpu else 1)
        console.print(
            f"V4-Pro decode on one of 8 ranks: a batch of {case.tokens}, {case.heads} heads, "
            f"{WINDOW} window and {case.top_k} compressed keys for each token, in vLLM's FP8 pages."
        )
        generator = Generator(device)
        step = generator.make_decode_inputs(
            case.tokens, case.heads, case.top_k, generator.make_cache(1024), generator.make_cache(8192)
        )
        (out, lse), (expected, expected_lse) = dsv4.sparse_attention(*step), dsv4.reference.sparse_attention(*step)
        errors = measure(out, expected, lse, expected_lse)
        console.print(f"Error against float64: {errors}")
        if not errors.passed:
            exit_with_error("the result is outside the limits; please report this with the output of `dsv4 check`")
        if on_gpu:
            (row,) = decode.run_suite(Roofline.measure_gpu(), [case])
            times_us = {"dsv4": row.dsv4_us, "roofline": row.roofline_us, **row.baseline_us}
            times = "; ".join(f"{name} {time_us:.1f} us" for name, time_us in times_us.items())
            console.print(f"Interleaved time with a cold L2: {times}")
            for name, error in row.failures.items():
                console.print(f"{name} is installed, but failed: {error}")
        else:
            console.print("Timing needs a GPU: emulation says nothing about speed.")
