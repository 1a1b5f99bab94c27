"""Running the command line inside the test's process."""

import numpy as np
import pytest
from PIL import Image

from eqtrain.cli import main


def command(*args):
    """Text is split into words. Anything else, such as a path, is one word."""
    main([word for arg in args for word in (arg.split() if type(arg) is str else [str(arg)])])


def refusal(capsys, *args):
    """The message with which a command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"[12]"):
        command(*args)
    return capsys.readouterr().err


def picture(path):
    with Image.open(path) as image:
        return np.asarray(image)
