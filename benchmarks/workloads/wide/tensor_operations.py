"""Factories, views, copies, in-place calls and reads."""

import hashlib
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from benchmarks.payloads import expect_close, expect_same_distribution
from benchmarks.workloads.wide.operation import Call, Operation, Way, mirrored
from benchmarks.workloads.wide.scenes import (
    BFLOAT16,
    EVERY,
    FLOAT8,
    FLOAT32,
    FLOATS,
    LARGE,
    NARROW,
    ODD,
    PACKED,
    PACKED_FLOATS,
    STRIDED,
    TINY,
    Input,
    Scene,
)
from tensorwell_core.dtypes import Array
from tensorwell_core.limits import MiB


def _unwritten(s: Scene, order: Any = "C") -> Array:
    return np.full(s.shape, s.unwritten, s.dtype, order)


def _uniform(s: Scene) -> Array:
    return s.random.random(s.shape, np.float32)


def _normal(s: Scene) -> Array:
    return s.random.standard_normal(s.shape, np.float32)


def _integers(s: Scene) -> Array:
    return s.random.integers(10, size=s.shape, dtype=np.int8)


def _cast(draw: Call) -> Call:
    return lambda s: draw(s).astype(s.dtype, copy=False)


def _into_x(draw: Call) -> Way:
    return _on_x(lambda s: np.copyto(s.x, draw(s), casting="unsafe"))


def _on_x(call: Call) -> Way:
    return Way(call, outcome=lambda s, _: s.x)


def _on_spare(call: Call) -> Way:
    return Way(call, before=Scene.renew_spare)


def _random(name: str, both: Call, numpy: Call | Way, inputs: tuple[Input, ...]) -> Operation:
    drawable = tuple(given for given in inputs if given is not FLOAT8)  # as in torch
    return mirrored(name, both, numpy, drawable, check=expect_same_distribution)


def _view(name: str, both: Call, numpy: Call) -> Operation:
    """A view touches no element, so two sizes are enough to show that."""
    return mirrored(name, both, numpy, (TINY, LARGE))


def _sorted(call: Call) -> Way:
    return Way(call, outcome=lambda s, result: np.sort(s.plain(result)))


def _assign(index: Any, value: Call) -> tuple[Way, Way, Way]:
    """`assign_` is `x[index] = value` in a form that can be awaited."""
    plainly = _on_x(lambda s: s.x.__setitem__(index, value(s)))
    return _on_x(lambda s: s.x.assign_(index, value(s))), plainly, plainly


def _widen_other(s: Scene) -> None:
    s.spare = s.adopt(s.plain(s.other).astype(np.float32), "spare")


def _list_input(s: Scene) -> None:
    s.spare = s.array.tolist()


def _doubled(s: Scene) -> Array:
    return np.concatenate([s.spare, np.broadcast_to(s.unwritten, s.shape)])


def _digest(s: Scene) -> str:
    data = np.ascontiguousarray(s.x).reshape(-1).view(np.uint8).data
    root = hashlib.sha256(f"{s.dtype}[{s.rows},{s.columns}]\n".encode())
    for start in range(0, len(data), MiB):
        root.update(hashlib.sha256(data[start : start + MiB]).digest())
    return root.hexdigest()


def _stats(s: Scene) -> Array:
    values = s.x if s.dtype in (np.float32, np.int8) else s.x.astype(np.float32)  # faster so
    figures = values.min(), values.max(), values.mean(dtype=np.float64), np.isnan(values).sum()
    return np.array(figures, np.float64)


