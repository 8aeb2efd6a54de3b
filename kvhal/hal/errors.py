"""What can go wrong on a device. A caller's own mistake is a plain `ValueError`."""


class HalError(RuntimeError):
    """The base of every error that a caller could not foresee."""


class UnavailableError(HalError):
    """The platform, feature or kernel does not exist here. The message says why."""


class DeviceError(HalError):
    """The device or its driver failed an operation."""


class OutOfMemoryError(DeviceError):
    """Device or host memory could not be allocated."""


class WaitTimeoutError(HalError, TimeoutError):
    """A wait ran out of time. The work is not cancelled and may still touch its memory."""
