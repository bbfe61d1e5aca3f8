import os
from pathlib import Path

import pytest
import torch
from PIL import Image

from lipsense.data import load_dataset


@pytest.fixture(autouse=True, scope="module")
def threads(request):
    """Parallel workers get a core each, except where the kernels' own threads are under test."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        count = 2 if request.path.parent.name == "kernels" else 1
        os.environ["OMP_NUM_THREADS"] = str(count)
        torch.set_num_threads(count)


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
    from lipsense.bounds.lirpa.compat import auto_lirpa
    from lipsense.errors import InputError

    try:
        return auto_lirpa()
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture
def folder(tmp_path, digits):
    """A small data set of three digits, as class folders of 8 x 8 images."""
    for part, split in ("train", digits.train[::10]), ("test", digits.test[::10]):
        for index, (image, label) in enumerate(zip(split.x, split.y.tolist(), strict=True)):
            if label < 3:
                path = tmp_path / "set" / part / ["=zero", "one $_", "two"][label] / f"{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray((image[0] * 255).byte().numpy()).resize((8, 8)).save(path)
    return tmp_path / "set"
