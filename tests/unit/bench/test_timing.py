"""The timing method, on a simulated GPU whose kernels overlap with copies of themselves."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from dsv4.bench import timing
from dsv4.bench.comparison import Baseline, measure_case


class SimulatedGpu:
    def __init__(self):
        self.clock_us, self.previous_kernel, self.captured, self.log = 0.0, None, None, []

    def launch_kernel(self, name, duration_us, overlap_us=0, value=1.0):
        if self.captured is not None:
            self.captured.append(partial(self.launch_kernel, name, duration_us, overlap_us))
        else:
            self.clock_us += duration_us - overlap_us * (self.previous_kernel == name)
            self.previous_kernel = name
            self.log.append(name)
        return torch.full((1, 4), value)

    @contextmanager
    def capture_graph(self, graph):
        self.captured = launches = []
        yield
        self.captured, graph.replay = None, lambda: [launch() for launch in launches]

    def make_event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "time_us", self.clock_us)
        event.elapsed_time = lambda end: (end.time_us - event.time_us) / 1e3
        return event


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    buffer = SimpleNamespace(
        add_=lambda _: gpu.launch_kernel("spacer", 1.25), sum=partial(gpu.launch_kernel, "flush", 70)
    )
    cuda = SimpleNamespace(CUDAGraph=SimpleNamespace, graph=gpu.capture_graph, Event=gpu.make_event)
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda, zeros=lambda *_, device: buffer))
    for name in ("_make_l2_flush", "_prepare_spacer"):
        monkeypatch.setattr(timing, name, getattr(timing, name).__wrapped__)
    return gpu


def test_overlap_with_itself_counts_for_neither_side(gpu):
    calls = [partial(gpu.launch_kernel, "dsv4", 6, 2)] * 4
    baseline = Baseline(lambda: [partial(gpu.launch_kernel, "baseline", 12, 1)] * 4)
    row = measure_case({}, calls, {"baseline": baseline}, 1)
    assert (row.dsv4_us, row.baseline_us["baseline"], row.speedup) == pytest.approx((6, 12, 2))
    assert gpu.log[-9:] == ["flush", *["spacer", "baseline"] * 4]
    assert timing.measure_graph_us(calls) == pytest.approx(4.5)


def test_failed_and_secondary_baselines_stay_out_of_the_speedup(gpu):
    def make_calls(duration_us, value=1.0):
        return [partial(gpu.launch_kernel, "baseline", duration_us, value=value)]

    baselines = {
        "broken": Baseline(partial(__import__, "absent_module")),
        "wrong": Baseline(partial(make_calls, 1, 1.1)),
        "nan": Baseline(partial(make_calls, 1, torch.nan)),
        "secondary": Baseline(partial(make_calls, 2), is_secondary=True),
        "working": Baseline(partial(make_calls, 10), added_us=2),
    }
    row = measure_case({}, make_calls(4), baselines, 1)
    assert row.speedup == pytest.approx(3) and row.secondary_us == pytest.approx({"secondary": 2})
    assert list(row.failures) == ["broken", "wrong", "nan"]
    assert "absent_module" in row.failures["broken"] and "row error of 9.1e-02" in row.failures["wrong"]
