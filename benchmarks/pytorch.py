"""The same ops in eager PyTorch, where it has them. PyTorch is optional."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _scatter(reduction: str) -> Callable[..., Tensor]:
    def reduce(data: Tensor, ids: Tensor, num_segments: int) -> Tensor:
        table = data.new_zeros((num_segments, *data.shape[1:]))
        if reduction == "sum":
            return table.index_add(0, ids, data)
        index = ids.view(-1, *[1] * (data.ndim - 1)).expand_as(data)
        return table.scatter_reduce(0, index, data, reduction, include_self=False)

    return reduce


def _over(reduce: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axis: int | None) -> Tensor:
        x, axis = (x.view(-1), 0) if axis is None else (x, axis)
        return reduce(x, dim=axis, **options)

    return reduced


def _clip_by_norm(x: Tensor, clip_value: float, axis: int | None) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=axis, keepdim=True)
    return x * (clip_value / norm.clamp(min=clip_value))


OPS: dict[str, Callable[..., Tensor]] = {
    "cumsum": _over(torch.cumsum),
    "cumprod": _over(torch.cumprod),
    "cumlogsumexp": _over(torch.logcumsumexp),
    "unsorted_segment_max": _scatter("amax"),
    "unsorted_segment_min": _scatter("amin"),
    "segment_sum": _scatter("sum"),
    "segment_mean": _scatter("mean"),
    "reduce_sum": _over(torch.sum),
    "reduce_mean": _over(torch.mean),
    "reduce_prod": _over(torch.prod),
    "reduce_max": _over(torch.amax),
    "reduce_min": _over(torch.amin),
    "reduce_norm1": _over(torch.linalg.vector_norm, ord=1),
    "reduce_norm2": _over(torch.linalg.vector_norm),
    "reduce_norm_max": _over(torch.linalg.vector_norm, ord=float("inf")),
    "reduce_variance": _over(torch.var, correction=0),
    "reduce_stdev": _over(torch.std, correction=0),
    "reduce_logsumexp": _over(torch.logsumexp),
    "clip_by_norm": _clip_by_norm,
    "reduce_dot": lambda x, y, axis: _over(torch.sum)(x * y, axis),
    "xw_plus_b": lambda x, w, b: torch.addmm(b, x, w),
}


def has(op: str, n_arrays: int, options: dict[str, Any]) -> bool:
    is_spmm = op == "gather_segment_reduce" and n_arrays == 3 and options["reduction"] == "sum"
    return op in OPS or is_spmm


def _prepared_matmul(
    sources: Tensor, targets: Tensor, shape: tuple[int, int]
) -> Callable[..., Tensor]:
    """Message passing as a CSR matmul. Both directions have their matrix built beforehand."""
    ones = torch.ones(len(sources), device=sources.device)
    edges = torch.sparse_coo_tensor(
        torch.stack([targets, sources]), ones, shape, check_invariants=True
    )
    matrix, transposed = edges.to_sparse_csr(), edges.t().to_sparse_csr()

    class Matmul(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, data: Tensor) -> Tensor:
            return matrix @ data

        @staticmethod
        def backward(context: Any, grad: Tensor) -> Tensor:
            return transposed @ grad

    return lambda data, *_, **__: Matmul.apply(data)


def passes(
    op: str, arrays: list[Any], options: dict[str, Any], grad: Any, on_gpu: bool
) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The forward pass, and both passes, on copies of these NumPy arrays."""
    device = "cuda" if on_gpu else "cpu"
    tensors = [torch.tensor(x, device=device) for x in arrays]
    tensors = [x.requires_grad_() if x.is_floating_point() else x.long() for x in tensors]
    floats = [x for x in tensors if x.requires_grad]
    cotangent = torch.tensor(grad, device=device)
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    function = OPS.get(op) or _prepared_matmul(tensors[1], tensors[2], (len(grad), len(tensors[0])))

    def forward() -> Any:
        with torch.no_grad():
            output = function(*tensors, **options)
        wait()
        return output

    def both() -> Any:
        output = function(*tensors, **options)
        # A sum's gradient is a view of one value; the others write theirs out.
        gradients = [x.contiguous() for x in torch.autograd.grad(output, floats, cotangent)]
        wait()
        return [output.detach(), *gradients]

    return forward, both


def to_numpy(tensors: list[Tensor]) -> list[Any]:
    return [tensor.cpu().numpy() for tensor in tensors]
