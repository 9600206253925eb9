"""Judge many random programs: `python -m tests.programs --count 20000`. Exits with 1 if any fails."""

import argparse
import sys

import torch
from tqdm import tqdm

from tests.programs.generator import generate
from tests.programs.survey import Survey


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of programs")
    parser.add_argument("--sources", type=int, default=3, help="the number of failures to print as source")
    parser.add_argument("--no-shrink", action="store_true", help="leave failing programs whole, which is quicker")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    seeds = range(arguments.start, arguments.start + arguments.count)
    if len(seeds) == 1:
        print(generate(seeds[0]).source())
    survey = Survey(tqdm(seeds, disable=None), shrinking=not arguments.no_shrink)
    failures = survey.worst_first()
    for failure in failures[: arguments.sources]:
        print(failure)
    for failure in failures:
        print(f"{failure.headline()}\n    {failure.verdict.detail.strip().splitlines()[-1][:200]}")
    print(survey.summary())
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
