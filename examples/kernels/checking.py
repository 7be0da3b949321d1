"""How each example in this folder checks itself. They need torch, and run on a GPU if there is one."""

import torch

import tilecore


def normal(dtype, *shape, device="cpu"):
    return torch.randn(shape, device=device).to(getattr(torch, dtype))


def outputs_for(kernel, count, device):
    """Zeros for a kernel's last parameters, since some kernels add to their outputs."""
    params = kernel.params[-count:]
    return [torch.zeros(param.shape, dtype=getattr(torch, param.dtype), device=device) for param in params]


def check(program, inputs, reference, shape, target=None, **tiling):
    """Compile `program(*shape)`, run it on `inputs(*shape)`, and compare with the float32 reference."""
    kernel = tilecore.compile(program(*shape, **tiling), target=target, pass_configs={"tl.enable_fast_math": True})
    device = "cuda" if kernel.target.kind == "cuda" else "cpu"
    given = inputs(*shape, device=device)
    expected = reference(*given)
    results = outputs_for(kernel, len(expected), device)
    kernel(*given, *results)
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.float(), wanted, rtol=2e-2, atol=2e-2 * wanted.std().item())
    print(f"{program.__name__}{shape} on {kernel.target}: matches the reference")
