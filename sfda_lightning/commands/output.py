"""What the command prints: the library's messages in the shell's words, and none of Lightning's chatter."""

import logging
import re
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# The library speaks of Python calls. These have other words in a shell.
PHRASES = {
    r"ImageFolderDataModule\(root, labels=False\)": "--unlabelled",
    r"to the DataModule, as in ImageFolderDataModule\(root, (bits=\w+)\)": r"as in \1",
    r"Build one as you did before.*module=network\)": "Give the MODEL that you adapted, like nets.py:MyNet, and "
    "give this file as --weights",
    r" For a torchvision model you can pass weights=.*processor=\.": "",
    r" If these are classes, name them all in classes=\[\.\.\.\]\.": "",
    r"(,? with| and) classes=\[[^]]*\]( unless they are in the model's order)?": "",
    r"; model\.classes lists them all": "",
    r" See `model\.classes`\.": "",
    r"names in `model\.classes`": "the model's classes",
    r"^prior\b": "--present",
    r"the model's `absent`": "the model's file",
    r"setting='open' to the method": "--open-set",
    r"give ImageListDataModule ": "give ",
    r"raise batch_size": "raise --batch-size",
    r"Guide\(name, weights=that_file\)": "it as --guide-weights",
    r"call `check\(out, labels\)`": "run sfda check FOLDER LABELS",
    r"`adapt`": "sfda adapt",
    r"Only a model from Classifier.wrap has an original class": "This model has our own head, and so no original class",
    r"Build your own network, load the files into it, and pass it to Classifier.wrap": "Write a function that loads "
    "them into your network, and give it as MODEL with --weights none",
    r"Use save( or export_onnx|, export_onnx or unwrap)": "Export it as .safetensors or .onnx",
    r"call relist\(\) on the DataModule and start again": "start again",
    r"\b(same|[Aa]nother|this) call\b": r"\1 command",
}
RENAMED = {"num_workers": "workers", "prior": "present", "num_nodes": "nodes"}
ARGUMENT = re.compile(r"(?<![^\s(])(?:`(\w+)=?`|`?(\w+)=('[^']*'|\w+(?:\.\d+)?)?`?(?![\w/\\]|\.\w))")
CHATTY = ("lightning", "lightning.pytorch", "lightning.fabric", "torch.onnx", "torch.fx", "onnxscript", "onnx_ir")


def in_shell_words(message: str, options: Collection[str]) -> str:
    """`overwrite=True` becomes `--overwrite`, and so on for each argument that is among the `options`."""

    def as_option(match: re.Match[str]) -> str:
        name, value = match[1] or match[2], match[3]
        option = "--" + RENAMED.get(name, name).replace("_", "-")
        if option not in options:
            return match[0]
        if value in (None, "True", "False"):
            return option.replace("--", "--no-") if value == "False" else option
        return option + " " + ("none" if value == "None" else value.strip("'"))

    for python, shell in PHRASES.items():
        message = re.sub(python, shell, message)
    return ARGUMENT.sub(as_option, message)


def explained(error: Exception, options: Collection[str]) -> str:
    """What to tell the user. An error that we did not foresee also says how to find its cause."""
    message = in_shell_words(" ".join([str(error), *getattr(error, "__notes__", [])]), options)
    message = re.sub(r"\n+(?!  )", " ", message).strip()  # only a list keeps its lines
    if isinstance(error, OSError):
        message = re.sub(r"^\[Errno \d+\] ", "", message)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    raised_by_us = Path(frame.filename).is_relative_to(PACKAGE) and str(frame.line).startswith("raise ")
    if raised_by_us or isinstance(error, ValueError | OSError):
        return message
    if type(error).__name__ == "OutOfMemoryError":
        return "The device ran out of memory. Try a smaller --batch-size."
    return f"{type(error).__name__}: {message} (--traceback shows where)"


def is_first_process() -> bool:
    from lightning.pytorch.utilities import rank_zero_only

    return getattr(rank_zero_only, "rank", 0) == 0


def say(text: str) -> None:
    if is_first_process():
        print(text, flush=True)


def quiet_transformers() -> None:
    """No tables or bars while it loads and saves. A download keeps its bar."""
    import huggingface_hub.utils
    import transformers

    shows_downloads = not huggingface_hub.utils.are_progress_bars_disabled()
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):  # that the environment overrides this
        transformers.logging.disable_progress_bar()
    if shows_downloads:
        huggingface_hub.utils.enable_progress_bars()


class ShellFormatter(logging.Formatter):
    def __init__(self, options: Collection[str]) -> None:
        super().__init__(datefmt="%X")
        self.options = options

    def formatMessage(self, record: logging.LogRecord) -> str:
        start = "note:" if record.levelno == logging.WARNING else self.formatTime(record, self.datefmt)
        return f"{start} {in_shell_words(record.message, self.options)}"


@contextmanager
def quiet(options: Collection[str]) -> Iterator[None]:
    """The first process prints a line for each of our log messages, and for each warning that a user can act on."""
    from lightning.pytorch.utilities.warnings import PossibleUserWarning  # importing Lightning sets its loggers' levels

    handler, ours = logging.StreamHandler(sys.stderr), logging.getLogger("sfda_lightning")
    handler.setFormatter(ShellFormatter(options))
    handler.addFilter(lambda _: is_first_process())
    wanted = {logging.getLogger(name): logging.ERROR for name in CHATTY} | {ours: logging.INFO}
    earlier, propagated = {logger: logger.level for logger in wanted}, ours.propagate
    try:
        for logger, level in wanted.items():
            logger.setLevel(level)
        ours.addHandler(handler)
        ours.propagate = False
        with warnings.catch_warnings():
            for category in (PossibleUserWarning, FutureWarning, DeprecationWarning):
                warnings.simplefilter("ignore", category)
            note_once = cache(ours.warning)
            warnings.showwarning = lambda message, *_, **__: note_once(str(message))
            yield
    finally:
        ours.removeHandler(handler)
        ours.propagate = propagated
        for logger, level in earlier.items():
            logger.setLevel(level)
