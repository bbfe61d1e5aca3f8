from pathlib import Path

import pytest
import torch

from lipsense.data import load_dataset


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the outside reference files are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def digits():
    return load_dataset("mnist-5k")


@pytest.fixture(scope="session")
def lirpa():
    from lipsense.bounds.lirpa_compat import auto_lirpa
    from lipsense.errors import InputError

    try:
        return auto_lirpa()
    except InputError as error:
        pytest.skip(str(error))
