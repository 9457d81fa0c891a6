"""The kernel suites by name."""

from collections.abc import Callable, Iterator
from functools import partial

from dsv4.bench import block, decode, dense, interfaces, linear, mla, prefill
from dsv4.bench.results import Row
from dsv4.bench.timing import Roofline

SUITES: dict[str, Callable[[Roofline], Iterator[Row]]] = {
    "decode": decode.run_suite,
    "decode-uneven": partial(decode.run_suite, cases=decode.UNEVEN),
    "decode-portable": partial(decode.run_suite, cases=decode.PORTABLE, backend="sm80"),
    "prefill": prefill.run_suite,
    "prefill-other": partial(prefill.run_suite, cases=prefill.OTHER),
    "dense": dense.run_suite,
    "dense-other": partial(dense.run_suite, cases=dense.OTHER),
    "mla": mla.run_suite,
    "mla-uneven": partial(mla.run_suite, cases=mla.UNEVEN),
    "merge": dense.run_merge_suite,
    "linear": linear.run_suite,
    "linear-other": partial(linear.run_suite, cases=linear.OTHER),
    "linear-drawn": partial(linear.run_suite, cases=linear.RANDOM),
    "linear-portable": partial(linear.run_suite, backend="sm80"),
    "linear-nvfp4": partial(linear.run_suite, activations="nvfp4"),
    "insert": block.run_insert_suite,
    "block": block.run_suite,
    "block-other": partial(block.run_suite, cases=block.OTHER),
    "interfaces": interfaces.run_suite,
}
