"""The folder of one study."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock, Timeout

from gencallbacks._errors import SetupError, warn
from gencallbacks._report.report import EXAMPLES_FILE, EXPOSED_FILE, FILE, PAGE_FILE, ROWS_FILE, SUSPECTS_FILE
from gencallbacks._store import format_1
from gencallbacks._store.codec import decode
from gencallbacks._store.files import Damaged, read_record, write_json, write_record
from gencallbacks._store.identity import Fingerprint, study_name
from gencallbacks._store.records import (
    FORMAT,
    FunctionResults,
    Manifest,
    ModelRecord,
    Pictures,
    Pool,
    Record,
    Request,
    SharedStart,
)
from gencallbacks._store.validation import check_fields, check_plan
from gencallbacks._validation import local_path, whole_number

T = TypeVar("T")
JsonFile = TypeVar("JsonFile", Manifest, Request)
WEIGHTS_FILE, OWNER_FILE = "trained_model.pt", ".model"
# What a study writes after its manifest. Anything else in its folder may be the user's.
STUDY_FILES = (
    *("runs", "request.json", FILE, ROWS_FILE, PAGE_FILE, EXAMPLES_FILE, SUSPECTS_FILE, EXPOSED_FILE),
    *(f"{name}.safetensors" for name in ("pool", "model", "pictures", "functions", "start")),
)
_MEND_MANIFEST = "Restore it, or train the study again in another `out`."


class Store:
    """Reads and writes one study. Several processes may share it: a run, the manifest and the start have one
    writer, who holds their claim, and every file is replaced whole.

    Attributes:
        path: The folder.
        problems: For each file that was found unusable, the reason.
    """

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self.path = local_path("out", out).absolute()
        self.problems: dict[str, str] = {}
        # The lazy records that have passed their checksum, each with the state that its file had then.
        self._checked: dict[tuple[str, type], tuple[tuple[int, ...], object]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_checked": {}}

    def exists(self) -> bool:
        return (self.path / "manifest.json").exists()

    def differences(self, fingerprint: Fingerprint) -> list[str]:
        """The parts of the fingerprint in which the stored study is another one."""
        return [part for part, digest in fingerprint.items() if self.manifest.fingerprint.get(part) != digest]

    def has_only_a_model(self) -> bool:
        """Whether the folder has a report on the user's model, and no study. A study may still begin in it."""
        with suppress(OSError, ValueError, AttributeError):
            return not self.exists() and json.loads((self.path / "request.json").read_bytes()).get("runs") == 0
        return False

    def stored_format(self) -> int | None:
        """The format of the study, or of the report on a model alone. None if there is neither, or it is damaged."""
        name = "request.json" if self.has_only_a_model() else "manifest.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            return whole_number("format", json.loads((self.path / name).read_bytes())["format"], 1)
        return None

    def has_earlier_format(self) -> bool:
        """Whether the folder holds a study that opens, but cannot go on."""
        found = self.stored_format()
        return found is not None and found < FORMAT

    def why_it_cannot_go_on(self) -> str:
        """What the user is told about a study of an earlier format."""
        return (
            f"Another version of gencallbacks stored the study in {self.path}. It opens with "
            f"`gencallbacks report {self.path}`, but it cannot go on."
        )

    def check_format(self) -> None:
        """Refuse, without writing anything, a folder whose study has another format than this version writes."""
        found = self.stored_format()
        if found is None or found == FORMAT:
            return
        if found > FORMAT:
            raise self._later_format(found)
        raise SetupError(
            f"{self.why_it_cannot_go_on()} Nothing was changed. To start a new study, choose another `out`."
        )

    def check_for_model(self) -> None:
        """Refuse, without writing anything, a folder that cannot take a report on a model alone."""
        self.check_format()
        if self.exists():
            raise SetupError(f"{self.path} holds a study, whose report this one would replace. Choose another `out`.")
        self.check({})

    def check(self, fingerprint: Fingerprint, needed_bytes: int = 0) -> None:
        """Refuse, without writing anything, a folder that cannot take the study with these fingerprint parts."""
        self.check_format()
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise SetupError(f"A study cannot be stored in {self.path}: {nearest} is no writable folder. Change `out`.")
        try:
            with (
                tempfile.TemporaryDirectory(dir=nearest) as trial,
                FileLock(Path(trial, "lock"), fallback_to_soft=False),
            ):
                pass
        except (NotImplementedError, OSError) as error:
            raise SetupError(
                f"Files in {nearest} cannot be written and locked ({error}). Put `out` on another disk."
            ) from error
        # The trained weights are saved before the manifest, but after their owner.
        names = STUDY_FILES if (self.path / OWNER_FILE).exists() else (*STUDY_FILES, WEIGHTS_FILE)
        taken = [name for name in names if (self.path / name).exists()]
        if self.exists():
            differing = self.differences(fingerprint)
            if differing:
                raise SetupError(
                    f"{self.path} holds another study, which differs in its {', '.join(differing)}. Nothing was "
                    "changed. Choose another `out`, or leave `out` unset to get one folder per study. To resume "
                    "that study, run it with the same seed and settings."
                )
            # A damaged pool is named when the study needs it.
            with suppress(FileNotFoundError, Damaged):
                self._check_plan(self._read_lazily("pool", Pool))
        elif taken and not self.has_only_a_model():
            raise SetupError(f"{self.path} has no manifest.json, but holds {', '.join(taken)}. Choose another `out`.")
        needed_bytes -= sum(file.stat().st_size for file in self.path.glob("runs/*.safetensors"))
        free = shutil.disk_usage(nearest).free
        if needed_bytes > free:
            raise SetupError(
                f"The study needs about {needed_bytes / 1e6:,.1f} MB in {self.path}, and {free / 1e6:,.1f} MB are "
                "free. Free some space, put `out` on another disk, or lower `runs` or `n`."
            )

    def create(self, manifest: Manifest, fingerprint: Fingerprint) -> None:
        """Start the study, or join it if it is there."""
        # Before the claim, which leaves a lock file.
        self.check_format()
        with self.claim("manifest"):
            self.check(fingerprint)
            if not self.exists():
                write_json(self.path / "manifest.json", {"format": FORMAT, **asdict(manifest)})

    @cached_property
    def manifest(self) -> Manifest:
        return self._read_json("manifest.json", Manifest, _MEND_MANIFEST)

    def read_request(self) -> Request:
        return self._read_json("request.json", Request, "Run the training script again; finished runs are kept.")

    def write_request(self, request: Request) -> None:
        write_json(self.path / "request.json", {"format": FORMAT, **asdict(request)})

    def update_request(self, **changes: Any) -> None:
        self.write_request(replace(self.read_request(), **changes))

    def add_note(self, note: str) -> None:
        self.update_request(notes=list(dict.fromkeys([*self.read_request().notes, note])))

    @contextmanager
    def claim(self, name: str, seconds: float = math.inf) -> Iterator[bool]:
        """Hold the right to write `name`; gives False if another process keeps it for so many seconds.

        The system drops the lock when its holder dies, so a killed process blocks nobody.
        """
        (self.path / ".locks").mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".locks" / name, fallback_to_soft=False)
        try:
            lock.acquire(timeout=-1 if math.isinf(seconds) else max(seconds, 0))
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    def write(self, record: Record | Pool) -> None:
        """Store a run, or the pool. The caller holds its claim, so a partial file can only be a killed process's."""
        name = "pool" if isinstance(record, Pool) else f"runs/{record.job.name}"
        file = self._file(name)
        for partial in file.parent.glob(f".{file.name}.*.partial"):
            partial.unlink()
        write_record(file, record, self._name)
        self.problems.pop(f"{name}.safetensors", None)

    def read_pool(self) -> Pool | None:
        """None if it is missing or damaged. Its large arrays stay on the disk until they are asked for."""
        if self.has_earlier_format():
            reference = self._read(format_1.FILE, format_1.Reference, lazy=True)
            pool = None if reference is None else reference.pool()
        else:
            pool = self._read("pool", Pool, lazy=True)
        if pool is not None:
            self._check_plan(pool)
        return pool

    def pool_digest(self) -> str | None:
        """The digest of the examples that stored runs were measured on. If the pool is lost, the runs still have it."""
        pool = self.read_pool()
        if pool is not None:
            return pool.digest
        records = (self.read(name, None) for name in self._run_names())
        return next((record.pool_digest for record in records if record is not None), None)

    def lacks_pool(self) -> bool:
        """Whether runs are stored, but the file that they share is not there."""
        return not self.has_earlier_format() and bool(self._run_names()) and not self._file("pool").exists()

    def read(self, name: str, pool: Pool | None) -> Record | None:
        """A job's record, with large arrays on the disk. None if it is missing, damaged or of another pool."""
        record = self._read(f"runs/{name}", Record, lazy=True)
        if record is not None and pool is not None and record.pool_digest != pool.digest:
            self._note_problem(f"runs/{name}", "it was measured on other data")
            return None
        return record

    def read_all(self) -> tuple[Pool | None, list[Record]]:
        """The pool, and every sound record that was measured on it."""
        pool = self.read_pool()
        if pool is None:
            return None, []
        names = self._run_names()
        if self.has_earlier_format():
            reference = self._read_lazily(format_1.FILE, format_1.Reference)
            found = (self.read(name, None) for name in names if f"runs/{name}" != format_1.FILE)
            records = [reference.completed(record) for record in found if record is not None]
        else:
            records = list(filter(None, (self.read(name, pool) for name in names)))
        return pool, sorted(records, key=lambda record: (record.job.run, record.job.number))

    def write_model(self, record: ModelRecord) -> None:
        write_record(self._file("model"), record, self._name)

    def read_model(self) -> ModelRecord | None:
        return self._read("model", ModelRecord)

    def write_pictures(self, pictures: Pictures) -> None:
        write_record(self._file("pictures"), pictures, self._name)

    def read_pictures(self) -> Pictures:
        return self._read("pictures", Pictures) or Pictures()

    def write_functions(self, results: FunctionResults | None) -> None:
        """Store what the user's functions gave, or with None remove what earlier ones did."""
        if results is None:
            self._file("functions").unlink(missing_ok=True)
        else:
            write_record(self._file("functions"), results, self._name)

    def read_functions(self) -> FunctionResults:
        return self._read("functions", FunctionResults) or FunctionResults()

    def write_start(self, weights: SharedStart) -> None:
        write_record(self._file("start"), weights, self._name)

    def read_start(self) -> SharedStart | None:
        if not self._file("start").exists():
            return None
        weights = self._read("start", SharedStart)
        if weights is None:
            raise SetupError(f"The initial weights in {self._file('start')} are damaged. Restore it, or change `out`.")
        return weights

    @property
    def _name(self) -> str:
        return "model" if self.has_only_a_model() else study_name(self.manifest.fingerprint)

    def _check_plan(self, pool: Pool) -> None:
        try:
            check_plan(self.manifest, pool)
        except SetupError as error:
            raise SetupError(f"{self.path / 'manifest.json'} was changed: {error} {_MEND_MANIFEST}") from error

    def _run_names(self) -> list[str]:
        return sorted(file.stem for file in self.path.glob("runs/*.safetensors"))

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def _read(self, name: str, kind: type[T], lazy: bool = False) -> T | None:
        try:
            return self._read_lazily(name, kind) if lazy else read_record(self._file(name), kind, self._name)
        except FileNotFoundError:
            return None
        except Damaged as reason:
            self._note_problem(name, str(reason))
            return None

    def _read_lazily(self, name: str, kind: type[T]) -> T:
        """A record with its large arrays on the disk. Its file is checked again only if it has changed."""
        status = self._file(name).stat()
        state = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        known = self._checked.get((name, kind))
        if known is None or known[0] != state:
            known = self._checked[name, kind] = state, read_record(self._file(name), kind, self._name, lazy=True)
        return cast(T, known[1])

    def _note_problem(self, name: str, reason: str) -> None:
        if f"{name}.safetensors" not in self.problems:
            self.problems[f"{name}.safetensors"] = reason
            warn(f"{self._file(name)} is not used: {reason}. Training the study again redoes it.")

    def _read_json(self, name: str, kind: type[JsonFile], remedy: str) -> JsonFile:
        path = self.path / name
        if not self.exists() and not self.has_only_a_model():
            inside = sorted(str(file.parent) for file in self.path.glob("*/manifest.json"))
            hint = f"Name one of the studies in it: {', '.join(inside)}" if inside else "Name a study's `out` folder."
            raise SetupError(f"{self.path} is not a study: it has no manifest.json. {hint}")
        try:
            content: dict[str, object] = json.loads(path.read_bytes())
            found = whole_number("format", content.pop("format"), 1)
            if found <= FORMAT:
                stored = decode(kind, content, {})
                check_fields(stored)
                return stored
        except SetupError as error:
            raise SetupError(f"{path} is damaged: {error} {remedy}") from error
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(f"{path} is missing or damaged ({error!r}). {remedy}") from error
        raise self._later_format(found)

    def _later_format(self, found: int) -> SetupError:
        return SetupError(
            f"The study in {self.path} has store format {found}, and this version reads up to {FORMAT}. "
            "Upgrade gencallbacks to open it."
        )
