"""An argument parser whose errors are one line, and the kinds of value that it reads."""

import argparse
import ast
import difflib
import itertools
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


class UsageError(ValueError):
    """A mistake in the command line that shows only once the library is loaded."""


class Parser(argparse.ArgumentParser):
    """Names the nearest option to a misspelt one, and prints no usage with an error."""

    @property
    def options(self) -> list[str]:
        return list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        if self.get_default("run"):  # a subcommand, which gets only its own words
            own = list(itertools.takewhile("--".__ne__, words))
            self._refuse_unknown(own)
            words[: len(own)] = _closed_lists_last(own) if own == words else own
        return super().parse_known_args(words, namespace)

    def _refuse_unknown(self, words: Sequence[str]) -> None:
        for name in (word.partition("=")[0] for word in words if re.match(r"--?[a-zA-Z][\w-]*(=|$)", word)):
            if not any(option.startswith(name) for option in self.options):
                nearest = difflib.get_close_matches(name, self.options, 1)
                advice = f"Did you mean {nearest[0]}?" if nearest else f"See {self.prog} --help."
                self.error(f"there is no option {name}. {advice}")


def _closed_lists_last(words: list[str]) -> list[str]:
    """argparse would take MODEL for one more value of `--classes FILE` or `--mean 0.5`, so these move to the end."""
    rest, front, back = list(words), list[str](), list[str]()
    while rest:
        count = 0
        if rest[0] in ("--mean", "--std"):
            count = len(list(itertools.takewhile(NUMBER.fullmatch, rest[1:])))
        elif rest[0] in ("--classes", "--keep", "--descriptions") and rest[1:] and names_a_file(rest[1]):
            count = 1
        (back if count else front).extend(rest[: count + 1])
        del rest[: count + 1]
    return front + back


def names_a_file(word: str) -> bool:
    """Whether a word is a file of entries, and not an entry itself."""
    with suppress(OSError):  # a description may be too long for a file's name
        return Path(word).expanduser().is_file() or (word.endswith((".txt", ".json")) and "=" not in word)
    return False


def entries(words: Sequence[str]) -> Any:
    """The words; or, where they name one file, its lines or its JSON."""
    if len(words) != 1 or not names_a_file(words[0]):
        return list(words)
    file = path(words[0])
    try:
        text = file.read_text("utf-8-sig")
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        found = json.loads(text) if file.suffix == ".json" else lines
    except ValueError as error:
        raise ValueError(f"{file} is not {'JSON' if file.suffix == '.json' else 'text'} in UTF-8: {error}") from error
    if not found or not isinstance(found, list | dict):
        raise ValueError(f"{file} lists nothing.")
    return found


def path(word: str) -> Path:
    return Path(word).expanduser()


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(word: str) -> int:
        if not word.isdecimal() or int(word) < least:
            raise argparse.ArgumentTypeError(f"give a whole number, {least} or more, not {word!r}")
        return int(word)

    return whole_number


def rate(word: str) -> float:
    if not float(word) > 0:
        raise argparse.ArgumentTypeError(f"give a number above 0, not {word!r}")
    return float(word)


def size(word: str) -> int | tuple[int, int]:
    if not (sides := re.fullmatch(r"(\d+)(?:[xX×,](\d+))?", word)):
        raise argparse.ArgumentTypeError(f"give a side, like 224, or HEIGHTxWIDTH, like 96x128, not {word!r}")
    return (int(sides[1]), int(sides[2])) if sides[2] else int(sides[1])


def device(word: str) -> dict[str, Any]:
    """The Trainer's arguments for one device."""
    if not (parts := re.fullmatch(r"(cpu|cuda|mps)(?::(\d+))?", word)):
        raise argparse.ArgumentTypeError(f"invalid device {word!r}: give cpu, cuda, cuda:N or mps")
    return {"accelerator": parts[1], "devices": [int(parts[2])] if parts[1] == "cuda" and parts[2] else 1}


def devices(word: str) -> int | str | list[int]:
    """The Trainer's `devices`."""
    if re.fullmatch(r"(\d+,)+\d*", word):
        return [int(number) for number in word.split(",") if number]
    return "auto" if word == "all" else at_least(1)(word)


def assignment(word: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is JSON, a Python literal, or else text."""
    name, equals, text = word.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"give NAME=VALUE, not {word!r}")
    readers: list[Callable[[str], Any]] = [json.loads, ast.literal_eval]
    for read in readers:
        with suppress(ValueError, SyntaxError):
            return name, read(text)
    return name, text
