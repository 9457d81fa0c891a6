"""A call's bits must not depend on threads, neighboring kernels, the workspace's contents or the autograd mode."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from threading import Barrier, Lock
from unittest import mock

import pytest
import torch

from tests.integration.ops.stress import interference
from tests.integration.ops.stress.calls import FACTORIES, OPERATION_CYCLE, has_different_bits, make_random_call
from tests.integration.ops.stress.helpers import ErrorLog, capture_graph, launch_all, run_and_check
from tests.platforms import FULL_IF_EMULATED

HAS_GPU = torch.cuda.is_available()
CALL_COUNT = 8 if HAS_GPU else 1
"""Of each operation, in each test."""

pytestmark = [pytest.mark.parametrize("operation", FACTORIES), *FULL_IF_EMULATED]
needs_hopper = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability()[0] not in (9, 10), reason="needs sm_90 or sm_100"
)


def make_calls(operation, device, first_index):
    offset, indices = OPERATION_CYCLE.index(operation), range(first_index, first_index + CALL_COUNT)
    return [make_random_call(offset + index * len(OPERATION_CYCLE), device) for index in indices]


def pause_stream(cycles):
    """The host enqueues meanwhile, so that the following launches run back to back."""
    if HAS_GPU:
        torch.cuda._sleep(cycles)


def get_byte_view(tensor):
    """From the first element of `tensor` to its last, with the padding between its rows."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset, byte_count = tensor.storage_offset() * tensor.element_size(), span * tensor.element_size()
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), offset, (byte_count,))


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("streams", ["shared", pytest.param("separate", marks=pytest.mark.gpu)])
def test_concurrent_threads(device, frequent_thread_switches, operation, streams, thread_count=3):
    errors, barrier = ErrorLog(), Barrier(thread_count, timeout=60)
    emulator_lock = nullcontext() if HAS_GPU else Lock()
    all_calls = [make_calls(operation, device, 100 * index) for index in range(thread_count)]
    all_expected = [run_and_check(calls, errors) for calls in all_calls]
    if HAS_GPU:
        torch.cuda.synchronize()

    def count_mismatches(calls, expected):
        with torch.cuda.stream(torch.cuda.Stream()) if streams == "separate" else nullcontext():
            barrier.wait()
            with emulator_lock:
                return int(sum(has_different_bits(launch_all(calls), expected) for _ in range(CALL_COUNT)))

    with ThreadPoolExecutor(thread_count) as pool:
        assert list(pool.map(count_mismatches, all_calls, all_expected)) == [0] * thread_count
    errors.assert_passed()


@needs_hopper
def test_a_predecessor_that_triggers_before_it_writes(device, operation):
    """Each input in turn is zero until the previous kernel ends, long after it has allowed this call to start."""
    errors = ErrorLog()
    for call in make_calls(operation, device, 300):
        expected = run_and_check([call], errors)
        for index, tensor in enumerate(call.inputs):
            saved = (destination := get_byte_view(tensor)).clone()
            destination.zero_()
            interference.copy_after_pdl_trigger(destination, saved)
            errors.compare_bits(f"{call.name}, with input {index} written late", call.launch(), expected)
    errors.assert_passed()


@needs_hopper
def test_a_call_ends_after_its_predecessor(device, operation):
    """Even a call with no keys must wait, or the next call could read what the predecessor has yet to write."""
    errors, reader = ErrorLog(), make_calls("Nvfp4Linear", device, 400)[0]
    expected = run_and_check([reader], errors)
    saved = (destination := get_byte_view(reader.inputs[0])).clone()
    for call in make_calls(operation, device, 500):
        for has_keys in (True, False):
            for lengths in call.lengths:
                lengths.mul_(has_keys)
            call.launch()
            destination.zero_()
            pause_stream(1_000_000)
            interference.copy_after_pdl_trigger(destination, saved)
            call.launch()
            errors.compare_bits(f"{reader.name} after {call.name}", reader.launch(), expected)
    errors.assert_passed()


@pytest.mark.parametrize("fill_byte", [0x01, None], ids=["ones", "random"])
def test_a_dirty_workspace(device, operation, fill_byte):
    """A captured or emulated call allocates its own workspace. `run_and_check` covers bytes of 0xFF."""
    errors, calls, allocate = ErrorLog(), make_calls(operation, device, 600), torch.Tensor.new_empty
    expected = run_and_check(calls, errors)
    pattern = torch.randint(256, (4099,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8).to(device)
    if fill_byte is not None:
        pattern.fill_(fill_byte)

    def allocate_dirty(*arguments, **options):
        tensor = allocate(*arguments, **options)
        if byte_count := tensor.nbytes:
            tensor.view(-1).view(torch.uint8).copy_(pattern.repeat(math.ceil(byte_count / len(pattern)))[:byte_count])
        return tensor

    with mock.patch.object(torch.Tensor, "new_empty", allocate_dirty):
        graph, results = capture_graph(calls) if HAS_GPU else (None, launch_all(calls))
    if graph:
        graph.replay()
    errors.compare_bits(operation, results, expected)
    errors.assert_passed()


@pytest.mark.gpu
@needs_hopper
def test_occupied_sms(operation):
    """No CTA may depend on running at the same time as a CTA of another cluster."""
    errors, calls = ErrorLog(), make_calls(operation, "cuda", 700)
    expected, streams = run_and_check(calls, errors), [torch.cuda.Stream(), torch.cuda.Stream()]
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    for free_sm_count in (1, 9, sm_count // 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            interference.hold_sms(sm_count - free_sm_count)
        with torch.cuda.stream(streams[1]):
            errors.compare_bits(f"{operation} on {free_sm_count} free SMs", launch_all(calls), expected)
    torch.cuda.synchronize()
    errors.assert_passed()


@pytest.mark.gpu
def test_the_first_call_of_a_shape_inside_a_graph(operation):
    errors = ErrorLog()
    run_and_check(make_calls(operation, "cuda", 800), errors)  # Initializes cuBLAS, which cannot be captured.
    calls = make_calls(operation, "cuda", 900)
    graph, results = capture_graph(calls, warm_up=False)
    graph.replay()
    errors.compare_bits(operation, [result.clone() for result in results], run_and_check(calls, errors))
    errors.assert_passed()


def test_autograd_modes(device, operation):
    """The plan is made inside inference mode, and must also serve calls outside it."""
    errors, calls = ErrorLog(), make_calls(operation, device, 1000)
    modes = {
        "inference mode": torch.inference_mode,
        "no_grad": torch.no_grad,
        "BF16 autocast": partial(torch.autocast, device, torch.bfloat16),
        "FP16 autocast": partial(torch.autocast, device, torch.float16),
    }
    results = {}
    for name, make_context in modes.items():
        with make_context():
            results[name] = [result.clone() for result in launch_all(calls)]
    expected = run_and_check(calls, errors)
    assert not any(result.is_inference() for result in launch_all(calls))
    for name, mode_results in results.items():
        assert [result.dtype for result in mode_results] == [result.dtype for result in expected], name
        errors.compare_bits(f"{operation} in {name}", mode_results, expected)
    errors.assert_passed()
