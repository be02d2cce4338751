"""The private API by which Lightning decides which hyperparameters a logger gets."""

from collections.abc import Mapping


def logged_hyperparameters(owner: object) -> Mapping[str, object]:
    """What Lightning logs of a module or datamodule: the values at `save_hyperparameters`, unless `logger=False`."""
    if not getattr(owner, "_log_hyperparams", False):
        return {}
    # The public `hparams_initial` makes a deep copy, which may be that of a whole network.
    return getattr(owner, "_hparams_initial", {})
