"""A run's folder, whose files are written whole or not at all."""

import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from data import InputError

MODEL_FILES = ("model.pt", "results.json")
PREDICTION_FILES = ("predictions.csv", "embeddings.npz")
OUTPUT_FILES = MODEL_FILES + PREDICTION_FILES
PARTIAL = ".partial"  # the new files' folder, while they are written
WHOLE = ".whole"  # and once all are
Writers = Mapping[str, Callable[[IO[bytes]], object]]  # for each file's name, what writes it


@contextmanager
def claim(folder: Path, names: Sequence[str], overwrite: bool) -> Iterator[None]:
    """Make sure now that these files can be written later, and keep other processes out until then."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if sys.platform != "win32":
                import fcntl

                lock = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, lock)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"another process is writing to {folder}; choose another folder") from None
                except OSError:  # a file system without locks
                    pass
            _move_in(folder)  # a process may have been killed in the middle of this
            shutil.rmtree(folder / PARTIAL, ignore_errors=True)
            (folder / PARTIAL).mkdir()
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error.strerror}") from None
        stack.callback(shutil.rmtree, folder / PARTIAL, ignore_errors=True)
        for name in names:
            if (folder / name).is_dir():
                raise InputError(f"{folder} cannot be used: {name} in it is a folder")
            if (folder / name).exists() and not overwrite:
                raise InputError(f"{folder} already holds {name}; choose another folder, or set `overwrite`")
        if any(folder.glob("*__*__*.csv")):
            raise InputError(f"{folder} holds a dataset, whose reader would take predictions.csv for a type")
        yield


def write(folder: Path, writers: Writers) -> None:
    """Write these files into a claimed folder. One rename decides whether the old ones or the new ones count."""
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread gets signals
            before = signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, before))
            stack.callback(signal.signal, signal.SIGINT, before)  # the first Ctrl-C lets the saving finish
        try:
            (folder / PARTIAL).mkdir(exist_ok=True)
            for name, writer in writers.items():
                with (folder / PARTIAL / name).open("wb") as file:
                    writer(file)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"{' and '.join(writers)} cannot be written to {folder}: {error}") from None
        (folder / PARTIAL).rename(folder / WHOLE)
        _move_in(folder)


def _move_in(folder: Path) -> None:
    if (folder / WHOLE / "model.pt").exists():  # no file of an old model may stand beside the new one
        for name in OUTPUT_FILES[1:]:
            (folder / name).unlink(missing_ok=True)
    for name in OUTPUT_FILES:
        with suppress(FileNotFoundError):
            (folder / WHOLE / name).replace(folder / name)
    shutil.rmtree(folder / WHOLE, ignore_errors=True)


def find_model(folder: Path) -> Path:
    """The newest whole model.pt. The results.json that belongs to it, if any, stands beside it."""
    for path in (folder, folder / WHOLE / "model.pt", folder / "model.pt"):
        if path.is_file():
            return path
    raise InputError(f"{folder} holds no model.pt; name the `out` folder of a training run")
