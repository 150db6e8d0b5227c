"""Gives transformers' Mamba and Qwen3-Next a compiled scan, where they would otherwise fall back to PyTorch.

    pip install transformers
    python examples/in_transformers.py

The weights are random, so nothing is downloaded. The names that are replaced are those of transformers 5.27.
"""

import contextlib
from unittest import mock

import torch
import transformers
from transformers.models.mamba import modeling_mamba
from transformers.models.qwen3_next import modeling_qwen3_next

from fusedrnn import functional


def selective_scan(*args, use_mambapy=False, use_associative_scan=False, **options):
    return functional.selective_scan(*args, **options)  # those two only choose among transformers' own scans


def gated_delta_rule(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **others):
    if others.get("cu_seqlens") is not None:
        raise NotImplementedError("pass packed sequences to gated_delta_rule as `reset`")
    options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    return functional.gated_delta_rule(q, k, v, g, beta, initial_state=initial_state, **options)


@contextlib.contextmanager
def compiled_scans():
    with (
        mock.patch.object(modeling_mamba, "mamba_selective_scan", selective_scan),
        mock.patch.object(modeling_qwen3_next, "torch_chunk_gated_delta_rule", gated_delta_rule),
    ):
        yield


def small_models():
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2}
    mamba = transformers.MambaConfig(**sizes)
    qwen = transformers.Qwen3NextConfig(
        **sizes,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        head_dim=16,
        intermediate_size=32,
        mlp_only_layers=[0, 1],
    )
    return transformers.MambaForCausalLM(mamba), transformers.Qwen3NextForCausalLM(qwen)


if __name__ == "__main__":
    tokens = torch.randint(100, (2, 40))
    for model in small_models():
        theirs = model(tokens, labels=tokens).loss
        with compiled_scans():
            ours = model(tokens, labels=tokens).loss
        ours.backward()
        print(f"{type(model).__name__}: loss {theirs.item():.6f}, and {ours.item():.6f} with fusedrnn")
