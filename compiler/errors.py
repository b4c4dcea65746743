"""The errors and warnings that specjit gives on purpose. Each names the place, the value and the remedy."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compiler.quoting import visible

if TYPE_CHECKING:
    from compiler.frontend.completion import Completion


class Error(Exception):
    """Base class of every error that a user's input can cause. Its text is safe to print."""

    def __str__(self) -> str:
        return visible(super().__str__(), keep="\n")


class SpecError(Error):
    """A spec, a family, a checkpoint scheme or a `config.json` is wrong."""


class CheckpointError(Error):
    """Weights are missing, unreadable, or do not fit the spec."""


class CapabilityError(Error):
    """The options ask for something that this device, or a kernel, cannot do."""


class RequestError(Error):
    """A prompt or a sampling setting cannot be served."""

    completions: "Sequence[Completion | None]" = ()
    """From a batch in which a request failed midway: the result of each, and None for those that failed."""


class NumericalError(RequestError):
    """A request's logits are NaN or infinite."""


class PromptTooLong(RequestError):
    """Clients of the server shorten a conversation when they get this."""


def warn(message: str) -> None:
    """A `UserWarning` that is safe to print, at the line that called into specjit."""
    warnings.warn(visible(message, keep="\n"), skip_file_prefixes=(str(Path(__file__).parent),))
