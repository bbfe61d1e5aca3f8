import shutil
import sys

import pytest
import torch

from emulation import Emulator
from lipkernels import cuda, dispatch, reference


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("the CUDA emulation needs Linux and a C++ compiler")
    return Emulator(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(params=["numba", "reference", "emulated-cuda", "cuda"])
def device(request, monkeypatch):
    """Serves float32 tensors with each implementation in turn, and names their device."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        pytest.importorskip("cupy")
        return "cuda"
    if request.param == "reference":
        monkeypatch.setattr(reference, "CHUNK_PAIRS", 5000)
        monkeypatch.setattr(dispatch, "for_device", lambda kind: reference)
    elif request.param == "emulated-cuda":
        monkeypatch.setattr(cuda.runtime, "launch", request.getfixturevalue("emulator").launch)
        monkeypatch.setattr(dispatch, "for_device", lambda kind: cuda)
    return "cpu"
