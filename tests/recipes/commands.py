"""Running the command line inside the test's process."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

from eqtrain.cli import main


def command(*args):
    """Text is split into words. Anything else, such as a path, is one word."""
    words = [word for arg in args for word in (arg.split() if type(arg) is str else [str(arg)])]
    # The command tunes malloc for its whole process, which here is shared with other tests.
    with mock.patch("eqtrain._base.process.keep_freed_memory"):
        main(words)


def refusal(capsys, *args):
    """The message with which a command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"^[12]$"):
        command(*args)
    return capsys.readouterr().err


def picture(path):
    with Image.open(path) as image:
        return np.asarray(image)
