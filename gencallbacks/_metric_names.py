"""The names that `metric=` and `--metric` take."""

from gencallbacks._errors import SetupError
from gencallbacks._estimators.performance import METRICS

# It keeps a model judged by its loss or error, also where the classes are uneven.
LOSS = "loss"
_OTHER_NAMES = {
    "error": LOSS,
    "auc": "auroc",
    "roc_auc": "auroc",
    "auprc": "average_precision",
    "matthews_corrcoef": "mcc",
    "mean_absolute_error": "mae",
    "mean_squared_error": "mse",
    "root_mean_squared_error": "rmse",
}


def checked_metric_name(name: str) -> str:
    """The one spelling of a metric's name. Raises `SetupError` for one that is not known.

    >>> checked_metric_name("ROC-AUC"), checked_metric_name("balanced accuracy")
    ('auroc', 'balanced_accuracy')
    """
    spelled = "_".join(name.lower().replace("-", " ").split())
    spelled = _OTHER_NAMES.get(spelled, spelled)
    if spelled != LOSS and spelled not in METRICS:
        raise SetupError(f"`metric` must be one of {', '.join(METRICS)}, error and loss, or a function, not {name!r}.")
    return spelled
