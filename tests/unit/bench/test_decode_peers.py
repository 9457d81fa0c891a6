"""The benchmark's adapters, against mocks that compute what each baseline documents."""

import sys
from types import SimpleNamespace

import pytest
import torch

import dsv4
from dsv4.bench import decode_peers
from dsv4.formats.latent_cache import Bf16Cache
from dsv4.reference.inputs import Generator

VLLM_BUILD = "vllm.third_party.flashmla.flash_mla_interface"


@pytest.fixture
def install(monkeypatch):
    def install_modules(capability, **modules):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        for name in (VLLM_BUILD, "flash_mla", "flashinfer", "flashinfer.decode"):
            monkeypatch.setitem(sys.modules, name, modules.get(name))

    return install_modules


def run_flashinfer_decode(query, swa_kv_cache, compressed_kv_cache, sparse_indices, sparse_topk_lens, seq_lens, **rest):
    assert query.shape[2] in (8, 16, 32, 64, 128) and sparse_topk_lens.dtype == torch.int32
    keys = [
        dsv4.Keys(Bf16Cache(swa_kv_cache), sparse_indices[:, :128], seq_lens),
        dsv4.Keys(Bf16Cache(compressed_kv_cache), sparse_indices[:, 128:], sparse_topk_lens - 128),
    ]
    return dsv4.reference.sparse_attention(query[:, 0], keys, rest["sinks"], rest["bmm1_scale"])[0][:, None]


@pytest.mark.parametrize("top_k", [0, 64])
def test_flashinfer_gets_the_same_problem_on_blackwell(install, top_k):
    modules = {"flashinfer.decode": SimpleNamespace(trtllm_batch_decode_sparse_mla_dsv4=run_flashinfer_decode)}
    modules["flashinfer"] = SimpleNamespace()
    install((9, 0), **modules)
    assert not decode_peers.find_adapters()
    install((10, 0), **modules)
    generator = Generator("cpu")
    step = generator.make_decode_inputs(
        3, 24, top_k, generator.make_cache(256), generator.make_cache(256, page_size=2), ragged=True
    )
    (call,) = decode_peers.find_adapters()["FlashInfer BF16"]([step])
    torch.testing.assert_close(call(), dsv4.reference.sparse_attention(*step)[0])


def test_vllms_flashmla_comes_first_and_only_on_its_gpus(install):
    builds = {VLLM_BUILD: SimpleNamespace(build="vLLM"), "flash_mla": SimpleNamespace(build="upstream")}
    install((9, 0), **builds)
    assert decode_peers.has_flash_mla() and decode_peers.load_flash_mla().build == "vLLM"
    install((12, 0), **builds)
    assert not decode_peers.has_flash_mla()


def test_a_broken_installation_counts_as_installed(install, monkeypatch, tmp_path):
    install((9, 0))
    monkeypatch.setattr(decode_peers, "FLASH_MLA_MODULES", ["absent_package.interface"])
    assert not decode_peers.find_adapters()
    (tmp_path / "broken_package.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(decode_peers, "FLASH_MLA_MODULES", ["broken_package.interface"])
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        decode_peers.find_adapters()["FlashMLA"]([])
