"""A transformer block with random weights, run as a server would: prefill, then decode."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import layer_norm, linear, scaled_dot_product_attention, silu

from .per_gpu import best_seconds, claim, random_tensors, report_each

# On a GPU it is about one of the 32 blocks of a model with 7 billion weights.
_GPU_WIDTH, _CPU_WIDTH = 4096, 256
_HEAD_WIDTH = 128
_CLAIM_BYTES = 2**28


class Block:
    """Attention and a gated MLP. A cache is (keys and values, sequence, head, token, width)."""

    def __init__(self, device: torch.device, width: int) -> None:
        random = random_tensors(device)
        hidden = width * 11 // 4
        shapes = ((3 * width, width), (width, width), (2 * hidden, width), (width, hidden))
        self.weights: list[torch.Tensor] = [
            random(rows, columns) * columns**-0.5 for rows, columns in shapes
        ]
        self.width, self.heads = width, width // _HEAD_WIDTH

    def new_cache(self, batch: int, tokens: int) -> torch.Tensor:
        return self.weights[0].new_zeros(2, batch, self.heads, tokens, _HEAD_WIDTH)

    def __call__(self, tokens: torch.Tensor, cache: torch.Tensor, position: int) -> torch.Tensor:
        """Takes whole prompts at position 0, or one more token of each sequence."""
        into_heads, out_of_heads, up, down = self.weights
        batch, length, _ = tokens.shape
        end = position + length
        projected = linear(layer_norm(tokens, [self.width]), into_heads)
        by_head = projected.view(batch, length, 3, self.heads, _HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        cache[:, :, :, position:end] = by_head[1:]
        keys, values = cache[:, :, :, :end]
        attended = scaled_dot_product_attention(by_head[0], keys, values, is_causal=position == 0)
        tokens = tokens + linear(attended.transpose(1, 2).flatten(2), out_of_heads)
        gate, signal = linear(layer_norm(tokens, [self.width]), up).chunk(2, dim=-1)
        return tokens + linear(silu(gate) * signal, down)


def measure(
    device: torch.device, batch: int, prompt_tokens: int, new_tokens: int
) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    block = Block(device, _GPU_WIDTH if on_gpu else _CPU_WIDTH)
    measured = serve(device, block, batch, prompt_tokens, new_tokens)
    # Asking a host for memory until it refuses would have the kernel kill something.
    return {**measured, "cache_limit_bytes": _room_left(device) if on_gpu else None}


def serve(
    device: torch.device, block: Block, batch: int, prompt_tokens: int, new_tokens: int
) -> dict[str, Any]:
    prompts = random_tensors(device)(batch, prompt_tokens, block.width)
    cache = block.new_cache(batch, prompt_tokens + new_tokens)
    last_inputs = prompts[:, -1:].contiguous()
    last_outputs = torch.empty_like(last_inputs)

    def prefill() -> None:
        for index in range(batch):  # as requests arrive: one at a time
            one = slice(index, index + 1)
            last_outputs[one] = block(prompts[one], cache[:, one], 0)[:, -1:]

    def decode() -> None:
        tokens = last_outputs
        for position in range(prompt_tokens, prompt_tokens + new_tokens):
            tokens = block(tokens, cache, position)

    prefill_rate = batch * prompt_tokens / best_seconds(device, prefill)
    steps_per_s = new_tokens / best_seconds(device, decode)
    # The prompt's last token again, now by way of the cache, must give what it gave in prefill.
    again, first = block(last_inputs, cache, prompt_tokens - 1).float(), last_outputs.float()
    errors = (again - first).square().sum(-1).sqrt() / first.square().sum(-1).sqrt()

    weights = sum(weight.numel() for weight in block.weights)
    flops_per_token = 2 * weights + 2 * prompt_tokens * block.width
    bytes_per_token = 2 * block.width * cache.element_size()
    cached_tokens = batch * (prompt_tokens + new_tokens / 2)
    bytes_per_step = weights * cache.element_size() + cached_tokens * bytes_per_token
    return {
        "prefill_tokens_per_s": prefill_rate,
        "prefill_tflops": prefill_rate * flops_per_token / 1e12,
        "decode_tokens_per_s": steps_per_s * batch,
        "decode_gbs": steps_per_s * bytes_per_step / 1e9,
        "decode_error": float(errors.max()),
        "cache_bytes_per_token": bytes_per_token,
    }


def _room_left(gpu: torch.device) -> int:
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info(gpu)
    blocks = len(claim(gpu, _CLAIM_BYTES, total // _CLAIM_BYTES))
    torch.cuda.empty_cache()
    return blocks * _CLAIM_BYTES


if __name__ == "__main__":
    # Decode launches many short kernels, and one Python could not keep several GPUs supplied.
    report_each(measure, at_once=False)