FACTORIES = (
    mirrored("empty", lambda s: s.lib.empty(s.shape, dtype=s.dtype), _unwritten, PACKED),
    mirrored(
        "empty_strided",
        lambda s: s.lib.empty_strided(s.shape, (1, s.rows), dtype=s.dtype),
        lambda s: _unwritten(s, "F"),
        FLOAT32,
    ),
    mirrored(
        "empty_permuted",
        lambda s: s.lib.empty_permuted(s.shape, (1, 0), dtype=s.dtype),
        lambda s: _unwritten(s, "F"),
        FLOAT32,
    ),
    mirrored("empty_like", lambda s: s.lib.empty_like(s.x), _unwritten),
    mirrored("new_empty", lambda s: s.x.new_empty(s.shape), _unwritten, FLOAT32),
    mirrored(
        "new_empty_strided",
        lambda s: s.x.new_empty_strided(s.shape, (1, s.rows)),
        lambda s: _unwritten(s, "F"),
        FLOAT32,
    ),
    # np.zeros only promises its pages, where the other two libraries provide them.
    mirrored(
        "zeros",
        lambda s: s.lib.zeros(s.shape, dtype=s.dtype),
        lambda s: np.full(s.shape, 0, s.dtype),
        PACKED,
    ),
    mirrored(
        "ones",
        lambda s: s.lib.ones(s.shape, dtype=s.dtype),
        lambda s: np.ones(s.shape, s.dtype),
        PACKED,
    ),
    mirrored(
        "full",
        lambda s: s.lib.full(s.shape, 3, dtype=s.dtype),
        lambda s: np.full(s.shape, 3, s.dtype),
        PACKED,
    ),
    mirrored("zeros_like", lambda s: s.lib.zeros_like(s.x), lambda s: np.zeros_like(s.x)),
    mirrored("ones_like", lambda s: s.lib.ones_like(s.x), lambda s: np.ones_like(s.x)),
    mirrored("full_like", lambda s: s.lib.full_like(s.x, 3), lambda s: np.full_like(s.x, 3)),
    Operation("tensor", lambda s: s.lib.tensor(s.array), lambda s: np.array(s.array)),
    mirrored(
        "tensor from lists",
        Way(lambda s: s.lib.tensor(s.spare), _list_input),
        Way(lambda s: np.array(s.spare, s.dtype), _list_input),
        (TINY, ODD),
    ),
    mirrored("arange", lambda s: s.lib.arange(s.count), lambda s: np.arange(s.count), FLOAT32),
    mirrored(
        "linspace",
        lambda s: s.lib.linspace(0, 1, s.count),
        lambda s: np.linspace(0, 1, s.count, dtype=np.float32),
        FLOAT32,
        check=expect_close,
    ),
    mirrored(
        "eye",
        lambda s: s.lib.eye(*s.shape, dtype=s.dtype),
        lambda s: np.eye(*s.shape, dtype=s.dtype),
        PACKED,
    ),
    _random("rand", lambda s: s.lib.rand(s.shape, dtype=s.dtype), _cast(_uniform), PACKED_FLOATS),
    _random("randn", lambda s: s.lib.randn(s.shape, dtype=s.dtype), _cast(_normal), PACKED_FLOATS),
    _random(
        "randint", lambda s: s.lib.randint(10, s.shape, dtype=s.dtype), _cast(_integers), PACKED
    ),
    mirrored(
        "randperm",
        _sorted(lambda s: s.lib.randperm(s.count)),
        _sorted(lambda s: s.random.permutation(s.count)),
        FLOAT32,
    ),
)

VIEWS = (
    _view("view", lambda s: s.x.view(-1), lambda s: s.x.reshape(-1)),
    _view("view_as", lambda s: s.x.view_as(s.other), lambda s: s.x.reshape(s.other.shape)),
    Operation(
        "view as a dtype",
        lambda s: s.x.view("int32"),
        lambda s: s.x.view(np.int32),
        lambda s: s.x.view(s.lib.int32),
        (TINY, LARGE),
    ),
    _view("unflatten", lambda s: s.x.unflatten(1, (2, -1)), lambda s: s.x.reshape(s.rows, 2, -1)),
    _view("squeeze", lambda s: s.x.squeeze(), lambda s: s.x.squeeze()),
    _view("unsqueeze", lambda s: s.x.unsqueeze(0), lambda s: s.x[None]),
    _view("permute", lambda s: s.x.permute(1, 0), lambda s: s.x.transpose(1, 0)),
    _view("transpose", lambda s: s.x.transpose(0, 1), lambda s: s.x.swapaxes(0, 1)),
    _view("t", lambda s: s.x.t(), lambda s: s.x.T),
    _view("movedim", lambda s: s.x.movedim(0, 1), lambda s: np.moveaxis(s.x, 0, 1)),
    _view("expand", lambda s: s.x.expand(1, -1, -1), lambda s: np.broadcast_to(s.x, (1, *s.shape))),
    _view("expand_as", lambda s: s.x.expand_as(s.other), lambda s: np.broadcast_to(s.x, s.shape)),
    _view("narrow", lambda s: s.x.narrow(0, 1, 4), lambda s: s.x[1:5]),
    _view("select", lambda s: s.x.select(1, 2), lambda s: s.x[:, 2]),
    _view("diagonal", lambda s: s.x.diagonal(), lambda s: s.x.diagonal()),
    _view("unfold", lambda s: s.x.unfold(0, 4, 4), lambda s: sliding_window_view(s.x, 4, 0)[::4]),
    _view(
        "as_strided",
        lambda s: s.x.as_strided((4, 4), (2, 1)),
        lambda s: as_strided(s.x, (4, 4), (8, 4)),
    ),
    _view("index", lambda s: s.x[1:5, ::2], lambda s: s.x[1:5, ::2]),
    _view("iterate", lambda s: next(iter(s.x)), lambda s: next(iter(s.x))),
)

