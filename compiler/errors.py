"""The errors that specjit raises on purpose. Each names the place, the value and the remedy."""


class Error(Exception):
    """Base class of every error that a user's input can cause."""


class SpecError(Error):
    """A spec, a family, a checkpoint scheme or a `config.json` is wrong."""


class CheckpointError(Error):
    """Weights are missing, unreadable, or do not fit the spec."""


class CapabilityError(Error):
    """The options ask for something that this device, or a kernel, cannot do."""


class RequestError(Error):
    """A prompt or a sampling setting cannot be served."""
