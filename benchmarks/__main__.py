"""Runs the benchmarks, each in a process of its own, and writes their table, JSON and chart."""

import argparse
import os
from pathlib import Path

from benchmarks import reporting
from benchmarks.measuring import Figure, in_new_process

CASES = {
    "small": "a small model in every loop and library",
    "large": "an MLP, a ResNet and a ViT that are bound by their arithmetic",
    "startup": "importing, and where the time of a first run goes",
    "commands": "every command, cold and warm, on few images and on many",
    "compiling": "the first step of deep models, beside plain `filter_jit`",
    "accuracy": "from a command to 90% on Fashion-MNIST, beside Keras and PyTorch",
    "ensemble": "a sweep as one ensemble, and as runs in turn",
    "vae": "the VAE's step beside its literal form",
    "randaugment": "RandAugment beside computing every operation",
    "heat_field": "the heat field's decoder beside its literal form",
    "particles": "GNS beside its literal form, and the neighbour search",
    "loading": "reading images",
    "formats": "a random batch from each container, at ten times the examples",
    "tables": "opening a large table of images",
    "checkpoints": "what saving costs",
    "memory": "the peak beside the floor's",
    "scaling": "ten times the leaves or the steps",
    "sharding": "bytes held and sent for each layout, on simulated devices",
}


def main() -> None:
    listing = "\n".join(f"  {name:13}{summary}" for name, summary in CASES.items())
    parser = argparse.ArgumentParser(
        "nox -s bench --",
        description=__doc__,
        epilog=f"cases:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", help="by default all")
    parser.add_argument(
        "--rounds", type=int, default=30, help="the turns of close contenders; others get a fifth"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="the folder")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    os.environ["EQTRAIN_BENCH_ROUNDS"] = str(options.rounds)
    machine, figures = in_new_process(reporting.describe_machine), []
    print(*(f"{name}: {value}" for name, value in machine.items()), sep="\n")
    for case in options.cases or CASES:
        found = [Figure(**fields) for fields in in_new_process(reporting.run_case, case)]
        print(reporting.table(found), flush=True)
        figures += found
        reporting.write(options.output, machine, figures)
    print(f"\nWrote results.json and results.png to {options.output}")


if __name__ == "__main__":
    main()
