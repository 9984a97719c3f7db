"""Loads an object that a job names as `path/file.py:name` or `package.module:name`."""

import difflib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import JobError


def load_object(target: str, *, by_value: bool = True) -> Any:
    """The named object. A file may import the files beside it.

    cloudpickle sends by value what it cannot find in `sys.modules`. With `by_value`, a file and its
    siblings are taken out again, so that their functions reach workers on nodes that lack the files.
    """
    place, _, name = target.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise JobError(f"{target!r} names no object. Write path/file.py:name or package.module:name.")
    is_file = place.endswith(".py") or "/" in place
    if is_file and not (place.endswith(".py") and Path(place).expanduser().is_file()):
        raise JobError(f"{place}: Python file not found (from {target!r}).")
    try:
        found: Any = _run_file(Path(place), by_value) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if (
            not is_file
            and isinstance(error, ModuleNotFoundError)
            and f"{place}.".startswith(f"{error.name}.")
        ):
            raise JobError(f"There is no module {place!r}. For a file, write {place}.py:{name}.") from None
        raise JobError(f"{place} failed as it was imported:\n{user_traceback(error)}") from None
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            near = difflib.get_close_matches(part, public, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It has: {', '.join(public[:20]) or 'nothing'}."
            raise JobError(f"{place} has no {name!r}. {hint}")
        found = getattr(found, part)
    return found


def load_file(path: str) -> ModuleType:
    """As `load_object` without `by_value`, for a whole file."""
    return sys.modules[load_object(f"{path}:__name__", by_value=False)]


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is the user's."""
    ours = (
        str(Path(__file__).parents[1]),
        "<frozen",
        *(str(Path(m.__file__ or "").parent) for m in _plumbing()),
    )
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code.co_filename.startswith(ours):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def _plumbing() -> list[ModuleType]:
    return [sys.modules[name] for name in ("importlib", "asyncio") if name in sys.modules]


def _run_file(path: Path, by_value: bool) -> ModuleType:
    path = path.expanduser().resolve()
    folder, before = str(path.parent), set(sys.modules)
    # Under its own name, the file's functions can go to a multiprocessing pool.
    own_name = not by_value and path.stem.isidentifier() and _origin(path.stem) in (None, path)
    if own_name and path.stem in sys.modules:  # so that the tools of one file share its globals
        return sys.modules[path.stem]
    name = path.stem if own_name else f"_user_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        spec.loader.exec_module(module)
    finally:
        # From now on the folder comes last, so that its files cannot shadow our own imports.
        if folder in sys.path:
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
        if by_value:
            for new in set(sys.modules) - before:
                if new == name or _is_sibling(new, path.parent, before):
                    del sys.modules[new]
    return module


def _origin(name: str) -> Path | None:
    """The file that `import name` would run."""
    found = importlib.util.find_spec(name)
    return Path(found.origin or name).resolve() if found else None


def _is_sibling(name: str, folder: Path, before: set[str]) -> bool:
    top = name.partition(".")[0]
    if top in before or top == "planner":
        return False
    module = vars(sys.modules[name]) if isinstance(sys.modules[name], ModuleType) else {}
    file = Path(module.get("__file__") or "")
    if not module.get("__file__"):  # a folder without __init__.py
        return name == top and (folder / top).is_dir() and "__path__" in module
    return file.suffix == ".py" and (file == folder / f"{top}.py" or file.is_relative_to(folder / top))
