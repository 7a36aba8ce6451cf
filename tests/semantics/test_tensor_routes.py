"""Every tensor call, as Python spells it and as REST does, against one expected layout."""

import dataclasses

import pytest

import tensorwell as tw
from semantics.support import layout, refused
from tensorwell_core.operations import OPERATIONS, copies, factories, in_place, views

# The route's verb: Python's call, the body, and the shape, strides and offset that PyTorch gives.
# `x` is arange(24.).view(2, 3, 4)[:, 1:, None], `m` a 3 by 2 matrix, and `s` the store.
X = ((2, 2, 1, 4), (12, 4, 4, 1), 4)
PACKED = ((2, 2, 1, 4), (8, 4, 4, 1), 0)
MATRIX = ((3, 2), (2, 1), 0)
SIZE = {"shape": [3, 2]}
ON_STORE = {
    "empty": ("s.empty(3, 2)", SIZE, MATRIX),
    "zeros": ("s.zeros(size=(3, 2), dtype='int8')", SIZE | {"dtype": "int8"}, MATRIX),
    "ones": ("s.ones([3, 2])", SIZE, MATRIX),
    "full": ("s.full((3, 2), 2j)", SIZE | {"fill_value": {"real": 0, "imag": 2}}, MATRIX),
    "empty_strided": (
        "s.empty_strided((3, 2), (1, 5))",
        SIZE | {"strides": [1, 5]},
        ((3, 2), (1, 5), 0),
    ),
    "empty_permuted": (
        "s.empty_permuted((3, 2), (1, 0))",
        SIZE | {"physical_layout": [1, 0]},
        ((3, 2), (1, 3), 0),
    ),
    "tensor": ("s.tensor([1, float('inf')])", {"data": [1, "inf"]}, ((2,), (1,), 0)),
    "arange": ("s.arange(1, 1.3, 0.1)", {"start": 1, "end": 1.3, "step": 0.1}, ((4,), (1,), 0)),
    "linspace": ("s.linspace(0, 1, 3)", {"start": 0, "end": 1, "steps": 3}, ((3,), (1,), 0)),
    "eye": ("s.eye(3, 2)", {"n": 3, "m": 2}, MATRIX),
    "rand": ("s.rand(3, 2, seed=1)", SIZE | {"seed": 1}, MATRIX),
    "randn": ("s.randn(3, 2, seed=1)", SIZE | {"seed": 1}, MATRIX),
    "randint": ("s.randint(9, (3, 2), seed=1)", SIZE | {"high": 9, "seed": 1}, MATRIX),
    "randperm": ("s.randperm(5, seed=1)", {"n": 5, "seed": 1}, ((5,), (1,), 0)),
}
ON_X = {
    "empty_like": ("s.empty_like(x)", {}, PACKED),
    "zeros_like": ("s.zeros_like(x)", {}, PACKED),
    "ones_like": ("s.ones_like(x)", {}, PACKED),
    "full_like": ("s.full_like(x, 2)", {"fill_value": 2}, PACKED),
    "new_empty": ("x.new_empty(3, 2)", SIZE, MATRIX),
    "new_empty_strided": (
        "x.new_empty_strided((3, 2), (2, 1))",
        SIZE | {"strides": [2, 1]},
        MATRIX,
    ),
    "view": ("x.view(2, -1)", {"shape": [2, -1]}, ((2, 8), (12, 1), 4)),
    "view_as": ("x.view_as(x)", {"other": "x"}, X),
    "reshape": ("x.reshape(-1)", {"shape": [-1]}, ((16,), (1,), 0)),
    "reshape_as": ("x.reshape_as(x)", {"other": "x"}, X),
    "flatten": ("x.flatten(1)", {"start_dim": 1}, ((2, 8), (12, 1), 4)),
    "unflatten": (
        "x.unflatten(-1, (2, 2))",
        {"dim": -1, "sizes": [2, 2]},
        ((2, 2, 1, 2, 2), (12, 4, 4, 2, 1), 4),
    ),
    "squeeze": ("x.squeeze()", {}, ((2, 2, 4), (12, 4, 1), 4)),
    "unsqueeze": ("x.unsqueeze(0)", {"dim": 0}, ((1, 2, 2, 1, 4), (24, 12, 4, 4, 1), 4)),
    "permute": ("x.permute(3, 0, 2, 1)", {"dims": [3, 0, 2, 1]}, ((4, 2, 1, 2), (1, 12, 4, 4), 4)),
    "transpose": ("x.transpose(0, 3)", {"dim0": 0, "dim1": 3}, ((4, 2, 1, 2), (1, 4, 4, 12), 4)),
    "movedim": (
        "x.movedim(0, -1)",
        {"source": 0, "destination": -1},
        ((2, 1, 4, 2), (4, 4, 1, 12), 4),
    ),
    "expand": ("x.expand(2, -1, 3, 4)", {"shape": [2, -1, 3, 4]}, ((2, 2, 3, 4), (12, 4, 0, 1), 4)),
    "expand_as": ("x.expand_as(x)", {"other": "x"}, X),
    "narrow": (
        "x.narrow(3, 1, 2)",
        {"dim": 3, "start": 1, "length": 2},
        ((2, 2, 1, 2), (12, 4, 4, 1), 5),
    ),
    "select": ("x.select(0, -1)", {"dim": 0, "index": -1}, ((2, 1, 4), (4, 4, 1), 16)),
    "diagonal": ("x.diagonal()", {}, ((1, 4, 2), (4, 1, 16), 4)),
    "unfold": (
        "x.unfold(3, 3, 1)",
        {"dimension": 3, "size": 3, "step": 1},
        ((2, 2, 1, 2, 3), (12, 4, 4, 1, 1), 4),
    ),
    "as_strided": (
        "x.as_strided((3, 2), (2, 1), 0)",
        SIZE | {"strides": [2, 1], "offset": 0},
        MATRIX,
    ),
    "index": ("x[1, ..., ::3]", {"index": "1,...,::3"}, ((2, 1, 2), (4, 4, 3), 16)),
    "contiguous": ("x.contiguous()", {}, PACKED),
    "clone": (
        "x.clone(memory_format=channels_last)",
        {"memory_format": "channels_last"},
        ((2, 2, 1, 4), (8, 1, 8, 2), 0),
    ),
    "to": ("x.to(int8, non_blocking=True)", {"dtype": "int8"}, PACKED),
    "resize": ("x.resize_(5, 5)", {"shape": [5, 5]}, ((5, 5), (5, 1), 4)),
    "resize_as": ("x.resize_as_(m)", {"template": "m"}, ((3, 2), (2, 1), 4)),
    "reserve": ("x.reserve_(200)", {"nbytes": 200}, X),
    "touch": ("x.touch_()", {}, X),
    "fill": ("x.fill_(float('-inf'))", {"value": "-inf"}, X),
    "zero": ("x.zero_()", {}, X),
    "copy": ("x.copy_(s.tensor([4, 3, 2, 1]))", {"source": [4, 3, 2, 1]}, X),
    "uniform": ("x.uniform_(1, 2, seed=1)", {"low": 1, "high": 2, "seed": 1}, X),
    "normal": ("x.normal_(1, 2, seed=1)", {"mean": 1, "std": 2, "seed": 1}, X),
    "random": ("x.random_(3, 9, seed=1)", {"low": 3, "high": 9, "seed": 1}, X),
    "bernoulli": ("x.bernoulli_(0.3, seed=1)", {"p": 0.3, "seed": 1}, X),
}
CASES = [
    *((f":{verb}", *case) for verb, case in ON_STORE.items()),
    *((f"/x:{verb}", *case) for verb, case in ON_X.items()),
    ("/m:t", "m.t()", {}, ((2, 3), (1, 2), 0)),
    ("/m:append", "m.append_([7, 8])", {"source": [7, 8]}, ((4, 2), (2, 1), 0)),
    ("/m:view", "m.view(int8)", {"dtype": "int8"}, ((3, 8), (8, 1), 0)),
    ("/m:fill", "m.assign_((0, 1), 9)", {"index": "0,1", "value": 9}, MATRIX),
    ("/m:copy", "m.assign_(1, [8, 9])", {"index": "1", "source": [8, 9]}, MATRIX),
    ("/m:view_as", "m.view_as(wide)", {"other": "wide"}, ((2, 3), (3, 1), 0)),
    ("/wide:reshape_as", "wide.reshape_as(m)", {"other": "m"}, MATRIX),
    ("/row:expand_as", "row.expand_as(m)", {"other": "m"}, ((3, 2), (0, 1), 2)),
]


