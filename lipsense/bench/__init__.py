"""`lipsense bench`: our code and its peers, timed side by side in one run."""

from collections.abc import Sequence

import torch
from tabulate import tabulate
from tqdm import tqdm

from lipsense.bench import certifiers, kernels, reasoning
from lipsense.devices import choose_device, describe


def report(suites: Sequence[str], shape: Sequence[int], device_name: str | None) -> None:
    device = choose_device(device_name)
    print(f"{describe(device)}; torch {torch.__version__}")
    if "kernels" in suites:
        cases = tqdm(kernels.cases(shape, device), desc="kernels", leave=False, disable=None)
        rows = [kernels.measure(case, shape, device) for case in cases]
        print(f"\nBillions of input-weight pairs a second; batch x in x out = {tuple(shape)}\n")
        print(tabulate(rows, "keys", "pipe", floatfmt=".2f", missingval="-"))
    if "certifiers" in suites:
        print("\nOne groupsort model at the quick preset's size, 28 x 28 inputs\n")
        print(tabulate(certifiers.measure(device), "keys", "pipe", floatfmt=".3f"))
    if "reasoning" in suites:
        print("\nMicroseconds for one sample's marginals\n")
        print(tabulate(reasoning.marginals(), "keys", "pipe", floatfmt=".2f"), end="\n\n")
        print(tabulate(reasoning.bounds(), "keys", "pipe", floatfmt=".3f"))
