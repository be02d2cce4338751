"""`gencallbacks run CONFIG [--key=value ...]`, with the keys of LightningCLI and one section of our own."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from pydoc import ErrorDuringImport, locate
from types import ModuleType
from typing import Any

import pytorch_lightning
import yaml
from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser, Namespace
from lightning_utilities.core.overrides import is_overridden

from gencallbacks._callbacks.generalization import GeneralizationCallback
from gencallbacks._cli.config import SECTIONS, config_choices, read_config
from gencallbacks._cli.failures import failure, parser_error, refusing
from gencallbacks._cli.inspection import inspect_studies
from gencallbacks._cli.sweep import PlannedStudy, Sweep, run_sweep
from gencallbacks._compat.namespaces import adopt_datamodule, classes, lightning_silenced, namespace_of
from gencallbacks._errors import SetupError
from gencallbacks._show.scalars import is_logger, logger_classes
from gencallbacks._show.wandb_account import OFFLINE_MODES, mode_without_prompt
from gencallbacks._validation import as_utf8, local_path, whole_number

_USAGE = "gencallbacks run CONFIG [--key=value ...] [--print_config] [--traceback]"
_NOT_IN_CONFIG: set = {"defer", "test_loader"}


def run(argv: Sequence[str]) -> None:
    """Train and measure what a config describes: one study, or a sweep. `argv` follows the word `run`."""
    if not argv or argv[0].startswith("-"):
        if not {"-h", "--help"} & set(argv):
            raise SetupError(f"Name the config first: {_USAGE}. {config_choices()}")
        _parser(pytorch_lightning.LightningModule, pytorch_lightning.LightningDataModule).parse_args(["--help"])
    text = read_config(argv[0])
    overrides = [argument for argument in argv[1:] if argument not in ("--print_config", "--traceback")]
    with refusing("The config's `model` does not work"):
        namespace = namespace_of(_named_class(text, overrides, "model") or pytorch_lightning.LightningModule)
    with refusing("The config's `data` does not work"):
        data = _named_class(text, overrides, "data") or object
    bases = (base for base in classes("LightningDataModule") if issubclass(data, base))
    parser = _parser(namespace.LightningModule, next(bases, namespace.LightningDataModule))
    config = _parsed(parser, text, overrides)
    if "--print_config" in argv:
        if hasattr(sys.stdout, "reconfigure"):
            # What is printed is a config, and those are UTF-8 in every locale.
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        print(parser.dump(config), end="")
        return
    if config.sweep.grid is None and config.sweep.pools == 1:
        _fit(parser, config, namespace)
        return

    def plan(changes: Sequence[str], pool: int) -> PlannedStudy:
        point = _parsed(parser, text, [*overrides, *changes])
        if point.trainer.fast_dev_run:
            raise SetupError("`trainer.fast_dev_run` makes no study, so a sweep would have no figures. Turn it off.")
        if point.generalization.runs == 0:
            raise SetupError("A sweep compares studies, and `generalization.runs` is 0. Make it 4 or more.")
        point.generalization.seed = whole_number("generalization.seed", point.generalization.seed, 0) + pool
        # If the data is itself a draw, a pool of all of it would be the same pool every time.
        if isinstance(point.data.get("init_args.seed"), int):
            point.data.init_args.seed += pool
        point.sweep, point.trainer.logger = parser.get_defaults().sweep, False
        # A study's folder is named by its config, and sharing a sweep must not train it again.
        del point.generalization["share_examples"], point.generalization["verbose"]
        GeneralizationCallback(**_instantiated(parser, point, "generalization"))

        def study(folder: Path) -> None:
            point.generalization.out = folder
            _fit(parser, point, namespace)

        return PlannedStudy(
            text=parser.dump(point),
            value_of=lambda key: point.get(key, point.get(_with_init_args(key))),
            inspect=partial(inspect_studies, partial(_fit_with, parser, point, namespace)),
            run=study,
        )

    if config.generalization.out is not None:
        raise SetupError("A sweep makes a folder per study, so `generalization.out` has no use. Set `sweep.out`.")
    run_sweep(
        Sweep(**config.sweep), plan, partial(_wandb_loggers, parser, config), config.generalization.share_examples
    )


def _parsed(parser: ArgumentParser, text: str, overrides: Sequence[str]) -> Namespace:
    """The config's text with the command line's overrides, checked against the classes that it names."""
    try:
        config = parser.parse_args([f"--config={text}\n", *overrides])
    except RecursionError as error:
        raise SetupError("The config refers to itself. Check each alias (`*name`).") from error
    except ArgumentError as error:
        undecoded = [as_utf8(flag) for flag in overrides if as_utf8(flag) != flag]
        if undecoded:
            raise SetupError(f"This locale cannot read the flag {undecoded[0]}. Set PYTHONUTF8=1.") from error
        raise parser_error(error) from error
    # The parser imports the modules that the config names, and lets their errors through.
    except Exception as error:
        raise failure("The config does not work", error) from error
    for section in SECTIONS:
        if not isinstance(config[section], Namespace):
            raise SetupError(f"`{section}` must hold keys with their values, one per line, not {config[section]!r}.")
    whole_number("seed_everything", config.seed_everything, 0, most=2**32 - 1)
    for name in ("max_epochs", "max_steps", "limit_train_batches"):
        if config.trainer[name] == 0:
            raise SetupError(f"`trainer.{name}` is 0, so nothing would be trained or measured. Raise it.")
    if config.trainer.default_root_dir is not None:
        config.trainer.default_root_dir = str(local_path("trainer.default_root_dir", config.trainer.default_root_dir))
    return config


def _parser(module: type, datamodule: type) -> ArgumentParser:
    parser = ArgumentParser(
        prog="gencallbacks run", usage=_USAGE, description=config_choices(), exit_on_error=False, allow_abbrev=False
    )
    parser.add_argument("--config", action="config", help=SUPPRESS)
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds the initial weights and your training.")
    # A default of None here would make them Optional, and every error would be reported for None too.
    parser.add_subclass_arguments(module, "model", required=True, default=SUPPRESS)
    parser.add_subclass_arguments(datamodule, "data", required=True, default=SUPPRESS)
    parser.add_class_arguments(namespace_of(module).Trainer, "trainer", instantiate=False)
    parser.add_class_arguments(GeneralizationCallback, "generalization", instantiate=False, skip=_NOT_IN_CONFIG)
    parser.add_class_arguments(Sweep, "sweep", instantiate=False)
    # Keys are printed in the order of their defaults, and a sweep names its folders by a digest of that text.
    parser.set_defaults({"model": None, "data": None})
    parser.set_defaults({"generalization.strict": True, "trainer.logger": False, "trainer.enable_checkpointing": False})
    return parser


def _instantiated(parser: ArgumentParser, config: Namespace, section: str | None = None) -> Any:
    """The config with an object in place of each class that it names, or only one section of it."""
    config = config if section is None else Namespace({section: config[section]})
    with refusing("A class in the config does not take its arguments"):
        built = parser.instantiate(config)
    return built if section is None else built[section]


def _as_list(value: object) -> list[Any]:
    """A Trainer's argument that takes one thing or several, as a list. It is empty for None, True and False."""
    return value if isinstance(value, list) else [] if isinstance(value, bool | None) else [value]


