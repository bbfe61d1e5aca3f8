"""Skipping pairs against the dense kernels and the reference, on inputs built to defeat it."""

import math

import pytest
import torch
from torch.testing import assert_close

import lipkernels as lk
from lipkernels import reference
from lipkernels.cpu import cost, sparse
from lipkernels.cuda import skipping

SORTNET = [0.7, 0.2, 0.06, 0.03, 0.01]
BATCH, INPUTS, OUTPUTS = 150, 137, 19  # no block, word or vector divides them
QUIET = 70  # an input that no neuron of `trained` needs


def trained(batch=BATCH, inputs=INPUTS, outputs=OUTPUTS):
    """As after training, a few weights of each neuron lie far outside the inputs' range."""
    x, w = torch.rand(batch, inputs) * 2 - 1, torch.randn(outputs, inputs) / 4
    far = torch.rand(outputs, inputs).topk(14).indices
    w.scatter_(1, far, (torch.rand(far.shape) + 5) * torch.randn(far.shape).sign())
    w[:, QUIET] = 0
    return x, x + 0.1, w


def changed(edit):
    def make():
        edit(*(case := trained()))
        return case

    return make


def one_value(row, value):
    def edit(x, upper, w):
        x[row, QUIET] = upper[row, QUIET] = value

    return changed(edit)


def one_weight(value):
    return changed(lambda x, upper, w: w[-1, QUIET].fill_(value))


def mapped(function):
    return lambda: function(*trained())


def on_a_weight(x, upper, w):
    """Late samples sit on or near a neuron's weights, so its first list is far too short."""
    w[3] = w[3].clamp(-1, 1)
    x[-1], x[-2] = w[3], w[3] + 0.01 * torch.randn(INPUTS)
    upper.copy_(x + 0.1)


def falling_floors():
    """Each block of samples lies closer to every neuron, so all lists grow again and again."""
    x = torch.randn(1200, 1).sign() * torch.linspace(1, 0, 1200)[:, None]
    x = x * torch.rand(INPUTS).pow(4) * 3
    return x, x + 0.01, torch.randn(OUTPUTS, INPUTS) / 20


def tie_at_the_cut():
    """The first input ties with the best of the others in one sample, and never beats them."""
    x, w = torch.zeros(BATCH, INPUTS), torch.zeros(OUTPUTS, INPUTS)
    x[:-1, 1:] = 2
    x[-1, :2] = 1
    w[1::2, 1:] = 1
    return x, x.clone(), w


def one_dense_neuron():
    """More inputs than a CUDA block has threads, in two tiles, of which only one is left dense."""
    x, upper, w = trained(40, 270, 70)
    w[66] = 0
    return x, upper, w


CASES = {
    "trained": trained,
    "untrained": mapped(lambda x, upper, w: (x, upper, torch.randn_like(w))),
    "the first sample needs a quiet input": one_value(0, 9.0),
    "the last sample needs a quiet input": one_value(-1, -9.0),
    "only one upper bound needs it": changed(lambda x, upper, w: upper[129, QUIET].fill_(9)),
    "only one lower bound needs it": changed(lambda x, upper, w: x[127, QUIET].fill_(-9)),
    "the last input wins": changed(lambda x, upper, w: x[77, -1].fill_(-20)),
    "an outlier sample": changed(lambda x, upper, w: (x[5].mul_(1e4), upper[5].copy_(x[5]))),
    "a sample on a weight": changed(on_a_weight),
    "falling floors": falling_floors,
    "one dense neuron": one_dense_neuron,
    "ties": mapped(lambda *case: [tensor.round() for tensor in case]),
    "a tie at the cut": tie_at_the_cut,
    "all equal": mapped(lambda *case: [tensor * 0 for tensor in case]),
    "NaN in a quiet input": one_value(-1, math.nan),
    "negative NaN in a quiet input": one_value(40, -math.nan),
    "infinity in a quiet input": one_value(131, -math.inf),
    "NaN in a quiet weight": one_weight(-math.nan),
    "an infinite weight": one_weight(math.inf),
    "wide boxes": mapped(lambda x, upper, w: (x - 20, upper + 20, w)),
    "boxes of every width": mapped(lambda x, upper, w: (x, x + 9 * torch.rand(BATCH, 1), w)),
    "unequal ranges": mapped(lambda *case: [t * torch.logspace(-3, 3, INPUTS) for t in case]),
    "far from zero": mapped(lambda *case: [tensor + 3e6 for tensor in case]),
    "denormal": mapped(lambda *case: [tensor * 1e-41 for tensor in case]),
    "differences overflow": mapped(lambda x, upper, w: (x * 3e38, x * 3e38, w * 5e37)),
}
EXACT = {
    "linf": lambda x, upper, w: lk.distance(x, w),
    "interval": lambda *case: torch.stack(lk.distance_interval(*case)),
    "topk": lambda x, upper, w: lk.topk_distance(x, w, SORTNET),
    "topk interval": lambda *case: torch.stack(lk.topk_distance_interval(*case, SORTNET)),
}


