"""The second moments by which a layer's inputs and gradients are whitened."""

import math

import torch
import torch.nn.functional as F

INPUT_DAMPING, GRADIENT_DAMPING = 0.0005, 0.2
_LARGEST_BLOCK = 1024
# A very wide side, such as a vocabulary, gets smaller blocks, so that one moment never takes more than 32 MB.
_MOST_NUMBERS = 2**23
# Fewer coordinates show no trend.
_FEWEST_FOR_A_SLOPE = 8


class Moment:
    """M = mean(x x') over rows x, plus damping, in diagonal blocks.

    Rows are [rows, groups, width], and each group has a matrix of its own. Call `add` for all rows, then `finish`, and
    then the other methods.

    Attributes:
        side: The number of coordinates in one block.
        diagonal: [groups, width], without the damping. `finish` sets it.
    """

    def __init__(self, groups: int, width: int, device: torch.device) -> None:
        self._groups, self._width = groups, width
        self._blocks = math.ceil(width / min(_LARGEST_BLOCK, max(_MOST_NUMBERS // (groups * width), 1)))
        self.side = math.ceil(width / self._blocks)
        # The sums, and after `finish` the Cholesky factors of M.
        self._matrices = torch.zeros(groups * self._blocks, self.side, self.side, dtype=torch.float32, device=device)
        self.diagonal: torch.Tensor

    def add(self, rows: torch.Tensor) -> None:
        blocked = self._blocked(rows)
        self._matrices.baddbmm_(blocked.mT, blocked)

    def finish(self, count: float, damping: float) -> None:
        """Divide the sums by `count`, and add `damping` times their mean diagonal."""
        matrices = self._matrices.nan_to_num_(0, 0, 0).div_(max(count, 1))
        self.diagonal = matrices.diagonal(dim1=1, dim2=2).reshape(self._groups, -1)[:, : self._width].clone()
        # Apple's GPUs have no double precision, so the factors are found on the CPU.
        ridges = damping * self.diagonal.cpu().double().mean(dim=1).repeat_interleave(self._blocks)
        ridges = torch.where(ridges > 1e-30, ridges, 1.0)
        step = max(_LARGEST_BLOCK**2 // self.side**2, 1)
        for part, ridge in zip(matrices.split(step), ridges.split(step), strict=True):
            part.copy_(_cholesky(part.cpu().double(), ridge).float())

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """M^-1 x for each row."""
        solved = torch.linalg.solve_triangular(self._matrices, self._whitened(rows), upper=False, left=False)
        return solved.transpose(0, 1).reshape(len(rows), self._groups, -1)[:, :, : self._width]

    def inverse_square(self, rows: torch.Tensor) -> torch.Tensor:
        """x' M^-1 x, [rows, groups]."""
        return self._squared_lengths(self._whitened(rows))

    def square(self, rows: torch.Tensor) -> torch.Tensor:
        """x' M x, [rows, groups]."""
        return self._squared_lengths(self._blocked(rows) @ self._matrices)

    def _whitened(self, rows: torch.Tensor) -> torch.Tensor:
        # From the right, which is twice as fast on rows that lie one after another.
        return torch.linalg.solve_triangular(self._matrices.mT, self._blocked(rows), upper=True, left=False)

    def _squared_lengths(self, blocked: torch.Tensor) -> torch.Tensor:
        return blocked.square().sum(dim=2).reshape(self._groups, self._blocks, -1).sum(dim=1).T

    def _blocked(self, rows: torch.Tensor) -> torch.Tensor:
        """[groups * blocks, rows, side], with zeros beyond the width."""
        missing = self._blocks * self.side - self._width
        padded = F.pad(rows, (0, missing)) if missing else rows
        return padded.reshape(len(rows), len(self._matrices), self.side).transpose(0, 1)


def whitened_change(change: torch.Tensor, outputs: Moment, inputs: Moment) -> torch.Tensor:
    """C^-1 D A^-1, for a weight's change [groups, outputs, inputs] once it is scaled as `_as_plain_descent` says.

    This overwrites `change`.
    """
    squares = change.square()
    by_output, by_input = squares.mean(dim=2), squares.mean(dim=1)
    del squares
    change *= _as_plain_descent(outputs.diagonal, by_output)[:, :, None]
    change *= _as_plain_descent(inputs.diagonal, by_input)[:, None, :]
    return outputs.solve(inputs.solve(change.transpose(0, 1)).transpose(0, 2)).permute(1, 2, 0)


def _as_plain_descent(signal: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """The factors that undo an adaptive optimiser's scaling, from the mean squares of each coordinate.

    Plain gradient descent changes a coordinate in proportion to its signal, and whitening relies on that. Adam moves
    all of them about equally far. So the slope of log change against log signal is measured, and made up to 1.
    """
    known = (signal > 0) & (change > 0) & change.isfinite()
    if int(known.sum()) < _FEWEST_FOR_A_SLOPE:
        return torch.ones_like(signal)
    x, y = (each[known].log() for each in (signal, change))
    x, y = x - x.mean(), y - y.mean()
    slope = (x * y).sum() / (x.square().sum() + 1e-9)
    return (signal / signal.mean()) ** ((1 - slope).clamp(0, 1) / 2)


def _cholesky(matrices: torch.Tensor, ridge: torch.Tensor) -> torch.Tensor:
    """The factors of these matrices plus a ridge each, which grows where rounding has made one indefinite."""
    while True:
        matrices.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
        factors, failed = torch.linalg.cholesky_ex(matrices)
        if not failed.any():
            return factors
        ridge = 10 * ridge
