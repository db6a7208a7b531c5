"""What the commands share: progress lines, exit statuses, output folders and the allocator."""

from __future__ import annotations

import ctypes
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from data import InputError

# A fresh tensor costs a page fault every 4 kB, which is more than most operations on it. So the
# commands ask for huge pages, and ask glibc to reuse freed memory. Libraries must not.
ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def tune_allocator() -> None:
    for name, value in ALLOCATOR.items():
        os.environ.setdefault(name, value)
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # glibc read its two variables before Python started
            for parameter, name in ((-1, "MALLOC_TRIM_THRESHOLD_"), (-3, "MALLOC_MMAP_THRESHOLD_")):
                ctypes.CDLL(None).mallopt(parameter, int(os.environ[name]))


class Progress:
    """Standard error: one updating line on a terminal, and a line every 10 seconds elsewhere."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet, self.live, self.last = quiet, sys.stderr.isatty(), -float("inf")

    def say(self, text: str) -> None:
        if not self.quiet:
            print("\r\033[K" * self.live + text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        print("\r\033[K" * (self.live and not self.quiet), end="", file=sys.stderr, flush=True)

    def update(self, text: str) -> None:
        if not self.quiet and time.monotonic() - self.last > (0.1 if self.live else 10):
            self.last = time.monotonic()
            if self.live:
                print("\r\033[K" + text[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
            else:
                self.say(text)


def prepare_folder(folder: Path, names: Sequence[str], overwrite: bool) -> None:
    """Make sure now that these files can be written later, and that none is lost by it."""
    for name in names:
        if (folder / name).is_dir():
            raise InputError(f"--out {folder} cannot be used: {name} in it is a folder")
        if (folder / name).exists() and not overwrite:
            raise InputError(f"{folder} already holds {name}; choose another --out, or add --overwrite")
    if any(folder.glob("*__*__*.csv")):
        raise InputError(f"--out {folder} holds a dataset, whose reader would take predictions.csv for a node type")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--out {folder} cannot be written: {error.strerror}") from None


def run_command(command: Callable[[], int | None]) -> int:
    """Run a command, and turn what a user can cause into one message and an exit status."""
    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        status = command() or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        Progress().say("interrupted")
        return 130
    except (InputError, OSError) as error:
        Progress().say(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        Progress().say("error: out of memory; try a smaller --hidden or --head-dim, or --max-neighbors")
    return 2