def operands(s):
    """`s` is a store, or torch."""
    m = s.tensor([[1.0, 2], [3, 4], [5, 6]])
    wide = s.arange(6.0).view(3, 2).t()
    return {"x": s.arange(24.0).view(2, 3, 4)[:, 1:, None], "m": m, "wide": wide, "row": wide[:, 1]}


def evaluate(call, s, tensors):
    names = {name: getattr(s, name, name) for name in ("int8", "channels_last")}
    return eval(call, {"s": s} | names | tensors)


def facts(tensor):
    return layout(tensor), tensor.dtype, tensor.capacity, tensor.seed, tensor.tobytes()


def test_every_operation_has_a_case():
    modules = {module.__name__ for module in (copies, factories, in_place, views)}
    routed = {
        op for op, kind in OPERATIONS.items() if kind.has_route and kind.__module__ in modules
    }
    assert {route.partition(":")[2] for route, *_ in CASES} == routed


def test_calls_give_the_expected_layouts(store):
    for _, call, _, expected in CASES:
        assert layout(evaluate(call, store, operands(store))) == expected, call


def test_the_expected_layouts_are_pytorchs():
    torch = pytest.importorskip("torch")
    for _, call, _, expected in CASES:
        if not any(ours in call for ours in ("append_", "reserve_", "touch_", "assign_")):
            spelled = call.replace(", seed=1", "").replace("'int8'", "int8")
            assert layout(evaluate(spelled, torch, operands(torch))) == expected, call


