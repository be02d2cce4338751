"""The contraction bound as MathML, which browsers typeset without a script or a download."""

from gencallbacks._report.quantity import Bound
from gencallbacks._show.markup import Html, tag
from gencallbacks._show.text import Format, number


def typeset(bound: Bound, show: Format) -> Html:
    """The formula in symbols and, unless the bound is missing or noise, with its numbers."""
    information = _row(_name("I"), _bracketed(tag("msub", _name("S"), _name("n")), _sign(";"), _name("W")))
    constants = _bracketed(_name("K"), _name("R"))
    lines = [_formula(_name("H"), _name("\N{GREEK SMALL LETTER ETA}"), constants, information, _name("n"))]
    if bound.inputs and not bound.is_noise:
        given = bound.inputs
        texts = (
            f"{given['H']:g}",
            number(given["eta"]),
            f"{given['KR']:.3g}",
            number(given["information"]),
            str(given["n"]),
        )
        lines += [_row(_sign("="), _formula(*map(_number, texts))), _row(_sign("="), _number(show(bound.value)))]
    return tag("div", *(tag("math", each, displaystyle="true") for each in lines), kind="formula")


def _formula(H: Html, eta: Html, KR: Html, information: Html, n: Html) -> Html:
    times, two = _sign("\N{MIDDLE DOT}"), _number("2")
    minus, log = _sign("\N{MINUS SIGN}"), _row(tag("mspace", width="0.2em"), _name("log"))
    exponent = _bracketed(minus, tag("mfrac", H, two), log, tag("mfrac", _number("1"), eta))
    under_the_root = tag("mfrac", _row(tag("msup", KR, two), times, information), _row(two, times, n))
    # A root sign stretches only where a font for mathematics is installed.
    return _row(_name("exp"), exponent, times, tag("msup", _bracketed(under_the_root), _number("1/2")))


def _row(*parts: Html) -> Html:
    return tag("mrow", *parts)


def _bracketed(*parts: Html) -> Html:
    return _row(_sign("("), *parts, _sign(")"))


def _name(text: str) -> Html:
    return tag("mi", text)


def _number(text: str) -> Html:
    return tag("mn", text)


def _sign(text: str) -> Html:
    return tag("mo", text)
