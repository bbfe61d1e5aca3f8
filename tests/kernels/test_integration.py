"""How the kernels sit in torch: registration, errors, threads, memory, streams and compilers."""

import io
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch

import lipkernels as lk
from emulation import kernel_names
from lipkernels import cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.check_output(command, text=True, env=os.environ | environment).split()


def test_operators_meet_torchs_contract():
    x, w = torch.randn(5, 6, requires_grad=True), torch.randn(3, 6, requires_grad=True)
    upper, ops = (x + 1).detach().requires_grad_(), torch.ops.lipkernels
    blocks = torch.randn(4, 2, 3, requires_grad=True)
    for operator, arguments in [
        (ops.distance, (x, w, 8.0, None, 0.0)),
        (ops.distance, (x, w, math.inf, None, 0.0)),
        (ops.interval, (x, upper, w)),
        (ops.ranked_sum, (x, upper, w, torch.tensor([0.7, 0.3]))),
        (ops.permute_groups, (blocks.detach(), blocks, False)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: lk.distance(x, x, 3), "power of two"),
        (lambda x: lk.distance(x, x[:, :2]), r"\[4, 3\] and \[4, 2\]"),
        (lambda x: lk.distance(x[0], x), r"\[batch, in\]"),
        (lambda x: lk.distance(x, x.double()), "dtype"),
        (lambda x: lk.distance(x.long(), x.long()), "floating"),
        (lambda x: lk.distance(x[:, :0], x[:, :0]), "at least one"),
        (lambda x: lk.distance(x, x, 8, mask=x > 0), "mask"),
        (lambda x: lk.distance(x, x, 8, tolerance=1), "tolerance"),
        (lambda x: lk.smoothed_distance(x, x, 3), "power of two"),
        (lambda x: lk.distance_stack(x, [(x, x[:, 0])] * 2), r"\[4, 4\] and \[4, 3\]"),
        (lambda x: lk.distance_stack_interval(x + 1, x, [(x, x[:, 0])]), "lower <= upper"),
        (lambda x: lk.distance_interval(x + 1, x, x), "lower <= upper"),
        (lambda x: lk.topk_distance(x, x, [0.25] * 4), "1 to 3"),
        (lambda x: lk.topk_distance(x, x, [-1.0]), "negative"),
        (lambda x: lk.group_sort(x, 2), "do not divide"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(torch.randn(4, 3))


def test_threads_follow_torch_and_leave_it_alone():
    assert python(
        """
        import torch, lipkernels
        from lipkernels.cpu import panels
        x = torch.randn(70, 90, requires_grad=True)
        results = []
        for count in 1, 3:
            torch.set_num_threads(count)
            y = lipkernels.distance(x, x[:50] * 2, 8)
            far = torch.rand(300, 600, generator=torch.manual_seed(0)).pow(60).mul(9)
            near = far.flip(1).div(9).requires_grad_()
            z = lipkernels.distance(near, far.requires_grad_(), 64, tolerance=0.01)
            results.append([y, z, *torch.autograd.grad(y.sum() + z.sum(), (x, near, far))])
            with torch.no_grad():
                layers = [(w, -w.amax(1)) for w in (far, far[:, :300] + 0)]
                results[-1] += lipkernels.distance_stack_interval(near, near + 0.1, layers)
            print(panels.threads(), torch.get_num_threads())
        print(all(map(torch.equal, *results)))
    """,
        NUMBA_NUM_THREADS="4",
    ) == ["1", "1", "3", "3", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_memory_stays_linear():
    """One tensor of every pair would take 54 GB here, and 4 GB in the float64 case."""
    (grown,) = python("""
        import torch, lipkernels
        from lipsense.cli.bench.timing import status_megabytes
        def work(batch, width, dtype):
            x, w = (torch.randn(n, width, dtype=dtype, requires_grad=True) for n in (batch, width))
            lipkernels.distance(x, w, 2).sum().backward()
            if dtype == torch.float32:
                lipkernels.distance(x, w).sum().backward()
                lipkernels.distance_interval(x, x + 1, w)
            return round(1024 * status_megabytes("VmHWM"))
        before = work(2, 2, torch.float32)
        work(128, 2048, torch.float64)
        print(work(512, 5120, torch.float32) - before)
    """)
    assert int(grown) < 1_000_000


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 processor")
def test_the_narrow_tile_for_processors_without_avx512():
    tests = [str(Path(__file__).with_name(f"test_{n}.py")) for n in ("operators", "skipping")]
    narrow = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    output = python(
        f"""
        import pytest
        from lipkernels.cpu import tile
        status = pytest.main([*{tests}, "-qk", "numba or stack", "-p", "no:cacheprovider"])
        print(tile.LANES, status.value)
    """,
        **narrow,
    )
    assert output[-2:] == ["8", "0"]


PROGRAMS = [
    *(cuda.distance_program(p, 4096, 4096) for p in (2, 8, 64, 1024, math.inf)),
    *(cuda.distance_program(p, 1, 1) for p in (8, math.inf)),
    *(cuda.ranked_program(k) for k in (1, 10, 32)),
    *(cuda.groups_program(size) for size in (2, 32)),
]


@pytest.mark.parametrize("architecture", ["75", "90"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda p: "{}={}".format(*p.constant))
def test_cupy_compiles_every_kernel_without_spills(program, architecture, monkeypatch, tmp_path):
    """Through CuPy's own compiler, which adds flags. Only loading the result needs a GPU."""
    compiler, loaded, log = pytest.importorskip("cupy").cuda.compiler, mock.Mock(), io.StringIO()
    monkeypatch.setattr(compiler, "function", mock.Mock(Module=lambda: loaded))
    for name, value in vars(compiler).items():  # remembering a result by device needs a driver
        if hasattr(value, "__wrapped__"):
            monkeypatch.setattr(compiler, name, value.__wrapped__)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.chdir(tmp_path)
    options = *cuda.runtime.OPTIONS, "--ptxas-options=-v"
    compiler._compile_module_with_cache(program.source, options, arch=architecture, log_stream=log)
    names, (binary,) = kernel_names(program), loaded.load.call_args.args
    assert names
    assert all(name.encode() in binary for name in names)
    assert log.getvalue().count(" 0 bytes spill stores") == len(names)


def test_cupy_takes_a_stream_by_its_bare_handle():
    """Torch 2.9's streams offer nothing more."""
    cupy = pytest.importorskip("cupy")
    assert cupy.cuda.Stream.from_external(cuda.runtime._Stream(0)).ptr == 0


def test_cupy_loads_with_no_writable_home(tmp_path):
    pytest.importorskip("cupy")
    (home := tmp_path / "home").touch()
    code = "import os, lipkernels.cuda as c; c.runtime._cupy(); print(os.environ['CUPY_CACHE_DIR'])"
    (temporary,) = python(code, HOME=str(home), CUPY_CACHE_DIR="")
    assert not Path(temporary).exists()


def test_numbas_cache_notices_an_edit_to_another_file(tmp_path):
    (tmp_path / "caller.py").write_text(
        "import setting\nfrom lipkernels.jit import compiler\n"
        "@compiler(setting.__file__)\ndef value(): return setting.VALUE"
    )
    for value in "1", "22":
        (tmp_path / "setting.py").write_text(f"VALUE = {value}")
        code = f"import sys; sys.path.append({str(tmp_path)!r}); import caller"
        assert python(f"{code}; print(caller.value())") == [value]


@needs_gpu
def test_crossed_bounds_give_nan_on_a_gpu():
    x, w = torch.randn(2, 4, device="cuda"), torch.randn(3, 4, device="cuda")
    upper = x + torch.tensor([[1], [-1]], device="cuda")
    for end in lk.distance_interval(x, upper, w):
        assert end.isnan().tolist() == [[False] * 3, [True] * 3]


@needs_gpu
@pytest.mark.parametrize("index", range(max(1, torch.cuda.device_count())))
def test_kernels_on_a_gpu_use_the_tensors_device_and_torchs_stream(index):
    pytest.importorskip("cupy")
    x, w = torch.randn(300, 200), torch.randn(100, 200)
    device = torch.device("cuda", index)
    late, there, weights = torch.zeros(300, 200, device=device), x.to(device), w.to(device)
    lk.distance(late, weights)
    torch.cuda.synchronize(device)
    side = torch.cuda.Stream(device)
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # on any other stream the kernel would read zeros
        y = lk.distance(late.copy_(there), weights)
    side.synchronize()
    assert torch.equal(y.cpu(), lk.distance(x, w))
    assert torch.equal(lk.distance(there, weights), y)  # while another device is current