COPIES = (
    mirrored("reshape", lambda s: s.x.reshape(-1), lambda s: s.x.reshape(-1), (TINY, *STRIDED)),
    mirrored(
        "reshape_as",
        lambda s: s.x.reshape_as(s.other),
        lambda s: s.x.reshape(s.other.shape),
        (TINY,),
    ),
    mirrored("flatten", lambda s: s.x.flatten(), lambda s: s.x.reshape(-1), (TINY, *STRIDED)),
    mirrored(
        "contiguous",
        lambda s: s.x.contiguous(),
        lambda s: np.ascontiguousarray(s.x),
        (TINY, *STRIDED),
    ),
    mirrored("clone", lambda s: s.x.clone(), lambda s: s.x.copy("K")),
    Operation(
        "to float64",
        lambda s: s.x.to("float64"),
        lambda s: s.x.astype(np.float64),
        lambda s: s.x.to(s.lib.float64),
    ),
)

IN_PLACE = (
    mirrored("fill_", lambda s: s.x.fill_(3), _on_x(lambda s: s.x.fill(3))),
    mirrored("zero_", lambda s: s.x.zero_(), _on_x(lambda s: s.x.fill(0))),
    mirrored("copy_", lambda s: s.x.copy_(s.other), _into_x(lambda s: s.other)),
    mirrored(
        "copy_ from float32",
        Way(lambda s: s.x.copy_(s.spare), _widen_other),
        _into_x(lambda s: s.spare)._replace(setup=_widen_other),
        NARROW,
    ),
    Operation(
        "copy_ from an array",
        lambda s: s.other.copy_(s.array),
        Way(lambda s: np.copyto(s.other, s.array), outcome=lambda s, _: s.other),
    ),
    Operation("assign a number", *_assign(np.s_[1:, ::3], lambda s: 3)),
    Operation("assign a row", *_assign(np.s_[1:], lambda s: s.other[0])),
    _random("uniform_", lambda s: s.x.uniform_(), _into_x(_uniform), FLOATS),
    _random("normal_", lambda s: s.x.normal_(), _into_x(_normal), FLOATS),
    _random("random_", lambda s: s.x.random_(10), _into_x(_integers), EVERY),
    _random(
        "bernoulli_", lambda s: s.x.bernoulli_(0.3), _into_x(lambda s: _uniform(s) < 0.3), EVERY
    ),
    mirrored(
        "resize_",
        _on_spare(lambda s: s.spare.resize_(2 * s.rows, s.columns)),
        _on_spare(_doubled),
        PACKED,
    ),
    mirrored(
        "resize_as_",
        lambda s: s.x.resize_as_(s.other),
        lambda s: s.x.reshape(s.other.shape),
        (TINY,),
    ),
    Operation(
        "reserve_",
        _on_spare(lambda s: s.spare.reserve_(2 * s.array.nbytes)),
        _on_spare(lambda s: _doubled(s)[: s.rows]),
        inputs=FLOAT32,
    ),
    Operation(
        "append_",
        _on_spare(lambda s: s.spare.append_(s.array)),
        _on_spare(lambda s: np.concatenate([s.spare, s.array])),
    ),
    Operation("touch_", lambda s: s.x.touch_(), lambda s: s.x.view(), inputs=(TINY, LARGE)),
    Operation("refresh", lambda s: s.x.refresh(), lambda s: s.x.view(), inputs=(TINY, LARGE)),
)

READS = (
    Operation("numpy", lambda s: s.x.numpy(), lambda s: s.x.view()),
    Operation("numpy, copied", lambda s: s.x.numpy(copy=True), lambda s: s.x.copy()),
    Operation(
        "torch",
        lambda s: s.x.torch(),
        lambda s: s.x.view(),
        lambda s: s.x.detach(),
        inputs=(TINY, LARGE, BFLOAT16),
        needs_torch=True,
    ),
    Operation("tobytes", lambda s: s.x.tobytes(), lambda s: s.x.tobytes()),
    mirrored("tolist", lambda s: s.x.tolist(), lambda s: s.x.tolist(), (TINY, ODD)),
    mirrored("item", lambda s: s.x[1, 2].item(), lambda s: s.x[1, 2].item(), (TINY, LARGE, FLOAT8)),
    Operation("digest", lambda s: s.x.digest(), _digest),
    Operation(
        "stats",
        Way(
            lambda s: s.x.stats(),
            outcome=lambda s, got: np.array([got.min, got.max, got.mean, got.nans], np.float64),
        ),
        _stats,
        check=expect_close,
    ),
)
