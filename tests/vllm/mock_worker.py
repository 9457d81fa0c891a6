"""A worker that computes nothing, so that vLLM's real engine, scheduler and prefix cache run on a CPU."""

import numpy
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.engine import core
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from tests.vllm import engine

# A collected engine would destroy the process group that all tests share.
core.cleanup_dist_env_and_memory = lambda: None


class MockWorker(WorkerBase):
    """Samples each request's forced tokens, or else token 0, with a logprob of minus the token."""

    def load_model(self):
        self.requests, self.steps = {}, []
        with engine.enter_loading_context(self.vllm_config):
            self.model = initialize_model(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        with engine.enter_loading_context(self.vllm_config):
            return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def get_supported_kv_cache_layouts(self):
        layers = self.vllm_config.compilation_config.static_forward_context
        backends = [layers[name].get_attn_backend() for name in self.get_kv_cache_layer_configs()]
        return [layout.name for layout in get_supported_kv_cache_layouts(backends)]

    def determine_available_memory(self):
        return 1 << 31

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def skip_call(self, *_):
        pass

    init_device = initialize_from_config = set_kv_cache_layout = reset_mm_cache = skip_call

    def get_steps(self):
        """The token count of each request in each step."""
        return self.steps

    def execute_model(self, step):
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            self.requests[request.req_id], computed[request.req_id] = request, request.num_computed_tokens
        sampled = []
        for request_id, token_count in step.num_scheduled_tokens.items():
            request = self.requests[request_id]
            index = computed[request_id] + token_count - len(request.prompt_token_ids)
            forced = request.sampling_params.trace_decode_token_ids
            sampled.append([] if index < 0 else [forced[index] if forced else 0])
        self.steps.append(list(step.num_scheduled_tokens.values()))
        tokens = numpy.array([ids or [0] for ids in sampled], dtype=int).reshape(-1, 1)
        logprobs = LogprobsLists(tokens, -tokens.astype(float), numpy.ones(len(tokens), dtype=int))
        self.output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled, logprobs)
        return None if sampled else self.output

    def sample_tokens(self, _):
        return self.output
