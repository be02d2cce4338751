"""The user's own module, kept as it is at one moment, and the place where it is scored."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._errors import log
from gencallbacks._scoring.averagers import WeightAveragers, copy_to_score
from gencallbacks._scoring.eval_module import EvalModule, evaluating
from gencallbacks._scoring.trainer_view import TrainerView
from gencallbacks._state.attributes import DataAttributes
from gencallbacks._state.memory import is_out_of_room
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.weights import State, load_state, state_on_disk
from gencallbacks._train.copying import remove_wandb_hooks
from gencallbacks._workers.isolation import CannotIsolate, Isolation, Snapshot
from gencallbacks._workers.serve import opened
from gencallbacks._workers.worker import start_workers

T = TypeVar("T")


class KeptModule:
    """A module with what its step may read of its Trainer. A worker gets a copy from the moment when it was kept.

    Args:
        data: The snapshot that the worker has. With None the module can only be scored in this process.
        holders: What holds other weights for it.

    Attributes:
        is_whole: Whether all of it could be pickled.
    """

    def __init__(
        self, module: LightningModule, view: TrainerView, data: Snapshot | None, averagers: WeightAveragers
    ) -> None:
        self._users: tuple[LightningModule, TrainerView, WeightAveragers] | None = module, view, averagers
        # A plain optimiser's moments are twice as large as the weights, and no step reads them.
        moments = {id(each.state): {} for each in view.optimizers if each not in averagers.optimizers.values()}  # type: ignore[var-annotated]
        self._parcel = None if data is None else data.parcel(self._users, moments)
        self.is_whole = self._parcel is not None and self._parcel.is_whole

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_users": None}

    @property
    def is_in_a_worker(self) -> bool:
        return self._users is None

    @contextmanager
    def evaluating(
        self, stand_in: Callable[[], LightningModule] | None = None, weights: State | None = None
    ) -> Iterator[EvalModule]:
        """A copy that is ready to be scored, and may be changed.

        Args:
            stand_in: Makes a module to use if a part of this one could not be pickled.
            weights: Weights to load into it.
        """
        with ExitStack() as stack:
            if self._users is None:
                assert self._parcel is not None
                module, view, averagers = opened(self._parcel)
                if stand_in is not None and not self.is_whole:
                    module, averagers = stand_in(), WeightAveragers()
                remove_wandb_hooks(module)
            else:
                module, view, averagers = self._users
                try:
                    module, averagers = copy_to_score(module, averagers)
                except Exception:
                    log.debug("The module cannot be copied, so it is scored itself.", exc_info=True)
                    averagers = WeightAveragers()
                    stack.enter_context(_put_back(module))
            load_state(module, weights or {})
            yield stack.enter_context(evaluating(module, view, averagers, view.on_cpu))


@contextmanager
def _put_back(module: LightningModule) -> Iterator[None]:
    """Undo what the block does to a module's weights and attributes. Even in eval mode a step may update a metric."""
    weights = state_on_disk(module)
    attributes = [vars(part) for part in module.modules()]
    held = [value for each in attributes for value in each.values()]
    containers = [(each, copy.copy(each)) for each in (*attributes, *held) if isinstance(each, list | dict | set)]
    tensors = [(each, each.clone()) for each in held if type(each) is torch.Tensor and not each.requires_grad]
    trained = [(each, each.requires_grad) for each in module.parameters()]
    try:
        yield
    finally:
        for weight, requires_grad in trained:
            weight.requires_grad_(requires_grad)
        for container, content in containers:
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
        for tensor, values in tensors:
            tensor.data = values
        load_state(module, weights)


class ScoringPlace:
    """Scores in a worker. If the user's code needs what a worker cannot have, it scores in this process from then on.

    Args:
        local: The worker's isolation, or None if there is none.
        owners: The user's module and data, whose random state and attributes are put back after work in this process.
    """

    def __init__(self, local: Isolation | None, owners: Sequence[object]) -> None:
        self._local, self._owners = local, owners

    @classmethod
    def of(
        cls, module: LightningModule, device: torch.device, data: Sequence[object], *shared: object
    ) -> "ScoringPlace":
        """A place with a snapshot of its own of the `data`. See `Isolation` for `shared`."""
        snapshot = Snapshot()
        try:
            snapshot.take(*data)
        except Exception:
            log.warning("The data cannot be sent to a worker, so it is scored in this process.", exc_info=True)
            return cls(None, [module, *data])
        return cls(Isolation(snapshot, device, *shared), [module, *data])

    def keep(self, module: LightningModule, view: TrainerView, trainer: Trainer | None) -> KeptModule:
        """The module as it is now. `trainer` is the one that has trained it, if any."""
        averagers = WeightAveragers() if trainer is None else WeightAveragers.of(trainer)
        if self._local is not None:
            try:
                return KeptModule(module, view, self._local.data, averagers)
            except CannotIsolate:
                self._go_on_here()
        return KeptModule(module, view, None, averagers)

    def call(self, function: Callable[..., T], *args: object) -> T:
        """The result of `function(*args)`."""
        if self._local is not None:
            try:
                return self._local.call(function, *args)
            except Exception as error:
                # A worker cannot use the device's memory that this process has reserved.
                crowded = self._local.device.type != "cpu" and is_out_of_room(error)
                if not (crowded or isinstance(error, CannotIsolate)):
                    raise
                self._go_on_here()
        with ExitStack() as stack, Randomness(*self._owners).preserved(), torch.inference_mode(False):
            stack.callback(DataAttributes(*self._owners[1:]).put_back)
            stack.enter_context(torch.enable_grad())
            return function(*args)

    def _go_on_here(self) -> None:
        log.warning("A worker cannot score the module, so this process does.", exc_info=True)
        self.close()
        self._local = None

    def make_room(self) -> None:
        """Give the worker up if it holds memory on a GPU that the user's training could come to need."""
        if self._local is not None and self._local.device.type == "cuda":
            device = self._local.device
            if torch.cuda.mem_get_info(device)[0] < 2 * torch.cuda.memory_reserved(device):
                self.close()
                start_workers()

    def close(self) -> None:
        """Give the worker back. A later call takes one again."""
        if self._local is not None:
            self._local.close()

    def __enter__(self) -> "ScoringPlace":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
