"""A linear layer's inputs, definition and gradients."""

import torch

from vlfast.ops.linear import linear_reference


def layer(rows, width, dtype, device="cpu", out=96):
    torch.manual_seed(rows)
    tensors = torch.randn(rows, width), torch.randn(out, width) / width**0.5, torch.randn(out)
    return [tensor.to(device, dtype) for tensor in tensors]


def gradients(op, tensors, gelu, part):
    """Of a loss that reads the product, and `x` as a residual."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = op(*leaves, gelu, part)
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    return torch.autograd.grad(outputs, leaves, seeds)


def plain(x, *rest):
    return linear_reference(x, *rest), x
