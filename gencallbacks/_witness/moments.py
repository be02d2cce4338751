"""The second moments by which a layer's inputs and gradients are whitened."""

import math

import torch
import torch.nn.functional as F

INPUT_DAMPING, GRADIENT_DAMPING = 0.003, 0.1
_LARGEST_BLOCK = 1024
# A very wide side, such as a vocabulary, gets smaller blocks, so that one moment never takes more than 32 MB.
_MOST_NUMBERS = 2**23
# Sums in single precision can miss being positive definite by this share of their trace.
_ROUNDING = 1e-6


class Moment:
    """M = mean(x x') over rows x, plus damping, in diagonal blocks.

    Rows are [rows, groups, width], and each group has a matrix of its own. Call `add` for all rows, then `finish`, and
    then the other methods.
    """

    def __init__(self, groups: int, width: int, device: torch.device) -> None:
        self._groups, self._width = groups, width
        self._blocks = math.ceil(width / min(_LARGEST_BLOCK, max(_MOST_NUMBERS // (groups * width), 1)))
        self._side = math.ceil(width / self._blocks)
        # The sums, and after `finish` the Cholesky factors of M.
        self._matrices = torch.zeros(groups * self._blocks, self._side, self._side, dtype=torch.float32, device=device)

    def add(self, rows: torch.Tensor) -> None:
        blocked = self._blocked(rows)
        self._matrices.baddbmm_(blocked, blocked.mT)

    def finish(self, count: float, damping: float) -> float:
        """Divide the sums by `count`, and add `damping` times their mean diagonal. Returns the trace without that."""
        matrices = self._matrices.nan_to_num_(0, 0, 0).div_(max(count, 1))
        # Apple's GPUs have no double precision, so the factors are found on the CPU.
        traces = matrices.diagonal(dim1=1, dim2=2).cpu().double().sum(dim=1)
        by_group = traces.view(self._groups, -1).sum(dim=1) / self._width
        ridges = damping * by_group.repeat_interleave(self._blocks) + _ROUNDING * traces
        ridges = torch.where(ridges > 1e-30, ridges, 1.0)
        step = max(_LARGEST_BLOCK**2 // self._side**2, 1)
        for part, ridge in zip(matrices.split(step), ridges.split(step), strict=True):
            damped = part.cpu().double()
            damped.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
            part.copy_(torch.linalg.cholesky(damped).float())
        return float(traces.sum())

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """M^-1 x for each row."""
        solved = torch.linalg.solve_triangular(self._matrices.mT, self._whitened(rows), upper=True)
        return solved.reshape(self._groups, -1, len(rows))[:, : self._width].permute(2, 0, 1)

    def inverse_square(self, rows: torch.Tensor) -> torch.Tensor:
        """x' M^-1 x, [rows, groups]."""
        return self._squared_lengths(self._whitened(rows))

    def square(self, rows: torch.Tensor) -> torch.Tensor:
        """x' M x, [rows, groups]."""
        return self._squared_lengths(self._matrices.mT @ self._blocked(rows))

    def _whitened(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve_triangular(self._matrices, self._blocked(rows), upper=False)

    def _squared_lengths(self, blocked: torch.Tensor) -> torch.Tensor:
        return blocked.square().sum(dim=1).view(self._groups, self._blocks, -1).sum(dim=1).T

    def _blocked(self, rows: torch.Tensor) -> torch.Tensor:
        """[groups * blocks, side, rows], with zeros beyond the width."""
        missing = self._blocks * self._side - self._width
        padded = F.pad(rows, (0, missing)) if missing else rows
        return padded.reshape(len(rows), len(self._matrices), self._side).permute(1, 2, 0)
