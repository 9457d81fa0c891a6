"""Configs, and a process group, as vLLM's worker has them when it builds a model."""

import json
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from vllm.config import get_current_vllm_config_or_none, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import set_default_torch_dtype

import dsv4

MODEL = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": 128,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "max_position_embeddings": 2048,
    "num_attention_heads": 8,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_topk": 128,
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
}


def make_config(model=None, **arguments):
    """A small DeepSeek-V4. This loads the installed plugins too, as every start of vLLM does."""
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "max_num_batched_tokens": 256, "max_num_seqs": 8}
    with TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(MODEL | (model or {})))
        return EngineArgs(model=directory, **defaults | arguments).create_engine_config()


def init_distributed(directory, rank=0, world_size=1):
    with set_current_vllm_config(make_config()):
        init_distributed_environment(world_size, rank, f"file://{directory}/ranks", rank, "gloo")
        initialize_model_parallel(world_size, 1, backend="gloo")


@contextmanager
def enter_loading_context(config):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        yield


@contextmanager
def emulate_gpu(arch):
    """Each kernel compiles only when it is launched, and may launch only if it was loaded as the model was built."""
    with dsv4.emulator.emulate(arch, sm_count=6) as emulation:
        get_kernel, emulation.loaded = emulation.kernel, set()

        def get_lazy_kernel(config):
            if torch.get_default_dtype() is torch.float32 and get_current_vllm_config_or_none():
                emulation.loaded.add(config)
            assert config in emulation.loaded, f"{config} would compile while serving"
            return lambda *args: get_kernel(config)(*args)

        emulation.kernel = get_lazy_kernel
        yield emulation
