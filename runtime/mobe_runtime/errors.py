"""The one error type for faults that the user can mend."""


class MobeError(Exception):
    """Bad input or a lack of resources. The message names the file, tensor or option."""
