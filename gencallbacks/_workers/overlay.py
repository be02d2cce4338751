"""A private view of the file system: it reads like the real one, and every change stays in a scratch folder."""

import os
import shutil
import uuid
from pathlib import Path

# The targets of a mirror's links begin with this, which tells them from links that a copy has made.
_MARK = "/."


class Overlay:
    """Translates real paths into the paths that a copy uses in their place.

    The first change in a directory mirrors it: the view gets a directory with one symbolic link per real entry.
    From then on, removing or renaming an entry acts on its link, and writing replaces the link by a private file.

    Args:
        scratch: The only folder that is really changed.
        unchanged_since: When the user's fit began. A file that is older has only been read by it.

    Attributes:
        folder: Where the mirrors are kept, each under its own absolute path. It is made when first needed.
        made: The directories that the copy has asked to make.
    """

    def __init__(self, scratch: Path, unchanged_since: float = 0) -> None:
        self._scratch, self._unchanged_since = scratch, unchanged_since
        self.folder = scratch / uuid.uuid4().hex[:8]
        self.made: set[str] = set()
        self._mirrored: set[Path] = set()

    def another(self, unchanged_since: float | None) -> "Overlay":
        return Overlay(self._scratch, unchanged_since or self._unchanged_since)

    def is_scratch(self, path: str) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._scratch)

    def is_writable(self, path: str) -> bool:
        """Whether a copy may change this path itself: in the scratch folder, or a device."""
        parts = Path(os.path.realpath(path)).parts
        return self.is_scratch(path) or (parts[1:2] in (("dev",), ("proc",)) and parts[1:3] != ("dev", "shm"))

    def is_only_read(self, path: str) -> bool:
        """Whether this is a file of the user's that neither their fit nor this copy has changed."""
        source = self.to_read(path)
        is_users = os.path.isfile(source) and not self.is_writable(source)
        return is_users and os.path.getmtime(source) < self._unchanged_since

    def to_read(self, path: str) -> str:
        """The file that holds what the copy expects at this path."""
        real = self._if_touched(path)
        if real is None:
            return path
        return os.path.realpath(self._mirror_of(real))

    def to_inspect(self, path: str) -> str:
        """As `to_read`, but a link that the user or the copy has made is not followed."""
        real = self._if_touched(path)
        if real is None:
            return path
        entry = os.path.join(os.path.realpath(self._mirror_of(real.parent)), real.name)
        target = os.readlink(entry) if os.path.islink(entry) else ""
        return target.removeprefix(_MARK) if target.startswith(f"{_MARK}/") else entry

    def is_mirror(self, path: str) -> bool:
        """Whether a directory is one of the view's, whose entries may be links that the copy must not see."""
        return Path(self.to_read(path)).is_relative_to(self.folder)

    def to_create(self, path: str) -> str:
        """The place of a new directory or link. If the name is taken, the system refuses it without any mirror."""
        taken = self.to_read(path)
        return taken if os.path.exists(taken) else self.to_relink(path)

    def to_relink(self, path: str) -> str:
        """The entry to remove or rename. It may be a link to the real file, so it must not be written."""
        real = self._real(path)
        if self.is_writable(str(real)):
            return path
        # A directory must be a directory in the view too, or it could be removed like a file.
        is_directory = os.path.isdir(self.to_read(path)) and not os.path.islink(self.to_inspect(path))
        self._mirror_down_to(real.parent)
        self._mirror_down_to(real if is_directory else real.parent)
        return str(self._mirror_of(real))

    def to_replace(self, path: str) -> str:
        """A private file whose content is about to be thrown away."""
        return self._private(path, keep=False)

    def to_change(self, path: str) -> str:
        """A private file or directory with the content that the copy expects."""
        return self._private(path, keep=True)

    def _private(self, path: str, keep: bool) -> str:
        """Replace the view's link at this path by a thing of its own. `keep` copies a file's content into it."""
        if self.is_writable(str(self._real(path))):
            return path
        entry = Path(self.to_relink(path))
        if entry.is_symlink():
            target = entry.resolve()
            entry.unlink()
            if target.is_dir():
                self._fill(entry, target)
            elif keep and target.is_file():
                shutil.copy2(target, entry)
        return str(entry)

    def _real(self, path: str) -> Path:
        """The absolute path without links in its folder. Directory listings hand out paths inside the view."""
        whole = Path(os.path.abspath(path))
        if whole.is_relative_to(self.folder):
            return Path(whole.anchor, whole.relative_to(self.folder))
        return Path(os.path.realpath(whole.parent), whole.name)

    def _if_touched(self, path: str) -> Path | None:
        """The same, or None for a path that lies in no mirrored directory."""
        if not self._mirrored:
            return None
        real = self._real(path)
        return None if self._root_of(real) is None else real

    def _mirror_of(self, real: Path) -> Path:
        return self.folder / real.relative_to(real.anchor)

    def _root_of(self, real: Path) -> Path | None:
        """The outermost mirrored directory that holds the path. Without one, the view has not touched it."""
        return next((folder for folder in (*reversed(real.parents), real) if folder in self._mirrored), None)

    def _mirror_down_to(self, folder: Path) -> None:
        """Make each directory from the root down to `folder` a real directory of the view, in place of a link."""
        root = self._root_of(folder)
        if root is None:
            root = next(each for each in (folder, *folder.parents) if each.is_dir())
            self._fill(self._mirror_of(root), root)
            self._mirrored.add(root)
        mirror = self._mirror_of(root)
        for name in folder.relative_to(root).parts:
            mirror /= name
            # Links that the copy has made itself stay links, unless they lead out of the view.
            if mirror.is_symlink() and mirror.is_dir() and not mirror.resolve().is_relative_to(self.folder):
                target = mirror.resolve()
                mirror.unlink()
                self._fill(mirror, target)

    def _fill(self, mirror: Path, real: Path) -> None:
        """Link each real entry. One that is there already leads to a directory that was mirrored earlier."""
        mirror.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in os.listdir(real):
            if not os.path.lexists(mirror / name):
                os.symlink(f"{_MARK}{real / name}", mirror / name)
            elif real / name not in self._mirrored:
                self._fill(mirror / name, real / name)
