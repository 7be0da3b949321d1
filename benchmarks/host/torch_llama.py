"""Llama in lean torch, as the peer: joined projections, a fixed cache, fused attention, and nothing else."""

import torch
import torch.nn.functional as F


class TorchLlama:
    def __init__(self, source, context):
        self.config, self.body, self.head = source.config, source.model, source.lm_head.weight
        like = {"dtype": source.dtype, "device": source.device}
        shape = (2, 1, self.config.num_key_value_heads, context, self.config.head_dim)
        self.layers = [
            (
                layer,
                torch.cat([getattr(layer.self_attn, f"{name}_proj").weight for name in "qkv"]),
                torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight]),
                *(half.clone() for half in torch.zeros(shape, **like)),
            )
            for layer in self.body.layers
        ]
        self.places = torch.arange(context, device=source.device)
        self.cos, self.sin = (each[0] for each in self.body.rotary_emb(self.head, self.places[None]))
        self.sin[:, : self.config.head_dim // 2] *= -1

    def logits(self, tokens, positions, length=None):
        """Of the last token. It attends to the first `length` of the cache, or else to all of it under a mask."""
        config, count = self.config, len(tokens)
        heads, shared, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        x, cos, sin = self.body.embed_tokens(tokens), self.cos[positions], self.sin[positions]
        mask = (self.places <= positions[:, None])[None, None] if length is None else None

        def norm(x, module):
            return F.rms_norm(x, x.shape[-1:], module.weight, config.rms_norm_eps)

        for layer, qkv, gate_up, keys, values in self.layers:
            qkv = F.linear(norm(x, layer.input_layernorm), qkv).view(1, count, -1, dim).transpose(1, 2)
            qk = qkv[:, : heads + shared]
            qk = qk * cos + qk.roll(dim // 2, -1) * sin
            keys[:, :, positions], values[:, :, positions] = qk[:, heads:], qkv[:, heads + shared :]
            k, v, is_causal = keys[:, :, :length], values[:, :, :length], length == count
            mixed = F.scaled_dot_product_attention(qk[:, :heads], k, v, mask, is_causal=is_causal, enable_gqa=True)
            x = x + F.linear(mixed.transpose(1, 2).reshape(count, -1), layer.self_attn.o_proj.weight)
            gate, up = F.linear(norm(x, layer.post_attention_layernorm), gate_up).chunk(2, -1)
            x = x + F.linear(F.silu(gate) * up, layer.mlp.down_proj.weight)
        return F.linear(norm(x[-1:], self.body.norm), self.head)[0]
