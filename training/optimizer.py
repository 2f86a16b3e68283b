"""One training step: Muon for the inner matrices, Adam for the rest, as one CUDA graph."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from training.layers import Parameters

MOMENTUM = 0.95
WEIGHT_DECAY = 0.05
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Muon's quintic; five rounds nearly orthogonalise


class Trainer:
    """`torch.optim.Muon` reads its rate on the host, which no graph can; and this one batches."""

    def __init__(self, parameters: Parameters, loss: Callable[[], Tensor]) -> None:
        self._parameters, self._loss = parameters, loss
        self._rate = torch.zeros((), device=parameters.device)
        on_gpu = parameters.device == "cuda"
        others = [tensor for name, tensor in parameters.items() if name not in parameters.hidden]
        self._adam = torch.optim.Adam(
            others, self._rate, (0.9, 0.98), fused=True, capturable=on_gpu
        )
        groups = defaultdict(list)
        for name in parameters.hidden:
            groups[parameters[name].shape].append(parameters[name])
        self._groups = [(group, torch.zeros_like(torch.stack(group))) for group in groups.values()]
        self._graph: torch.cuda.CUDAGraph | None = None
        if on_gpu:  # the rate is zero, so these steps change no weight
            torch.cuda.synchronize()
            with torch.cuda.stream(stream := torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                for _ in range(3):
                    self._step()
            torch.cuda.synchronize()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._last_loss = self._step()

    def step(self, rate: float) -> Tensor:
        self._rate.fill_(rate)
        if self._graph is None:
            return self._step()
        self._graph.replay()
        return self._last_loss

    def _step(self) -> Tensor:
        tensors = list(self._parameters.values())
        for tensor in tensors:
            tensor.grad = None
        loss = self._loss()
        for tensor, gradient in zip(tensors, torch.autograd.grad(loss, tensors), strict=True):
            tensor.grad = gradient.contiguous()
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        self._adam.step()
        with torch.no_grad():
            for group, momentum in self._groups:
                gradients = torch.stack([tensor.grad for tensor in group])  # type: ignore[misc]
                momentum.lerp_(gradients, 1 - MOMENTUM)
                update = _orthogonal(gradients.lerp(momentum, MOMENTUM).flatten(2))
                # At this scale an update is as large as Adam's, so one rate serves both.
                update = (0.2 * max(update.shape[1:]) ** 0.5 * update).reshape(momentum.shape)
                update = self._rate * (update + WEIGHT_DECAY * torch.stack(group))
                torch._foreach_sub_(group, update.contiguous().unbind())
        return loss.detach()


def _orthogonal(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    first, third, fifth = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first
        )
    return x
