"""A fused operation with a backward kernel, trained under `torch.compile`: on a GPU if there is one.

SwiGLU is `silu(gate) * up`. Fusing it keeps only its two inputs for the backward pass, which works out the rest again.
"""

import torch

import tilecore
import tilecore.language as T

BLOCK = 1024
n = T.dynamic("n")
Flat = T.Tensor((n,), "float32")


@T.prim_func
def forward(Gate: Flat, Up: Flat, Out: Flat):
    with T.Kernel(T.ceildiv(n, BLOCK), threads=128) as block:
        for i in T.Parallel(BLOCK):
            at = block * BLOCK + i
            Out[at] = Gate[at] * T.sigmoid(Gate[at]) * Up[at]


@T.prim_func
def backward(Gate: Flat, Up: Flat, DOut: Flat, DGate: Flat, DUp: Flat):
    with T.Kernel(T.ceildiv(n, BLOCK), threads=128) as block:
        for i in T.Parallel(BLOCK):
            at = block * BLOCK + i
            gate, sigmoid = Gate[at], T.sigmoid(Gate[at])
            DGate[at] = DOut[at] * Up[at] * sigmoid * (1 + gate * (1 - sigmoid))
            DUp[at] = DOut[at] * gate * sigmoid


forward_kernel = tilecore.compile(forward, out_idx=2)
backward_kernel = tilecore.compile(backward, out_idx=[3, 4])
forward_kernel.register_backward(backward_kernel)
DEVICE = "cuda" if forward_kernel.target.kind == "cuda" else "cpu"


def swiglu(gate, up):
    return forward_kernel(gate.contiguous().view(-1), up.contiguous().view(-1)).view(gate.shape)


class Model(torch.nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(width, hidden), torch.nn.Linear(width, hidden)
        self.down = torch.nn.Linear(hidden, 1)

    def forward(self, x):
        return self.down(swiglu(self.gate(x), self.up(x)))


def check_gradients():
    gate, up, d_out = (torch.randn(33, 47, device=DEVICE, requires_grad=True) for _ in range(3))
    fused, plain = swiglu(gate, up), torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(out, (gate, up), d_out) for out in (fused, plain)))


def train(steps=100, backend="inductor"):
    """Learn the product of two features. Returns the loss at each step."""
    torch.manual_seed(0)
    x = torch.randn(256, 8, device=DEVICE)
    y = x[:, :1] * x[:, 1:2]
    model = torch.compile(Model(8, 32).to(DEVICE), fullgraph=True, backend=backend)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    check_gradients()
    losses = train()
    print(
        f"on {forward_kernel.target}: gradients match torch's; the loss fell from {losses[0]:.3f} to {losses[-1]:.5f}"
    )
