"""One line for each way in which a config fails: in the parser, or in the classes that it names."""

import re
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gencallbacks._errors import SetupError, describe
from gencallbacks._workers.users_code import is_users_file

_PACKAGE = Path(__file__).parents[1]
_LONGEST = 400
# How jsonargparse reports a value that fits no member of a union. The errors are indented below the other lines.
_UNION = re.compile(
    r"Does not validate against any of the Union subtypes\n(?P<indent> *)Subtypes: (?P<types>.*)\n *Errors:\n"
    r"(?P<errors>(?s:.*?))\n(?P=indent)Given value type: .*\n *Given value: (?P<value>.*)"
)
_WRONG_TYPE = re.compile(r"Expected a (<class '[\w.]+'>|typing\.Literal\[.*\])|Not a valid subclass of (?s:.*)")
_PLAINER = (
    (r"<class '([\w.]+)'>", r"\1"),
    (r"\b(typing|collections\.abc|(pytorch_)?lightning(\.[a-z_]+)*)\.(?=[A-Z])", ""),
    (r"(?<!')\bNoneType\b", "null"),
    (r"- Expected a path but .* either not accessible or invalid\s+- ", ""),
    (r"Parser key", "key"),
    (r"Problem with given class_path", "class"),
    (r"Expected an? (\S+(, \S+)*)\. Got value: ", r"Expected \1, not "),
)


def parser_error(error: Exception) -> SetupError:
    """An error of jsonargparse, with the one cause that matters in place of its list of all that it tried."""
    text = _without_unions(str(error))
    for pattern, replacement in _PLAINER:
        text = re.sub(pattern, replacement, text)
    return SetupError(f"The config does not work: {_one_line(text)}. `gencallbacks run --help` lists the keys.")


def failure(what: str, error: Exception) -> SetupError:
    """An error of the classes that a config names, with the last line of the user's own code that it passed."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if is_users_file(frame.filename) and not Path(frame.filename).is_relative_to(_PACKAGE)
    ]
    where = f" (in {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return SetupError(f"{what}: {_one_line(describe(error))}{where}. `--traceback` shows more.")


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn an error of the block into a `failure`. Ours and the system's have a line of their own already."""
    try:
        yield
    except (SetupError, OSError):
        raise
    except Exception as error:
        raise failure(what, error) from error


def _without_unions(text: str) -> str:
    return _UNION.sub(_cause, text)


def _cause(union: re.Match[str]) -> str:
    """The error of the first member that has the value's form, or else the list of members."""
    errors = re.split(r"^- ", textwrap.dedent(union["errors"]), flags=re.MULTILINE)[1:]
    telling = [error.strip() for error in errors if not _WRONG_TYPE.fullmatch(error.strip())]
    if telling:
        return _without_unions(telling[0])
    return f"Expected one of {union['types'][1:-1]}, not {union['value']}"


def _one_line(text: str) -> str:
    line = " ".join(text.split()).rstrip(".")
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}.."
