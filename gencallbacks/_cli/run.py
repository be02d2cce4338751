"""`gencallbacks run CONFIG [--key=value ...]`, with the keys of LightningCLI and one section of our own."""

import difflib
import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pydoc import ErrorDuringImport, locate
from types import ModuleType
from typing import Any

import pytorch_lightning
import yaml
from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser

from gencallbacks._callbacks.generalization import GeneralizationCallback
from gencallbacks._cli.config import read_config
from gencallbacks._cli.sweep import Planned, Sweep, run_sweep
from gencallbacks._errors import Refusal
from gencallbacks._isolation.guard import lightning_silenced
from gencallbacks._show.wandb_account import never_prompt
from gencallbacks._train.namespaces import namespace_of

_USAGE = "gencallbacks run CONFIG [--key=value ...] [--print_config]"


def run(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith("-"):
        if not {"-h", "--help"} & set(argv):
            raise Refusal(f"Name the config first: {_USAGE}")
        _parser(pytorch_lightning).parse_args(["--help"])
    text = read_config(argv[0])
    overrides = [argument for argument in argv[1:] if argument != "--print_config"]
    namespace = _namespace(text, overrides)
    parser = _parser(namespace)
    config = _parsed(parser, text, overrides)
    if "--print_config" in argv:
        print(parser.dump(config), end="")
        return
    if config.sweep.grid is None and config.sweep.pools == 1:
        _fit(parser, config, namespace)
        return

    def plan(changes: Sequence[str], pool: int) -> Planned:
        point = _parsed(parser, text, [*overrides, *changes])
        point.generalization.seed += pool
        # If the data is itself a draw, a pool of all of it would be the same pool every time.
        if isinstance(point.data.get("init_args.seed"), int):
            point.data.init_args.seed += pool
        point.sweep, point.trainer.logger = parser.get_defaults().sweep, False
        GeneralizationCallback(**_built(parser, point, "generalization"))

        def study(folder: Path) -> None:
            point.generalization.out = folder
            _fit(parser, point, namespace)

        return Planned(parser.dump(point), lambda key: point.get(key, point.get(_in_full(key))), study)

    if config.generalization.out is not None:
        raise Refusal("A sweep makes a folder per study, so `generalization.out` has no use. Set `sweep.out`.")
    run_sweep(Sweep(**config.sweep), plan, lambda: _loggers(_built(parser, config, "trainer").logger))


def _parsed(parser: ArgumentParser, text: str, overrides: Sequence[str]) -> Any:
    try:
        config = parser.parse_args([f"--config={text}\n", *overrides])
    except ArgumentError as error:
        raise Refusal(_explained(error, parser, text, overrides)) from error
    if not 0 <= config.seed_everything < 2**32:
        raise Refusal(f"`seed_everything` must lie between 0 and 2**32 - 1, not {config.seed_everything}.")
    if config.trainer.default_root_dir is not None:
        config.trainer.default_root_dir = str(Path(config.trainer.default_root_dir).expanduser())
    return config


def _parser(namespace: ModuleType) -> ArgumentParser:
    parser = ArgumentParser(prog="gencallbacks run", usage=_USAGE, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config", action="config", help=SUPPRESS)
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds the initial weights and your training.")
    parser.add_subclass_arguments(namespace.LightningModule, "model", required=True)
    parser.add_subclass_arguments(namespace.LightningDataModule, "data", required=True)
    parser.add_class_arguments(namespace.Trainer, "trainer", instantiate=False)
    parser.add_class_arguments(
        GeneralizationCallback, "generalization", instantiate=False, skip={"defer", "test_loader"}
    )
    parser.add_class_arguments(Sweep, "sweep", instantiate=False)
    parser.set_defaults({"generalization.strict": True, "trainer.logger": False, "trainer.enable_checkpointing": False})
    return parser


def _built(parser: ArgumentParser, config: Any, section: str | None = None) -> Any:
    """The config with its classes made, or only one section of it."""
    config = config if section is None else type(config)({section: config[section]})
    try:
        built = (parser.instantiate if hasattr(parser, "instantiate") else parser.instantiate_classes)(config)
    except (ValueError, TypeError) as error:
        raise Refusal(str(error)) from error
    return built if section is None else built[section]


def _loggers(logger: Any) -> list[Any]:
    loggers = [each for each in (logger if isinstance(logger, list) else [logger]) if not isinstance(each, bool | None)]
    for each in loggers:
        never_prompt(each)
    return loggers


@lightning_silenced()
def _fit(parser: ArgumentParser, config: Any, namespace: ModuleType) -> None:
    namespace.seed_everything(config.seed_everything, workers=True)
    built = _built(parser, config)
    # Nonsense arguments are refused before any data is read or downloaded.
    GeneralizationCallback(**built.generalization)
    _loggers(built.trainer.logger)
    test_loader = None
    if type(built.data).test_dataloader is not namespace.LightningDataModule.test_dataloader:
        built.data.prepare_data()
        built.data.setup("test")
        test_loader = built.data.test_dataloader()
    callback = GeneralizationCallback(**built.generalization, test_loader=test_loader)
    others = built.trainer.callbacks or []
    arguments = {**built.trainer, "callbacks": [*(others if isinstance(others, list) else [others]), callback]}
    try:
        trainer = namespace.Trainer(**arguments)
    except Exception as error:
        raise Refusal(f"The `trainer` section does not work: {error}") from error
    trainer.fit(built.model, datamodule=built.data)


def _namespace(text: str, overrides: Sequence[str]) -> ModuleType:
    """The Trainer must come from the same Lightning as the model."""
    kind = _class_of("model", text, overrides)
    return pytorch_lightning if kind is None else namespace_of(kind)


def _class_of(section: str, text: str, overrides: Sequence[str]) -> type | None:
    path = None
    with suppress(yaml.YAMLError):
        path = yaml.safe_load(text).get(section)
    path = path.get("class_path") if isinstance(path, dict) else path
    for found in re.findall(rf"--{section}(?:\.class_path)?[= ]([\w.]+)(?: |$)", " ".join(overrides)):
        path = found
    try:
        kind = locate(path) if isinstance(path, str) else None
    except ErrorDuringImport as error:
        raise Refusal(f"`{section}.class_path` cannot be imported: {error}") from error
    return kind if isinstance(kind, type) else None


def _explained(error: ArgumentError, parser: ArgumentParser, text: str, overrides: Sequence[str]) -> str:
    """The parser's message, or for an unknown key its name and the nearest valid one."""
    valid = [action.dest for action in parser._actions if not action.dest.endswith("help")]
    for section in ("model", "data"):
        kind = _class_of(section, text, overrides)
        names = [] if kind is None else list(inspect.signature(kind).parameters)
        valid += [f"{section}.class_path", f"{section}.init_args", *(f"{section}.init_args.{name}" for name in names)]
    given = [match[1].rstrip("+") for argument in overrides if (match := re.match(r"--([^=]+)", argument))]
    given = list(map(_in_full, given))
    with suppress(yaml.YAMLError):
        given += _keys(yaml.safe_load(text), "", valid)
    for key in given:
        if key not in valid and (leaf := key.rpartition(".")[2]) in str(error):
            return f"There is no key `{key}`. The nearest valid one is `{_nearest(key, leaf, valid)}`."
    return _wrong_value(" ".join(str(error).split()))


def _in_full(key: str) -> str:
    return re.sub(r"^(model|data)\.(?!init_args|class_path)", r"\1.init_args.", key)


def _wrong_value(message: str) -> str:
    """The innermost complaint of the parser, which nests one for each type that a section could have had."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    if not keys:
        return f"The config does not work: {message}"
    last = message.rpartition(f'Parser key "{keys[-1]}":')[2]
    expected = [
        kind
        for kind in re.findall(r"Expected an? (<class '[\w.]+'>|typing\.\w+\[.*?\])", last)
        if "NoneType" not in kind
    ]
    value = re.search(r"(?:Got|Given) value: (.*?)(?: - | Given |$)", last)
    if missing := re.search(r"(module '.*?' has no attribute '.*?'|No module named '.*?')", last):
        return f"`{keys[0]}.class_path` cannot be imported: {missing[1]}."
    if not expected or value is None:
        return f"`{'.'.join(keys)}` does not work:{last}"
    kinds = " or ".join(dict.fromkeys(re.sub(r"<class '|'>|typing\.(Literal)?", "", kind) for kind in expected))
    return f"`{'.init_args.'.join(keys)}` must be {kinds}, not {value[1]}."


def _keys(content: Any, prefix: str, valid: Sequence[str]) -> list[str]:
    """The dotted keys of a config, down to the level at which the valid ones end."""
    keys = []
    for name, value in content.items():
        key = f"{prefix}{name}"
        inner = isinstance(value, dict) and any(other.startswith(f"{key}.") for other in valid)
        keys += _keys(value, f"{key}.", valid) if inner else [key]
    return keys


def _nearest(key: str, leaf: str, valid: Sequence[str]) -> str:
    def likeness(other: str) -> float:
        pairs = ((leaf, other.rpartition(".")[2], 2), (key, other, 1))
        return sum(weight * difflib.SequenceMatcher(None, ours, theirs).ratio() for ours, theirs, weight in pairs)

    return max(valid, key=likeness)
