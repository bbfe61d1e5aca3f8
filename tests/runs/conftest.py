import pytest
from PIL import Image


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