def _prevent_login_prompt(config: Namespace) -> None:
    """Give each `WandbLogger` in the config an offline `mode`, if it would otherwise ask for a login."""
    for logger in _as_list(config.trainer.logger):
        kind, options = locate(logger.class_path), {**logger.get("init_args", {}), **logger.get("dict_kwargs", {})}
        is_wandb = isinstance(kind, type) and issubclass(kind, logger_classes("WandbLogger"))
        online = not options.get("offline") and options.get("mode") not in OFFLINE_MODES
        mode = mode_without_prompt() if is_wandb and online else None
        if mode:
            logger.dict_kwargs = {**logger.get("dict_kwargs", {}), "mode": mode}


def _wandb_loggers(parser: ArgumentParser, config: Namespace) -> list[Any]:
    _prevent_login_prompt(config)
    loggers = _as_list(_instantiated(parser, config, "trainer").logger)
    return [logger for logger in loggers if is_logger(logger, "WandbLogger")]


def _fit(parser: ArgumentParser, config: Namespace, namespace: ModuleType) -> None:
    """Train and measure the config's model."""
    _fit_with(parser, config, namespace, GeneralizationCallback)


@lightning_silenced()
def _fit_with(
    parser: ArgumentParser, config: Namespace, namespace: ModuleType, make: Callable[..., GeneralizationCallback]
) -> None:
    """Fit the config's model, with the callback that `make` builds from the section `generalization`."""
    namespace.seed_everything(config.seed_everything, workers=True)
    _prevent_login_prompt(config)
    built = _instantiated(parser, config)
    # Nonsense arguments are refused before any data is read or downloaded.
    GeneralizationCallback(**built.generalization)
    test_loader = None
    adopt_datamodule(namespace, built.data)
    if is_overridden("test_dataloader", built.data, namespace.LightningDataModule):
        with refusing("The `data` section does not work"):
            built.data.prepare_data()
            built.data.setup("test")
            test_loader = built.data.test_dataloader()
    callback = make(**built.generalization, test_loader=test_loader)
    arguments = {**built.trainer, "callbacks": [*_as_list(built.trainer.callbacks), callback]}
    with refusing("The `trainer` section does not work"):
        trainer = namespace.Trainer(**arguments)
    with refusing("The training or its study failed"):
        trainer.fit(built.model, datamodule=built.data)


def _named_class(text: str, overrides: Sequence[str], section: str) -> type | None:
    """The class of a section. The parser can only be built once the Lightning package of that is known."""
    named = None
    with suppress(yaml.YAMLError):
        named = yaml.safe_load(text).get(section)
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument(f"--{section}", f"--{section}.class_path", dest="paths", action="append", nargs="?", default=[])
    paths = [named.get("class_path") if isinstance(named, dict) else named, *early.parse_known_args(overrides)[0].paths]
    for path in reversed(paths):
        try:
            kind = locate(path) if isinstance(path, str) else None
            if isinstance(kind, type):
                return kind
        except ErrorDuringImport as error:
            raise SetupError(f"`{section}.class_path` cannot be imported: {error}") from error
    return None


def _with_init_args(key: str) -> str:
    """A key in its long form: `model.lr` stands for `model.init_args.lr`."""
    return re.sub(r"^(model|data)\.(?!init_args|class_path)", r"\1.init_args.", key)
