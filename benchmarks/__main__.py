import importlib
import os
import platform
import sys

import jax

CASES = "loop", "vae", "randaugment", "heat_field", "particles", "loading"


def main(cases: list[str]) -> None:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(CASES)}.")
    versions = f"Python {platform.python_version()}, jax {jax.__version__}"
    print(f"{versions}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for case in cases or CASES:
        print()
        importlib.import_module(f"benchmarks.{case}").main()


if __name__ == "__main__":
    main(sys.argv[1:])