def with_gradients(operator):
    def function(*case):
        leaves = [tensor.clone().requires_grad_() for tensor in case]
        y = operator(*leaves)
        grad = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 / 4 - 0.5
        return y, *torch.autograd.grad(y, leaves, grad, materialize_grads=True)

    return function


@pytest.fixture
def both_ways(device, monkeypatch):
    """Runs a function on the device with skipping forced on, and then off.

    On CUDA a list of over 100 leaves its tile to the dense kernel, so cases take both routes.
    There torch's scatters, which sum the gradients, keep one order only in deterministic mode.
    """

    def run(function, *tensors):
        for choice in True, False:
            monkeypatch.setattr(cost, "pays", lambda *_, choice=choice, **__: choice)
            monkeypatch.setattr(skipping, "longest_list", lambda *_, most=100 * choice: most)
            yield [result.cpu() for result in function(*(each.to(device) for each in tensors))]

    torch.use_deterministic_algorithms(device == "cuda")
    yield run
    torch.use_deterministic_algorithms(False)


kernels = pytest.mark.parametrize("device", ["numba", "emulated-cuda", "cuda"], indirect=True)


def same_bits(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in pairs)


@kernels
@pytest.mark.parametrize("name", CASES)
def test_skipping_changes_no_bit(both_ways, name):
    x, _, w = case = CASES[name]()
    found = []
    for operator in EXACT.values():
        skipped, dense = both_ways(with_gradients(operator), *case)
        assert same_bits(skipped, dense)
        found.append(skipped[0])
    expected = reference.distance(x, w, math.inf, None, 0), torch.stack(reference.interval(*case))
    flushed = 4e-38 * (name == "denormal")
    assert_close(found[:2], expected, atol=flushed, rtol=0, equal_nan=True)
    ranked = reference.ranked_sum(x, x, w, torch.tensor(SORTNET))
    assert_close(found[2], ranked, atol=flushed, rtol=3e-7, equal_nan=True)


@kernels
@pytest.mark.parametrize("operator", EXACT.values(), ids=EXACT)
def test_a_selection_that_overlooks_one_sample_is_caught(both_ways, monkeypatch, operator):
    def on_cpu(name, x, rows, mask=None, transposed=sparse.transposed):
        ends = torch.stack(x.detach()[:-1].aminmax(dim=0)).numpy()
        return transposed(name, x, rows, mask)._replace(ends=ends)

    def on_cuda(a, c, transposed=skipping.transposed):
        return *transposed(a, c)[:2], transposed(a[:-1], c[:-1])[2]

    monkeypatch.setattr(sparse, "transposed", on_cpu)
    monkeypatch.setattr(skipping, "transposed", on_cuda)
    case = CASES["the last sample needs a quiet input"]()
    assert not same_bits(*both_ways(with_gradients(operator), *case))


