"""The manual's tables that repeat docstrings, for those who read it without building it.

After you change a summary, `python -m tests.docs.tables` writes them again.
"""

import inspect
import re
from pathlib import Path

import eqtrain as et
from tests.docs.pages import PAGES
from tests.promises import interface

SOURCE = Path(et.__file__).parent
API_ROW = re.compile(r"(?m)^\| \[?`et\.([\w.]+)`.*")


def summary_and_file(name, value):
    if getattr(value, "__module__", "").startswith("eqtrain"):
        return value.__doc__.partition("\n")[0], Path(inspect.getmodule(value).__file__)
    constant = rf'(?m)^{name.rpartition(".")[2]}\b.*\n"""(.*)"""'
    for file in SOURCE.rglob("*.py"):
        if found := re.search(constant, file.read_text(encoding="utf-8")):
            return found[1], file
    raise LookupError(f"{name} has no docstring.")


def api_page():
    """The page, with each row as the docstring of its name has it."""
    public = dict(interface.public_names())

    def row(found):
        summary, file = summary_and_file(found[1], public[f"eqtrain.{found[1]}"])
        link = f"../src/eqtrain/{file.relative_to(SOURCE).as_posix()}"
        return f"| [`et.{found[1]}`]({link}) | {summary} |"

    return API_ROW.sub(row, PAGES["api"].read_text(encoding="utf-8"))


REWRITERS = {"api": api_page}

if __name__ == "__main__":
    for page, rewrite in REWRITERS.items():
        PAGES[page].write_text(rewrite(), encoding="utf-8")
