"""Kernels in forked workers, in Python threads, with nowhere to cache, and without CuPy."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import lipkernels
import lipsense


def python(code, cwd=None, **environment):
    prelude = """
        import torch, lipkernels
        torch.manual_seed(0)
        x = torch.randn(2000, 256)
        def sorts():
            expected = x.view(-1, 2).sort(descending=True).values.view_as(x)
            return torch.equal(lipkernels.group_sort(x), expected)
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(code)]
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"} | environment
    return subprocess.check_output(command, cwd=cwd, text=True, env=environment).split()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_dataloader_worker_runs_kernels_after_its_parent():
    assert python("""
        torch.set_num_threads(2)
        print(sorts())
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        print(*torch.utils.data.DataLoader([0], collate_fn=lambda _: sorts(), **options))
    """) == ["True", "True"]


def test_two_python_threads_share_numbas_workqueue():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        torch.set_num_threads(2)
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(lambda _: lipkernels.group_sort(x)[0, 0].item(), range(200)))
        print(set(found) == {x[0, :2].max().item()}, sorts())
    """
    assert python(code, NUMBA_THREADING_LAYER="workqueue") == ["True", "True"]


def test_an_install_with_nowhere_to_write_a_cache(tmp_path):
    """A file stands where each cache folder would be, because permissions do not stop root."""
    for package in lipkernels, lipsense:
        source, no_cache = Path(package.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, tmp_path / source.name, ignore=no_cache)
    for module in list(tmp_path.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    code = """
        import lipsense
        kb = lipsense.KnowledgeBase.parse("Rain")
        print(lipkernels.__file__, lipkernels.distance(x[:1], x[:1]).item(), kb.marginals().item())
    """
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(home))
    where, *results = python(code, tmp_path, **places)
    assert Path(where).is_relative_to(tmp_path)
    assert results == ["0.0", "0.5"]


def test_a_gpu_without_cupy_says_how_to_install_it(monkeypatch, capsys):
    from lipkernels import dispatch
    from lipsense.devices import choose_device

    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    dispatch.for_device.cache_clear()
    with pytest.raises(ImportError, match="pip install cupy-cuda12x"):
        dispatch.for_device("cuda")
    assert choose_device(None).type == "cpu"
    assert "pip install cupy-cuda12x" in capsys.readouterr().err
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    with pytest.raises(lipsense.InputError, match="pip install cupy-cuda12x"):
        choose_device("cuda")
