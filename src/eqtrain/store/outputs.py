"""Where a command may write: never over its inputs, nor unasked over somebody else's file."""

from collections.abc import Iterable
from pathlib import Path

from eqtrain._base import authorship, files
from eqtrain._base.errors import InputError
from eqtrain._base.paths import as_path
from eqtrain.store.folder import is_run_file_name


class Output:
    """A file that a command is to write. Make this before the work, and write inside its block.

    It refuses an input or a run's own file, as `output_path` does. Without `overwrite`, it also
    refuses any other file, unless that is still as such a block left it.

    >>> from pathlib import Path
    >>> with et.kit.Output(Path("scores.txt")) as path:
    ...     _ = path.write_text("0.9")
    >>> _ = et.kit.Output(path).path.write_text("0.9, which is good")
    >>> et.kit.Output(path)
    Traceback (most recent call last):
    eqtrain...InputError: scores.txt exists, and is not as eqtrain wrote it. Choose another...

    See also: `et.kit.replacing`, `et.data.write_csv`.
    """

    def __init__(
        self, path: Path, *, inputs: Iterable[Path | None] = (), overwrite: bool = False
    ) -> None:
        self.path = output_path(path, inputs=inputs)
        if not overwrite:
            authorship.require_own(self.path)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            authorship.record(self.path)


def output_path(path: Path, *, inputs: Iterable[Path | None]) -> Path:
    """Returns `path`, or raises an error if writing to it would destroy an input or a run's file.

    Call it before the work begins. `Output` also protects the user's other files.

    >>> from pathlib import Path
    >>> Path("labels.csv").touch()
    >>> et.kit.output_path(Path("labels.csv"), inputs=[Path("labels.csv")])
    Traceback (most recent call last):
    eqtrain...InputError: The output labels.csv is also an input. Choose another.

    See also: `et.kit.Output`, `et.kit.replacing`.
    """
    path = as_path(path)
    sources = (x for x in map(as_path, filter(None, inputs)) if type(x) is type(path))
    if path.exists() and any(x.exists() and path.samefile(x) for x in sources):
        raise InputError(f"The output {path} is also an input. Choose another.")
    if is_run_file_name(path) and files.is_run(path.parent):
        raise InputError(f"The output {path} is one of the run's own files. Choose another.")
    return path
