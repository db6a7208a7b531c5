"""What the commands share: progress lines, exit statuses and the allocator."""

import atexit
import ctypes
import gc
import io
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from data import InputError

# A fresh tensor costs a page fault every 4 kB, which is more than most operations on it. So the
# commands ask for huge pages, and ask glibc to reuse freed memory. Libraries must not.
ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@cache
def tune_allocator() -> None:
    gc.freeze()  # or the collector would walk through all of torch's objects, time and again, and at the exit
    atexit.register(gc.freeze)
    for name, value in ALLOCATOR.items():
        os.environ.setdefault(name, value)
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # glibc read its two variables before Python started
            for parameter, name in ((-1, "MALLOC_TRIM_THRESHOLD_"), (-3, "MALLOC_MMAP_THRESHOLD_")):
                ctypes.CDLL(None).mallopt(parameter, int(os.environ[name]))


class Progress:
    """Standard error: one updating line on a terminal, and a line every 10 seconds elsewhere."""

    def __init__(self, quiet: bool = False, wait: bool = False) -> None:
        self.quiet, self.live = quiet, sys.stderr.isatty()
        self.last = time.monotonic() + (2 if self.live else -8) if wait else -float("inf")  # short work need not report

    def say(self, text: str) -> None:
        if not self.quiet:
            print("\r\033[K" * self.live + text, file=sys.stderr, flush=True)

    def say_all(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.say(line)

    def show(self, lines: Iterable[str]) -> None:
        """Results, on standard output."""
        for line in lines:
            print("\r\033[K" * self.live, end="", file=sys.stderr, flush=True)
            print(line, flush=True)

    def update(self, text: str) -> None:
        if not self.quiet and time.monotonic() - self.last > (0.1 if self.live else 10):
            self.last = time.monotonic()
            if self.live:
                print("\r\033[K" + text[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
            else:
                self.say(text)


def out_of_memory(error: BaseException) -> bool:
    words = re.search("can't allocate memory|not enough memory|bad_alloc|out of memory", str(error), re.I)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(words))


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
        if not out_of_memory(error):
            raise
        Progress().say("error: out of memory; try a smaller --hidden or --head-dim, or --max-neighbors")
    return 2
