"""What the displays say about the membership audit. A weak attack proves nothing, so no sentence is an all-clear."""

from collections import Counter

from gencallbacks._report.parts import OUTPUTS, ModelReport, Privacy
from gencallbacks._report.quantity import Exposure, Quantity
from gencallbacks._report.report import EXPOSED_FILE, Report
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.text import percent

NO_ALL_CLEAR = "A low rate does not show that a model is private: a stronger attack may find more."
_UNCHECKED = "That assumes held-out data like the training data, which could not be checked."
_FALSE_POSITIVES = 0.01


def sentence(report: Report) -> str | None:
    """How many of its training examples the user's model gives away, and to whom. None without an audit."""
    attacks = None if report.model is None else _attacks(report.model.privacy)
    if report.model is None or not attacks:
        return None
    exposed = report.model.privacy.exposed
    found = {source: rate.value for source, rate in attacks.items() if rate.value is not None and not rate.is_noise}
    if not found:
        flags = f" The flags in {EXPOSED_FILE} may be chance." if exposed else ""
        most = percent(max(rate.high or 0 for rate in attacks.values()))
        return (
            f"An attack on the {' and the '.join(attacks)} is not clearly better than chance. It may recognise up to "
            f"{most} of the training examples, so this does not show that the model is private.{flags}"
        )
    source, share = next(iter(found.items()))
    rates = f"{percent(share)} of the audited training examples from the {source}"
    if source == "outputs":
        rates += " alone"
    elif "outputs" in found:
        rates += f" and {percent(found['outputs'])} from the outputs alone"
    rest = f"{EXPOSED_FILE} lists them; the rest" if exposed else "The rest"
    said = f"An attack recognises {rates}, while wrongly accusing 1% of others. {rest} may be at risk too."
    unchecked = any(check.name == "shift" and check.passed is None for check in report.checks)
    return f"{said} {_UNCHECKED}" if unchecked else said


def rates(privacy: Privacy) -> dict[str, Quantity]:
    """The audit's rates that were measured, by what the attack sees and its share of false accusations."""
    attacks = _attacks(privacy)
    found: dict[str, Quantity] = {f"{source}, at 1%": rate for source, rate in attacks.items()}
    found.update({f"{source}, at 0.1%": rate.at_one_in_1000 for source, rate in attacks.items()})
    return {name: rate for name, rate in found.items() if rate.value is not None}


def extent(privacy: Privacy) -> str:
    """What the audit rests on."""
    helped = f", with {privacy.runs} retrained copies." if privacy.runs else ". Retrained copies would strengthen it."
    return f"The audit set {privacy.audited} training examples against {privacy.heldout} held-out ones{helped}"


def rate_panel(model: ModelReport) -> Panel:
    return Panel(
        key="model_privacy",
        kind="rows",
        title="How many training examples does your model give away?",
        reading="The share that an attack on its weights, or on its outputs alone, recognises while it wrongly accuses "
        f"1% or 0.1% of the held-out examples. Crosses are chance. {extent(model.privacy)} {NO_ALL_CLEAR}",
        unit="share of the audited training examples",
        points=[Point("recognised", name, rate) for name, rate in rates(model.privacy).items()],
        percent=True,
        mark=0,
    )


def level_panel(model: ModelReport) -> Panel:
    """The number of flagged examples at each level, from the outputs back. It names no example."""
    privacy = model.privacy
    counts = Counter(each.level for each in privacy.exposed)
    levels = dict.fromkeys([OUTPUTS, *(layer.name for layer in reversed(model.layers)), *counts])
    return Panel(
        key="model_exposed_by_level",
        kind="rows",
        title="Where do the flagged examples first show?",
        reading=f"Going back from the outputs, the level at which each of the {len(privacy.exposed)} examples in "
        f"{EXPOSED_FILE} is first recognised. Chance alone would flag about {_FALSE_POSITIVES * privacy.audited:.0f} "
        f"of the {privacy.audited}. An example without a flag may be at risk too.",
        unit="examples",
        points=[Point("flagged", name, Quantity(value=counts[name], status="ok")) for name in levels if counts[name]],
        mark=0,
    )


def _attacks(privacy: Privacy) -> dict[str, Exposure]:
    """The attacks that were made, the stronger first, by what each sees."""
    both = {"weights": privacy.weights, "outputs": privacy.outputs}
    return {source: rate for source, rate in both.items() if rate.value is not None}