@kernels
@pytest.mark.parametrize(("p", "masked"), [(32, True), (256, False)])
@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_skipping_at_finite_p_stays_within_rounding(both_ways, device, make, p, masked):
    x, _, w = make()
    shape = -(-len(x) // lk.MASK_ROWS), x.shape[1]
    mask = torch.rand(shape, device=device) < 0.7 if masked else None
    operator = with_gradients(lambda x, w: lk.distance(x, w, p, mask=mask, tolerance=2**-24))
    skipped, dense = both_ways(operator, x, w)
    assert_close(skipped[0], dense[0], atol=1e-37, rtol=2e-6, equal_nan=True)
    assert_close(skipped[1:], dense[1:], atol=2e-6 * p, rtol=1e-6 * p, equal_nan=True)


@kernels
@pytest.mark.parametrize("tolerance", [1e-4, 0.1])
def test_the_stated_bound_on_what_a_tolerance_leaves_out(both_ways, tolerance):
    """Every small term is a little under the tolerance, which is the worst case."""
    p, x, w = 32, torch.zeros(BATCH, INPUTS), torch.zeros(OUTPUTS, INPUTS)
    w[:], w[:, :8] = 0.95 * tolerance ** (1 / p), 1
    (skipped,), (dense,) = both_ways(lambda x, w: [lk.distance(x, w, p, tolerance=tolerance)], x, w)
    assert (skipped < dense).all()
    assert (dense <= skipped * (1 + INPUTS * tolerance) ** (1 / p)).all()


@pytest.mark.parametrize("device", ["numba"], indirect=True)
@pytest.mark.parametrize(("p", "tolerance"), [(16, 0.3), (256, 2**-24)])
@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_a_smoothed_distance_has_the_exact_value_and_the_lp_gradient(both_ways, make, p, tolerance):
    x, _, w = make()
    ours = with_gradients(lambda x, w: lk.smoothed_distance(x, w, p, tolerance=tolerance).add_(0))
    smooth = with_gradients(lambda x, w: lk.distance(x, w, p, tolerance=tolerance))
    exact = reference.distance(x, w, math.inf, None, 0)
    for found, expected in zip(both_ways(ours, x, w), both_ways(smooth, x, w), strict=False):
        assert_close(found[0], exact, atol=4e-38, rtol=0, equal_nan=True)
        if tolerance < 1e-6:
            assert_close(found[1:], expected[1:], atol=2e-6 * p, rtol=1e-6 * p, equal_nan=True)


def by_reference(ends, layers):
    for w, bias in layers:
        ends = [end + bias for end in reference.interval(ends[0], ends[-1], w)]
    return ends


def stacks(x, upper, layers):
    found = lk.distance_stack(x, layers), *lk.distance_stack_interval(x, upper, layers)
    expected = by_reference([x], layers)[0], *by_reference([x, upper], layers)
    assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


def layers_after(x, w):
    """The first layer, a trained one and a narrow one. Each bias centres its outputs."""
    layers = []
    for weight in w, trained(1, INPUTS, 80)[2][:, : len(w)].contiguous(), torch.randn(3, 80):
        x = reference.distance(x, weight, math.inf, None, 0)
        layers.append((weight, -x.nan_to_num().median(0).values))
        x = x + layers[-1][1]
    return layers


@pytest.fixture
def stacked(monkeypatch):
    """Forces skipping on, and records whether each stack ran at once."""
    real, outcomes = sparse.stack, []

    def stack(*arguments):
        outcomes.append((result := real(*arguments)) is not None)
        return result

    monkeypatch.setattr(cost, "pays", lambda *_, **__: True)
    monkeypatch.setattr(sparse, "stack", stack)
    return outcomes


@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_a_stack_has_the_bits_of_its_layers(stacked, make):
    x, upper, w = make()
    stacks(x, upper, layers_after(x, w.repeat(5, 1)[:90]))
    assert len(stacked) == 2


@pytest.mark.parametrize("row", [0, 127, 128, 1023, 1024, 1199])
@pytest.mark.parametrize("sign", [-1, 1])
def test_one_sample_needs_a_quiet_input_inside_a_stack(stacked, row, sign):
    """Neuron QUIET copies input QUIET, so only its range tells the second layer to look."""
    x, upper, w = trained(1200, INPUTS, 90)
    w[QUIET], w[QUIET, QUIET] = 0, -50
    x[row, QUIET] = upper[row, QUIET] = 9 * sign
    stacks(x, upper, layers_after(x, w))
    assert stacked == [True, True]


@pytest.mark.parametrize("value", [math.nan, math.inf, -3e38])
@pytest.mark.parametrize("part", [0, 1], ids=["weight", "bias"])
@pytest.mark.parametrize("depth", range(3))
def test_a_stack_passes_on_values_that_are_not_ordinary(stacked, depth, part, value):
    x, upper, w = trained(outputs=90)
    layers = layers_after(x, w)
    layers[depth][part].view(-1)[QUIET if depth < 2 else -1] = value
    stacks(x, upper, layers)


def test_a_stack_with_a_dense_layer_inside_runs_one_layer_at_a_time(stacked):
    x, upper, w = trained(outputs=90)
    layers = layers_after(x, w)
    layers[1] = torch.zeros(200, 90), torch.zeros(200)
    stacks(x, upper + 9, [*layers[:2], (torch.randn(3, 200), torch.zeros(3))])
    assert not stacked[1]


def test_cost_picks_skipping_for_trained_weights_and_large_batches_only():
    x, _, w = trained(512, 512, 512)
    assert sparse.compute(sparse.LARGEST, x, x, w) is not None
    assert sparse.compute(sparse.LARGEST, x[:8], x[:8], w) is None
    assert sparse.compute(sparse.LARGEST, x, x, torch.zeros_like(w)) is None
    assert sparse.compute(sparse.INTERVAL, x - 9, x + 9, w) is None


def test_a_smoothed_distance_can_be_changed_in_place_when_only_its_value_skips(monkeypatch):
    monkeypatch.setattr(cost, "pays", lambda *arguments, **_: arguments[5:] == (1,))
    monkeypatch.setattr("lipkernels.cpu.direct.distance", lambda *_: None)
    x, w = torch.randn(70, 40, requires_grad=True), torch.randn(4, 40)
    lk.smoothed_distance(x, w, 8, tolerance=1e-9).add_(1).sum().backward()
    assert_close(x.grad, torch.autograd.grad(torch.cdist(x, w, 8).sum(), x)[0], atol=1e-4, rtol=0)
