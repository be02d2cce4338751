"""Reading a config file as people save it."""

import codecs
from pathlib import Path

import yaml

from gencallbacks._errors import Refusal

_MAX_BYTES = 1_000_000
_MAX_NODES = 100_000


def read_config(path: str) -> str:
    """The text of a config, after checking that it is YAML of a sane size."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Refusal(f"The config {file} cannot be read: {error.strerror}. Check its path.") from error
    if len(content) > _MAX_BYTES:
        raise Refusal(f"The config {file} is over 1 MB. A config holds settings; name data by its path.")
    try:
        text = content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except UnicodeDecodeError as error:
        raise Refusal(f"The config {file} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"The config {file} is not valid YAML: {_problem(error)}.") from error
    if not isinstance(root, yaml.MappingNode):
        raise Refusal(f"The config {file} must be a mapping with the keys `model` and `data`.")
    _check_nodes(root, file)
    return text


def _problem(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        tabs = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        return f"line {error.problem_mark.line + 1}: {error.problem}{tabs}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())


def _check_nodes(root: yaml.Node, file: Path) -> None:
    """Walk the document as it would be expanded, which for a cycle of aliases never ends."""
    stack, count = [root], 0
    while stack:
        node = stack.pop()
        if isinstance(node, yaml.MappingNode):
            keys: set[str] = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value in keys and key.value != "<<":
                    raise Refusal(
                        f"The config {file} sets `{key.value}` again in line {key.start_mark.line + 1}. Keep one."
                    )
                keys.add(key.value if isinstance(key, yaml.ScalarNode) else str(id(key)))
            children = [part for pair in node.value for part in pair]
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else []
        stack.extend(children)
        if (count := count + len(children)) > _MAX_NODES:
            raise Refusal(f"The config {file} expands to over {_MAX_NODES:,} values. Check its aliases (`*name`).")
