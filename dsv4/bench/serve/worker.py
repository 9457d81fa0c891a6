"""What runs inside vLLM's worker processes. vLLM imports this module for `worker_extension_cls`."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import wrapt
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from dsv4.bench.serve.breakdown import KernelEvent, attribute_gpu_time
from dsv4.bench.serve.model import LOAD_FORMAT, fill_weights

# Many of vLLM's Triton kernels are methods named `kernel`. The profile needs their classes' names.
triton.JITFunction.repr = lambda self, _: "".join(c if c.isalnum() else "_" for c in self.fn.__qualname__)


@register_model_loader(LOAD_FORMAT)
class SeededLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        config = model_config.hf_config
        fill_weights(model, config.num_hidden_layers, config.n_routed_experts)


class WorkerExtension:
    """Methods that vLLM adds to its worker, for `collective_rpc`."""

    model_runner: Any

    def dsv4_describe_worker(self) -> dict[str, Any]:
        """Return the GPU's name, and the phases of attention that dsv4 serves, each with its token limit or None."""
        layers = [module for module in self.model_runner.get_model().modules() if hasattr(module, "forward_mqa")]
        limits = {phase: getattr(layers[0], f"max_{phase}_tokens", 0) for phase in ("decode", "prefill") if layers}
        served = {phase: None if limit == math.inf else limit for phase, limit in limits.items() if limit}
        return {"gpu": torch.cuda.get_device_name(), "served": served}

    def dsv4_count_graph_replays(self) -> dict[str, int]:
        """Return how many steps of the model have replayed each kind of CUDA graph since the first call."""
        if not hasattr(self, "_dsv4_replays"):
            self._dsv4_replays = Counter(full=0, piecewise=0)
            for kind, method in (("full", "run_fullgraph"), ("piecewise", "run_pw_graph")):
                count_call = partial(_count_call, self._dsv4_replays, kind)
                wrapt.wrap_function_wrapper(self.model_runner.cudagraph_manager, method, count_call)
        return dict(self._dsv4_replays)

    def dsv4_start_profile(self) -> None:
        torch.cuda.synchronize()
        self._dsv4_profiler: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._dsv4_profiler.start()

    def dsv4_stop_profile(self) -> dict[str, float]:
        """Return the GPU microseconds of each kernel name."""
        torch.cuda.synchronize()
        self._dsv4_profiler.stop()
        return attribute_gpu_time(
            KernelEvent(event.start_ns(), event.end_ns(), event.device_resource_id(), event.name())
            for event in self._dsv4_profiler.profiler.kineto_results.events()
            if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
        )

    def dsv4_inject_off_by_one(self) -> None:
        """Make the plugin drop each token's last compressed key from now on."""
        wrapt.wrap_function_wrapper(
            "dsv4.integrations.vllm.metadata", "Dsv4PartialMetadataBuilder.build", _build_with_off_by_one
        )


def _count_call(counts: Counter[str], key: str, function: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    counts[key] += 1
    return function(*args, **kwargs)


def _build_with_off_by_one(build: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    metadata = build(*args, **kwargs)
    metadata.visible_entries.sub_(1).clamp_(min=0)
    return metadata
