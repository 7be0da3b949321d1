"""A Llama model whose every operation is a kernel of `operations`. Torch only holds the memory."""

from typing import NamedTuple

import operations
import torch
from weights import Matrix, stored_as


class Tiles(NamedTuple):
    narrow: str  # the type of GEMMs' tiles and of the cache, unless the weights are float32
    has_matvec: bool  # whether one token takes a kernel of its own
    linear: tuple[int, int, int]
    attention: tuple[int, int]
    decoding: tuple[int, int]


TILES = {
    "cpu": Tiles("float32", False, (256, 96, 192), (96, 64), (16, 64)),
    "cuda": Tiles("bfloat16", True, (64, 64, 64), (64, 64), (16, 128)),
}


class Layer(NamedTuple):
    attention_gain: torch.Tensor
    qkv: Matrix
    out: Matrix
    mlp_gain: torch.Tensor
    gate_up: Matrix
    down: Matrix
    keys: torch.Tensor
    values: torch.Tensor


def check_supported(config, context):
    features = [name for name in ("attention_bias", "mlp_bias") if getattr(config, name, False)]
    if config.model_type != "llama" or config.hidden_act != "silu" or features:
        found = ", ".join([config.model_type, getattr(config, "hidden_act", "?"), *features])
        raise ValueError(f"this example runs llama models with silu and no biases, and this one has: {found}")
    if not 0 < context <= config.max_position_embeddings:
        raise ValueError(f"the context must be from 1 to this model's {config.max_position_embeddings}, not {context}")


class Llama:
    """One conversation with the model that `source`, a `transformers.LlamaForCausalLM`, holds."""

    def __init__(self, source, stored="float32", device="cpu", context=2048):
        config, body, self.device = source.config, source.model, torch.device(device)
        check_supported(config, context)
        self.context, self.heads, self.epsilon = context, config.num_attention_heads, config.rms_norm_eps
        self.tiles = TILES[self.device.type]
        self.dtype = "float32" if stored == "float32" else self.tiles.narrow

        def here(tensor):
            return tensor.detach().to(self.device)

        def matrix(*parts, stored=stored, join=torch.cat):
            return stored_as(stored, join([here(part.weight) for part in parts]))

        def layer(block):
            attention, mlp, cache = block.self_attn, block.mlp, (config.num_key_value_heads, context, config.head_dim)
            return Layer(
                here(block.input_layernorm.weight).float(),
                matrix(attention.q_proj, attention.k_proj, attention.v_proj),
                matrix(attention.o_proj),
                here(block.post_attention_layernorm.weight).float(),
                matrix(mlp.gate_proj, mlp.up_proj, join=lambda both: torch.stack(both, 1).flatten(0, 1)),
                matrix(mlp.down_proj),
                *(torch.zeros(cache, dtype=getattr(torch, self.dtype), device=self.device) for _ in "kv"),
            )

        self.layers, self.gain = [layer(block) for block in body.layers], here(body.norm.weight).float()
        ends = "int8" if stored == "int4" else stored  # four bits here would cost a small model its sense
        self.embedding = matrix(body.embed_tokens, stored=ends)
        is_tied = source.lm_head.weight is body.embed_tokens.weight
        self.head = self.embedding if is_tied else matrix(source.lm_head, stored=ends)
        positions = torch.arange(context, device=source.device)[None]
        cosines, sines = (each[0] for each in body.rotary_emb(positions.float(), positions))
        sines[:, : config.head_dim // 2] *= -1
        self.angles = here(torch.stack([cosines, sines], 1))
        #: On the device: the number of tokens in the cache, and the token that the model would say next.
        self.start, self.token = (torch.zeros(1, dtype=torch.int32, device=self.device) for _ in range(2))
        self.length, self.graph, self.logits = 0, None, None

    def reset(self, length=0):
        """Forget all but the first `length` tokens."""
        self.length = length
        self.start.fill_(length)

    def _project(self, x, gain, matrix, residual=None, is_gated=False):
        values, scales, stored = matrix
        if len(x) == 1 and self.tiles.has_matvec:
            columns = min(2048, 1 << (x.shape[1] - 1).bit_length())
            tile = 4 if x.shape[1] < 4096 else 2, columns, max(columns // 8, 32)  # eight neighbours for each thread
            return operations.matvec(x, gain, values, scales, residual, stored, is_gated, self.epsilon, tile)
        x = x if gain is None else operations.rms_norm(x, gain, self.epsilon)
        return operations.linear(x, values, scales, residual, stored, is_gated, self.dtype, self.tiles.linear)

    def _forward(self, tokens):
        x = operations.embed(tokens, *self.embedding)
        tile = self.tiles.decoding if len(tokens) == 1 else self.tiles.attention
        for layer in self.layers:
            qkv = self._project(x, layer.attention_gain, layer.qkv)
            q = operations.rotate(qkv, self.angles, self.start, layer.keys, layer.values, self.heads)
            mixed = operations.attend(q, layer.keys, layer.values, self.start, self.heads, tile)
            x = self._project(mixed, None, layer.out, residual=x)
            hidden = self._project(x, layer.mlp_gain, layer.gate_up, is_gated=True)
            x = self._project(hidden, None, layer.down, residual=x)
        logits = self._project(x[-1:], self.gain, self.head)
        operations.choose(logits, self.token, self.start, len(tokens))
        return logits[0]

    def _make_room(self, count):
        if not 0 < count <= self.context - self.length:
            raise ValueError(f"cannot add {count} tokens to {self.length}, in a context of {self.context}")
        self.length += count

    def read(self, tokens):
        """Add a list of tokens to the conversation. Returns the logits of the next one, and puts it in `token`."""
        if unknown := [token for token in tokens if not 0 <= token < len(self.embedding.values)]:
            raise ValueError(f"the model has no token {unknown[0]}")
        self._make_room(len(tokens))
        return self._forward(torch.tensor(tokens, dtype=torch.int32, device=self.device))

    def decode(self):
        """As `read` of `token`. On a GPU it is one CUDA graph, and the next call overwrites the logits."""
        self._make_room(1)
        if self.graph is not None:
            self.graph.replay()
            return self.logits
        logits = self._forward(self.token)
        if self.device.type == "cuda":  # the kernels are compiled now, and a capture runs none of them
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self._forward(self.token)
        return logits
