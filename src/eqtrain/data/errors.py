"""An error that tells a program which reading options its message advises."""

from eqtrain._base.errors import InputError


class NeedsOption(InputError):
    """The data cannot be read until an option of `open_images` is set or corrected.

    Attributes:
        options: The keyword arguments that the message names. A program that offers them as flags
            can add how the flags are spelt.
    """

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options: tuple[str, ...] = options
