"""What the page calls each figure, in place of its key."""

from gencallbacks._report.quantity import Metric, Quantity

_BOUNDS = {
    "contraction": "contraction bound",
    "no_contraction": "contraction, eta = 1",
    "contraction_assumed": "contraction, your eta",
    "contraction_weights": "contraction, K and R",
    "loss_information": "loss-difference bound",
    "transport_predictions": "prediction transport",
    "transport_weights": "weight transport",
    "transport_local": "local transport",
    "transport_loss": "loss transport",
    "f_cmi": "f-CMI bound",
    "e_cmi": "e-CMI bound",
    "variance": "variance bound",
    "binary_js": "binary JS bound",
    "vc": "VC bound",
}
_FIGURES = {
    "gap": "observed gap",
    "train_loss": "training loss",
    "heldout_loss": "held-out loss",
    "model_gap": "gap of your last weights",
    "information": "information in the weights",
    "information_in_outputs": "information in the outputs",
    "information_in_loss": "information in the loss",
    "gain_from_data": "fall of the loss with the last doubling of the data",
    "predicted_gain": "predicted fall of the loss with more data",
    "critical_eta": "eta at which the bound meets the gap",
    "transport/lower": "transport cost of the weights, lower estimate",
    "transport/upper": "transport cost of the weights, upper estimate",
    "transport/K": "K, the largest gradient",
    "transport/R": "R, the largest distance between runs",
    "transport/predictions/lower": "transport cost of the predictions, lower estimate",
    "transport/predictions/plug_in": "transport cost of the predictions, plug-in estimate",
    "transport/predictions/twins": "transport cost of the predictions, from the twins",
    "predictors/parameters": "trained parameters",
    "predictors/weight_norm": "norm of the weights",
    "predictors/distance": "distance from the initial weights",
    "predictors/log_spectral_product": "log of the product of the spectral norms",
    "predictors/margin": "margin on the training examples",
    "privacy/outputs": "audit of the outputs, at 1% false positives",
    "privacy/weights": "audit of the weights, at 1% false positives",
    "privacy/outputs_at_one_in_1000": "audit of the outputs, at 0.1% false positives",
    "privacy/weights_at_one_in_1000": "audit of the weights, at 0.1% false positives",
}


def bound_title(key: str) -> str:
    """A bound of the user's own keeps its name."""
    return _BOUNDS.get(key, key)


def title_of(key: str, figure: Quantity | None = None) -> str:
    """The words for a key of `quantities`.

    >>> title_of("model/bounds/contraction"), title_of("wrong_labels"), title_of("measured/my_score")
    ("your model's contraction bound", 'wrong labels', 'my_score')
    """
    section, _, rest = key.partition("/")
    if section == "model":
        return f"your model's {title_of(rest, figure).removeprefix('observed ')}"
    if section == "earlier_method":
        return f"{title_of(rest, figure)}, earlier method"
    if section == "bounds":
        return bound_title(rest)
    if section == "measured":
        return rest
    if isinstance(figure, Metric):
        return f"held-out {figure.title}"
    return _FIGURES.get(key, (rest or key).replace("_", " "))
