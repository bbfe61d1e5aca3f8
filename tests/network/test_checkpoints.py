"""`--weights` takes checkpoints as training scripts save them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lipsense import InputError
from lipsense.io.plugins import user_module


def plain():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 2)), nn.BatchNorm1d(2))


def parallel():
    return nn.DataParallel(plain()).cpu()


@pytest.mark.parametrize("key", [None, "state_dict", "model_state_dict", "model"])
@pytest.mark.parametrize("saved", [plain, parallel])
@pytest.mark.parametrize("loaded", ["plain", "parallel"])
def test_a_checkpoint_gives_its_weights(tmp_path, key, saved, loaded):
    state = {name: value + 1 for name, value in saved().state_dict().items()}
    others = {"epoch": 3, "model": "resnet", "optimizer": {"state": {0: torch.ones(1)}}}
    torch.save(others | {key: state} if key else state, tmp_path / "w.pt")
    module = user_module(f"{__name__}:{loaded}", tmp_path / "w.pt", "model")
    assert_close(list(module.state_dict().values()), list(state.values()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"model": {}, "state_dict": {}}, "state_dict and model"),
        (torch.ones(2), "no state dict"),
        ({0: torch.ones(2)}, "no state dict"),
        ({"net": {}}, "does not fit"),
    ],
)
def test_any_other_file_is_refused(tmp_path, content, cause):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(InputError, match=cause):
        user_module(f"{__name__}:plain", tmp_path / "w.pt", "model")
