"""The exceptions that mgdense raises."""


class MgdenseError(Exception):
    """Base of every mgdense exception."""


class ShapeError(MgdenseError, ValueError):
    """Shapes, axes or block sizes do not fit the operation."""


class BoundsError(ShapeError, IndexError):
    """An index lies outside the array."""


class InvalidDataError(MgdenseError, ValueError):
    """The values, or the file that should hold them, cannot be used."""


class OutOfMemoryError(MemoryError, MgdenseError):  # in the other order, it cannot be unpickled
    """A device could not hold what a step needs."""


class DeviceError(MgdenseError, RuntimeError):
    """A GPU or cluster is missing, unusable or has failed."""


class DataLostError(MgdenseError, RuntimeError):
    """Blocks are gone and cannot be recomputed."""


class TransferLost(DataLostError):
    """Data on its way from the client was lost, and the same call may succeed."""


class ContextError(MgdenseError, ValueError):
    """An array was used with another context's arrays, or after its context closed."""
