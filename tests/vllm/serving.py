"""A model, its caches and its metadata, all made by vLLM's own code, and batches as its runner makes them."""

from itertools import accumulate
from typing import NamedTuple

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.engine.core import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.gpu import attn_utils

import dsv4
from tests.vllm import engine

CPU = torch.device("cpu")
REQUESTS, BLOCKS = 8, 400


class Request(NamedTuple):
    context: int
    new: int

    @property
    def positions(self):
        return range(self.context, self.context + self.new)


class Server:
    """Unused cache memory holds NaNs. Each request's rows are known by position, and lie in shuffled pages."""

    def __init__(self, model=None, **arguments):
        torch.manual_seed(0)
        self.config = engine.make_config(model, block_size=256, num_gpu_blocks_override=BLOCKS, **arguments)
        with engine.enter_loading_context(self.config):
            self.model = initialize_model(self.config)
        self.layers = [layer.attn for layer in self.model.model.layers]
        self.positions = torch.full((256,), 777)
        self.sinks = torch.randn(len(self.layers), self.layers[0].n_heads) * 3
        self.model.model.load_weights((f"layers.{i}.attn.attn_sink", sink) for i, sink in enumerate(self.sinks))

    def allocate_caches(self):
        config = self.config
        with engine.enter_loading_context(config):
            layers = [attn_utils.get_kv_cache_layer_configs(config)]
            context = config.compilation_config.static_forward_context
            layouts = get_supported_kv_cache_layouts([context[name].get_attn_backend() for name in layers[0]])
            resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], layers[0].values())
            _, (self.caches,) = plan_kv_cache(config, layers, [1 << 30], get_global_kv_cache_groups(config, layers))
            # The indexer's and the compressors' builders need a GPU.
            attention_names = {name for layer in self.layers for name in (layer.prefix, layer.swa_cache_layer.prefix)}
            self.groups, _, sizes = attn_utils.init_attn_backend(
                self.caches, config, CPU, no_attn_metadata_layer_names=set(layers[0]) - attention_names
            )
            attn_utils.init_kv_cache(
                context, self.caches, CPU, sizes, config, allocate=lambda size: torch.full((size,), 255).byte()
            )
        self.block_sizes, self.tables, self.rows = sizes, [], {}
        free_blocks = iter((torch.randperm(BLOCKS - 1) + 1).int())
        self._new_block = lambda: next(free_blocks)
        for size in sizes:
            self.tables.append(torch.zeros(REQUESTS, config.model_config.max_model_len // size, dtype=torch.int32))
        self.slots = torch.zeros(len(sizes), 256, dtype=torch.int64)
        return self

    def get_slots(self, name, request, entries, ratio=1):
        group = next(i for i, group in enumerate(self.caches.kv_cache_groups) if name in group.layer_names)
        page, table = self.block_sizes[group] // ratio, self.tables[group][request]
        for block in (entries // page).unique():
            table[block] = table[block] or self._new_block()
        return table[entries // page].long() * page + entries % page

    def fill_caches(self, requests):
        """Write the rows that these requests' steps read."""
        for layer in self.layers:
            caches = [(layer.swa_cache_layer, 1), (layer, layer.compress_ratio)]
            for cache_layer, ratio in caches[: 1 + (layer.compress_ratio > 1)]:
                for request_idx, request in enumerate(requests):
                    entries = torch.arange(request.positions.stop // ratio)
                    rows = torch.randn(len(entries), 512)
                    self.rows[cache_layer.prefix, request_idx] = dsv4.V4Cache.from_rows(rows)
                    is_cached = entries >= (request.context - 128 if ratio == 1 else 0)
                    slots = self.get_slots(cache_layer.prefix, request_idx, entries[is_cached], ratio)
                    dsv4.V4Cache(cache_layer.kv_cache).write(slots, rows[is_cached])

    def build_metadata(self, requests, padding=0, **options):
        """`padding` tokens and as many requests follow, as in a full CUDA graph. Their positions are stale."""
        starts = [0, *accumulate(request.new for request in requests)]
        tokens, starts = starts[-1], torch.tensor(starts + starts[-1:] * padding, dtype=torch.int32)
        lengths = torch.tensor([request.positions.stop for request in requests] + [0] * padding, dtype=torch.int32)
        self.positions[:tokens] = torch.tensor([p for request in requests for p in request.positions])
        self.slots.fill_(-1)
        for slots, group, builders in zip(self.slots, self.caches.kv_cache_groups, self.groups, strict=True):
            if any(builder.metadata_builders for builder in builders):
                request_slots = (
                    self.get_slots(group.layer_names[0], i, torch.tensor(r.positions)) for i, r in enumerate(requests)
                )
                slots[:tokens] = torch.cat(list(request_slots))
        return attn_utils.build_attn_metadata(
            self.groups,
            num_reqs=len(lengths),
            num_tokens=tokens + padding,
            query_start_loc_gpu=starts,
            query_start_loc_cpu=starts,
            max_query_len=max(request.new for request in requests),
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            block_tables=[table[: len(lengths)] for table in self.tables],
            slot_mappings=self.slots[:, : tokens + padding],
            kv_cache_config=self.caches,
            positions=self.positions,
            **{"max_seq_len": int(lengths.max())} | options,
        )

    def select_topk(self, requests):
        """Mock the indexer. The rows of padding tokens keep stale entries."""
        topk_indices = self.layers[1].topk_indices_buffer.fill_(1)
        for row, position in zip(topk_indices, (p for request in requests for p in request.positions), strict=False):
            entries = torch.randperm((position + 1) // 4)[: len(row)]
            row.fill_(-1)[: len(entries)] = entries

    def run_attention(self, layer, q, metadata):
        out = torch.full_like(q, torch.nan)
        with set_forward_context(metadata, self.config), torch.inference_mode():
            layer.forward_mqa(q, None, self.positions[: len(q)], out)
        return out

    def compute_expected(self, layer, q, requests, sink=None):
        """Index the rows by position, as the model defines them, without block tables, slots or metadata."""
        tokens = [
            (request_idx, position) for request_idx, request in enumerate(requests) for position in request.positions
        ]
        sink, outs = self.sinks[self.layers.index(layer)] if sink is None else sink, []
        for token, (request_idx, position) in enumerate(tokens):
            lists = {layer.swa_cache_layer.prefix: torch.arange(max(position - 127, 0), position + 1)}
            if layer.compress_ratio == 4:
                lists[layer.prefix] = layer.topk_indices_buffer[token]
            elif layer.compress_ratio == 128:
                lists[layer.prefix] = torch.arange((position + 1) // 128)
            keys = [dsv4.Keys(self.rows[name, request_idx], entries[None].int()) for name, entries in lists.items()]
            outs.append(dsv4.reference.sparse_attention(q[token : token + 1], keys, sink)[0])
        return torch.cat(outs)
