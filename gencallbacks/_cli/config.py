"""Finding a config by its path or name, and reading it as people save it."""

import os
from pathlib import Path

import yaml

from gencallbacks._errors import SetupError
from gencallbacks._validation import local_path

# The sections that may be left out.
SECTIONS = ("trainer", "generalization", "sweep")
_NULL = "tag:yaml.org,2002:null"
_SHIPPED = Path(__file__).with_name("configs")


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package, by names such as "mnist" and "full/mnist"."""
    files = sorted(_SHIPPED.rglob("*.yaml"), key=lambda file: (len(file.parts), file.with_suffix("")))
    return {file.relative_to(_SHIPPED).with_suffix("").as_posix(): file for file in files}


def config_choices() -> str:
    """A sentence that says what CONFIG may be."""
    return f"CONFIG is the path of a YAML file, or the name of a shipped config: {', '.join(shipped_configs())}."


def read_config(name: str) -> str:
    """The YAML of a config file or a shipped config, as text. A file wins over a shipped config of the same name.

    PyYAML detects the encoding: UTF-8, with or without a BOM, or UTF-16.
    """
    file = local_path("CONFIG", name)
    if not os.path.isfile(file):
        file = shipped_configs().get(name, file)
    try:
        root = yaml.compose(file.read_bytes(), Loader=_NoDuplicateKeys)
    except OSError as error:
        raise SetupError(f"The config {file} cannot be read: {error.strerror}. {config_choices()}") from error
    except yaml.reader.ReaderError as error:
        raise SetupError(f"The config {file} is not UTF-8 text (byte {error.position}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        raise SetupError(f"The config {file} is not valid YAML: {_located(error)}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"The config {file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"The config {file} must be a mapping with the keys `model` and `data`.")
    _drop_empty(root, SECTIONS)
    for _, section in root.value:
        if isinstance(section, yaml.MappingNode):
            _drop_empty(section, ("init_args",))
    # In ASCII, with escapes: the parser first tries the text as a file name, which the locale must be able to spell.
    return yaml.serialize(root)


def _located(error: yaml.MarkedYAMLError) -> str:
    """The problem with the line that has it, spelled so that tabs and other invisible characters show."""
    mark = error.problem_mark
    if mark is None or mark.buffer is None:
        return f"{error.problem}."
    lines = mark.buffer.rstrip("\0").splitlines()
    # Text that is copied from a web page has these, and YAML stumbles only in a later line.
    for number, line in enumerate(lines[: mark.line + 1], 1):
        if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:
            return f"line {number} has a no-break space: {line[:80]!r}. Type an ordinary space in its place."
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return f"{problem} in line {mark.line + 1}: {lines[mark.line][:80]!r}." if mark.line < len(lines) else f"{problem}."


def _drop_empty(mapping: yaml.MappingNode, names: tuple[str, ...]) -> None:
    """Remove the named sections where they hold nothing, as when all their lines are commented out."""
    mapping.value = [(key, part) for key, part in mapping.value if key.value not in names or part.tag != _NULL]


class _NoDuplicateKeys(yaml.SafeLoader):
    """Refuses a key that is set twice. PyYAML would drop the first value without a word."""

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if key.value != "<<" and str(key.value) in seen:
                raise yaml.YAMLError(f"it sets `{key.value}` again in line {key.start_mark.line + 1}. Keep one.")
            seen.add(str(key.value))
        return node
