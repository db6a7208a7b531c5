"""How a run talks, and what the commands share: exit statuses and the allocator."""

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
from hagnn_tools.settings import Config, names_in

Say = Callable[[str], None]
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
    """Standard error: one updating line on a terminal or in a notebook, and a line every 10 seconds elsewhere."""

    def __init__(self, quiet: bool = False, wait: bool = False) -> None:
        self.quiet = quiet
        self.live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.next = time.monotonic() + 2 * wait  # short work need not report
        self.width = shutil.get_terminal_size().columns - 1

    def write(self, text: str) -> None:
        if self.live:  # blanks wipe the last line, since old Windows consoles print escape codes
            text = f"\r{'':{self.width}}\r{text}"
        if not self.quiet:
            print(text, end="", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        self.write(text + "\n")

    def show(self, lines: Iterable[str]) -> None:
        """Results."""
        for line in lines:
            self.say(line)

    def update(self, text: str) -> None:
        if time.monotonic() >= self.next:
            self.next = time.monotonic() + (0.1 if self.live else 10)
            self.write(text[: self.width] if self.live else text + "\n")


class Console(Progress):
    """For the commands: results go to standard output, and messages name flags."""

    def say(self, text: str) -> None:
        super().say(with_flags(text))

    def show(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write("")
            print(with_flags(line), flush=True)


def with_flags(text: str) -> str:
    """Messages name keywords, as `lr` or `model="msgcn"`. This turns them into --lr and --model msgcn."""

    def flag(match: re.Match[str]) -> str:
        if match[1] not in names_in(Config) | {"out", "overwrite"}:
            return match[0]
        return f"--{match[1].replace('_', '-')} {match[2] or ''}".strip()

    return re.sub(r'`(\w+)(?:="(.*?)")?`', flag, text)


def out_of_memory(error: BaseException) -> bool:
    words = re.search("can't allocate memory|not enough memory|bad_alloc|out of memory", str(error), re.I)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(words))


def run_command(command: Callable[[], None]) -> int:
    """Run a command, and turn what a user can cause into one message and an exit status."""
    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        command()
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        Console().say("interrupted")
        return 130
    except (InputError, OSError) as error:
        Console().say(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        Console().say("error: out of memory; try a smaller `hidden` or `head_dim`, or `max_neighbors`")
    return 2