@pytest.mark.parametrize(("route", "call", "body", "expected"), CASES, ids=[c[0] for c in CASES])
def test_a_route_does_what_the_call_does(http, server, route, call, body, expected):
    with tw.open(server.directory) as store:
        named = {name: store.link(name, tensor) for name, tensor in operands(store).items()}
        response = http.post(f"/v1/tensors{route}", json=body)
        assert response.is_success, response.text
        answer = response.json()
        assert (tuple(answer["shape"]), tuple(answer["strides"]), answer["offset"]) == expected

        twins = operands(store)
        assert facts(store[answer["name"]]) == facts(evaluate(call, store, twins))
        assert [facts(store[name]) for name in named] == list(map(facts, twins.values()))


def test_digest_and_stats_routes(http, server):
    with tw.open(server.directory) as store:
        x = store.empty(3, name="x").assign_(0, 2)
        assert http.post("/v1/tensors/x:digest").json() == {"digest": x.digest()}
        assert http.post("/v1/tensors/x:stats").json() == dataclasses.asdict(x.stats())


def test_a_route_that_could_give_a_view_honours_the_device(http):
    http.post("/v1/tensors", json={"name": "x", "shape": [4]}).raise_for_status()
    answer = http.post("/v1/tensors/x:reshape", json={"shape": [2, 2], "device": "meta"}).json()
    assert (answer["device"], answer["shape"]) == ("meta", [2, 2])


def test_views_share_memory_and_copies_do_not(store):
    for route, call, _, _ in CASES:
        if route.startswith("/x:") and not call.partition("(")[0].endswith("_"):
            tensors = operands(store)
            evaluate(call, store, tensors).fill_(-1)
            is_view = OPERATIONS[route[3:]].__module__ == views.__name__
            shares = is_view or route in ("/x:flatten", "/x:reshape_as")
            assert (tensors["x"].stats().min == -1) == shares, call


def test_a_call_with_nothing_to_do_returns_the_tensor_itself(store):
    x = store.ones(2, 3).t()
    assert x.to("float32", "cpu") is x.to(x) is x.flatten(1) is x
    assert x.to(memory_format="contiguous_format") is x
    assert x.to(copy=True) is not x
    assert (y := x.contiguous()).contiguous() is y
    assert y.to(x.to("int8", "meta")).device == "meta"


def test_sizes_are_given_exactly_once(store):
    x = store.ones(2)
    for call in (store.empty, x.resize_, x.view, lambda: store.empty(2, size=(3,))):
        with refused("give the sizes once"):
            call()
    assert x.shape == (2,)


def test_metadata_and_data(store):
    x = store.tensor([[1, 2, 3], [4, 5, 6]], "int16").t()
    assert (x.size(), x.size(-1), x.stride(0), x.ndim, x.dim(), len(x)) == ((3, 2), 2, 1, 2, 2, 3)
    assert (x.numel(), x.nbytes, x.element_size(), x.is_contiguous()) == (6, 12, 2, False)
    assert [row.tolist() for row in x] == x.numpy().tolist() == [[1, 4], [2, 5], [3, 6]]
    assert x[0].tobytes() == b"\1\0\4\0"
    assert (x[2, 1].item(), "abc"[x[0, 0]], x[x[0, 0], 0].item()) == (6, "b", 2)
    with refused("exactly one element"):
        x.item()
    with pytest.raises(IndexError, match="out of range"):
        x.size(2)
