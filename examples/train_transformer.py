"""A small transformer whose attention and norms have only forward kernels: on a GPU if there is one.

The attention caps its scores softly, and subtracts a learnt slope times the distance from each. `differentiable`
derives both backward kernels. The same model is then trained with torch's operations, and the losses are compared.
"""

import torch
import torch.nn.functional as F

import tilecore
import tilecore.language as T
from tilecore_autodiff import differentiable

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32  # of the attention's inputs
CAP, EPSILON, TILE = 10.0, 1e-6, 64


@differentiable
@tilecore.jit
def attention(Q, K, V, Slopes):
    batch, heads, length, dim = T.const("batch, heads, length, dim")
    Q: T.Tensor((batch, heads, length, dim), Q.dtype)
    K: T.Tensor((batch, heads, length, dim), K.dtype)
    V: T.Tensor((batch, heads, length, dim), V.dtype)
    Slopes: T.Tensor((heads,), "float32")
    Out = T.empty((batch, heads, length, dim), Q.dtype)
    with T.Kernel(T.ceildiv(length, TILE), heads, batch) as (block, h, n):
        queries = slice(block * TILE, (block + 1) * TILE)
        peak, mass, mixed = T.full(TILE, -T.infinity("float32")), T.zeros(TILE), T.zeros((TILE, dim))
        for step in T.Pipelined(block + 1, num_stages=2):
            keys = slice(step * TILE, (step + 1) * TILE)
            distance = (block - step) * TILE + T.arange(TILE)[:, None] - T.arange(TILE)
            capped = CAP * T.tanh(Q[n, h, queries, :] @ K[n, h, keys, :].T * (dim**-0.5 / CAP))
            scores = T.if_then_else(distance >= 0, capped - Slopes[h] * distance, -T.infinity("float32"))
            new_peak = T.max(peak, scores.max(1))
            weights, decay = T.exp(scores - new_peak[:, None]), T.exp(peak - new_peak)
            mass[:] = mass * decay + weights.sum(1)
            mixed *= decay[:, None]
            mixed += weights.astype(V.dtype) @ V[n, h, keys, :]
            peak[:] = new_peak
        Out[n, h, queries, :] = mixed / mass[:, None]
    return Out


@differentiable
@tilecore.jit
def rms_norm(X, W):
    rows, width = T.dynamic("rows"), T.const("width")
    X: T.Tensor((rows, width), "float32")
    W: T.Tensor((width,), "float32")
    Y = T.empty((rows, width), "float32")
    with T.Kernel(T.ceildiv(rows, 8)) as block:
        x = +X[block * 8 : (block + 1) * 8, :]
        Y[block * 8 : (block + 1) * 8, :] = x * T.rsqrt((x * x).mean(1, keepdim=True) + EPSILON) * W
    return Y


def torch_attention(q, k, v, slopes):
    places = torch.arange(q.shape[2], device=q.device)
    distance = places[:, None] - places
    capped = CAP * torch.tanh(q.float() @ k.float().mT * (q.shape[3] ** -0.5 / CAP))
    scores = (capped - slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def torch_rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, EPSILON)


class Layer(torch.nn.Module):
    def __init__(self, width, heads, attend, norm):
        super().__init__()
        self.heads, self.attend, self.norm = heads, attend, norm
        self.gains = torch.nn.Parameter(torch.ones(2, width))
        self.slopes = torch.nn.Parameter(torch.linspace(0.1, 1, heads))
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.up, self.down = torch.nn.Linear(width, 2 * width), torch.nn.Linear(2 * width, width)

    def normed(self, x, which):
        return self.norm(x.flatten(0, 1), self.gains[which]).view(x.shape)

    def forward(self, x):
        qkv = self.qkv(self.normed(x, 0)).to(DTYPE).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(*qkv.contiguous(), self.slopes)
        x = x + self.out(mixed.transpose(1, 2).flatten(2).float())
        return x + self.down(F.gelu(self.up(self.normed(x, 1))))


def train(attend, norm, steps, batch=8, length=128, width=64, heads=2, vocabulary=16):
    """Learn to say the token before the last. Returns the loss at each step."""
    torch.manual_seed(0)
    layers = [Layer(width, heads, attend, norm) for _ in range(2)]
    ends = torch.nn.Embedding(vocabulary, width), torch.nn.Linear(width, vocabulary)
    model = torch.nn.Sequential(ends[0], *layers, ends[1]).to(DEVICE)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        tokens = torch.randint(vocabulary, (batch, length)).to(DEVICE)
        loss = F.cross_entropy(model(tokens)[:, 1:].flatten(0, 1), tokens[:, :-1].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps=60, **sizes):
    ours, theirs = train(attention, rms_norm, steps, **sizes), train(torch_attention, torch_rms_norm, steps, **sizes)
    for step in [*range(0, steps - 1, 10), steps - 1]:
        print(f"step {step:3}: loss {ours[step]:.4f}, and {theirs[step]:.4f} with torch's operations")
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"on {DEVICE}, the two differ by at most {gap:.1e}")
    assert gap < (0.05 if DEVICE == "cuda" else 1e-3)
    return ours


if __name__ == "__main__":
    main()
