"""Random chains of calls on three tensors at once: ours, ours on meta, and PyTorch's.

All three must give the same layout or the same kind of refusal, and after every step each storage
must hold PyTorch's bytes. reference.py has the only amendments to PyTorch.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import tensorwell as tw
from rules.arguments import FORMATS, VIEW_ARGUMENTS, basic_index, dims, factors, sizes
from semantics.support import DTYPES, layout, raw, storage_bytes

torch = pytest.importorskip("torch")
reference = pytest.importorskip("semantics.reference")

# One seed for each step: Hypothesis picks and shrinks the steps, and drawing every size through it
# as well would take longer than the calls do.
step = rule(rng=st.randoms(use_true_random=True))

MOST_TENSORS, MOST_ELEMENTS = 5, 2000
SCALARS = [
    0,
    1,
    -1,
    7,
    True,
    127.5,
    255,
    256,
    -0.5,
    2.5,
    65519,
    1e39,
    2**40,
    2j,
    math.inf,
    math.nan,
]
RANDOM_FILLS = {"uniform_": (1, 3), "normal_": (1, 2), "random_": (0, 2), "bernoulli_": (0.5,)}


class Triple(NamedTuple):
    real: tw.Tensor
    meta: tw.Tensor
    theirs: Any


def attempt(call, refusals):
    try:
        return call()
    except refusals as error:
        return "out of range" if isinstance(error, IndexError) else "refused"


def facts(result):
    if isinstance(result, str):
        return result
    if isinstance(result, tw.Tensor):
        return (*layout(result), result.dtype.name, result.capacity, result.is_contiguous())
    dtype, capacity = str(result.dtype).removeprefix("torch."), result.untyped_storage().nbytes()
    return (*layout(result), dtype, capacity, result.is_contiguous())


def some_dtype(rng):
    return getattr(torch, rng.choice(DTYPES))


def some_format(rng, rank):
    fitting = {4: ["channels_last"] * 4, 5: ["channels_last_3d"] * 4}.get(rank, [])
    name = rng.choice([*FORMATS, *fitting, *[None] * 8])
    return {"memory_format": getattr(torch, name)} if name else {}


def some_shape(rng):
    return sizes(rng) if rng.random() < 0.97 else (0, -2)


def some_strides(rng, shape):
    return tuple(rng.choices([-1, 0, 1, 2, 3, 5, 12], [1, 6, 20, 10, 10, 10, 10], k=len(shape)))


class Machine(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store = store
        self.triples = []

    def teardown(self):
        self.triples.clear()

    def compare(self, ours, theirs, *operands):
        """Make one call on each side, and return its results unless it is refused."""
        real, meta, their = zip(*operands, strict=True) if operands else ((), (), ())
        results = Triple(
            attempt(lambda: ours("shm", *real), tw.InvalidArgument),
            attempt(lambda: ours("meta", *meta), tw.InvalidArgument),
            attempt(lambda: theirs(*their), reference.REFUSALS),
        )
        assert facts(results.real) == facts(results.meta) == facts(results.theirs)
        if isinstance(results.real, str):
            return None
        for operand in operands[:1]:
            assert (
                len({result is given for result, given in zip(results, operand, strict=True)}) == 1
            )
            # Storages have versions, so a touch shows who shares one.
            shared = results.real.touch_().version == operand.real.version
            assert shared == (results.theirs.untyped_storage() is operand.theirs.untyped_storage())
        if results.theirs.numel() <= MOST_ELEMENTS and not any(
            results.real is triple.real for triple in self.triples
        ):
            self.triples = [*self.triples[1 - MOST_TENSORS :], results]
        return results

    def make(self, name, *arguments, **options):
        note(f"{name}{arguments} {options}")
        return self.compare(
            lambda device: getattr(self.store, name)(*arguments, **options, device=device),
            lambda: (getattr(reference, name, None) or getattr(torch, name))(*arguments, **options),
        )

    def call(self, x, name, *arguments, **options):
        """A method. Its last argument may be a tensor."""
        operands = [x, *(item for item in arguments if isinstance(item, Triple))]
        plain = [item for item in arguments if not isinstance(item, Triple)]
        note(f"{name}{plain} {options} on {[facts(operand.real) for operand in operands]}")
        theirs = getattr(reference, name, None) or getattr(torch.Tensor, name)
        return self.compare(
            lambda _, tensor, *more: getattr(tensor, name)(*plain, *more, **options),
            lambda tensor, *more: theirs(tensor, *plain, *more, **options),
            *operands,
        )

    def pick(self, rng):
        return rng.choice([*self.triples, self.triples[-1]])

    def adopt(self, result, loose):
        """Give PyTorch our bits for the elements that it leaves open."""
        expected = reference.elements(result.theirs)
        actual = np.frombuffer(result.real.tobytes(), np.uint8).reshape(expected.shape)
        expected[loose] = actual[loose]
        reference.write(result.theirs, expected.tobytes())

    @initialize(rng=st.randoms(use_true_random=True))
    def start(self, rng):
        self.make("empty", sizes(rng), dtype=some_dtype(rng))
        self.scribble(rng)

    @invariant()
    def storages_agree(self):
        for real, meta, theirs in self.triples:
            assert facts(real) == facts(meta) == facts(theirs)
            assert storage_bytes(real) == reference.storage_bytes(theirs).tobytes()
        real, _, theirs = self.triples[-1]
        assert real.tobytes() == reference.elements(theirs).tobytes()

    @step
    def scribble(self, rng):
        """Distinct bytes in a whole storage, so that a misplaced element shows."""
        real, _, theirs = self.pick(rng)
        noise = np.frombuffer(rng.randbytes(real.capacity), np.uint8)
        noise = noise & (1 if theirs.dtype == torch.bool else rng.choice([0xFF, 0x47]))
        raw(real).copy_(noise)
        reference.storage_bytes(theirs)[:] = noise

    @step
    def allocate(self, rng):
        shape, dtype = some_shape(rng), some_dtype(rng)
        name = rng.choice(["empty", "zeros", "ones", "full", "empty_strided", "empty_permuted"])
        if name == "empty_strided":
            strides = some_strides(rng, shape)
            self.make(name, shape, strides, dtype=dtype)
        elif name == "empty_permuted":
            self.make(name, shape, rng.sample(range(len(shape)), len(shape)), dtype=dtype)
        elif name == "full":
            options = rng.choice([{}, {"dtype": dtype}])
            self.make(name, shape, rng.choice(SCALARS), **options)
        else:
            options = some_format(rng, len(shape)) if name == "empty" else {}
            self.make(name, shape, dtype=dtype, **options)

    @step
    def count(self, rng):
        """With steps that binary floats hold, so that every formula gives the same bits."""
        options = rng.choice([{}, {"dtype": some_dtype(rng)}])
        start, length, stride = rng.randint(0, 9), rng.randint(-1, 9), rng.choice([1, 2, 3])
        name, *arguments = rng.choice(
            [
                ("arange", start, start + length, rng.choice([stride, stride, 0, -1])),
                ("linspace", start, start + stride * max(length - 1, 0), length),
                ("tensor", [[start, rng.choice([1, True, 2.5])]] * stride),
            ]
        )
        self.make(name, *arguments, **options)

    @step
    def allocate_like(self, rng):
        x, name = self.pick(rng), rng.choice(["empty_like", "zeros_like", "ones_like"])
        options = some_format(rng, x.real.ndim) | rng.choice([{}, {"dtype": some_dtype(rng)}])
        note(f"{name} {options} of {facts(x.real)}")
        self.compare(
            lambda _, tensor: getattr(self.store, name)(tensor, **options),
            lambda tensor: getattr(torch, name)(tensor, **options),
            x,
        )
        self.call(x, "new_empty", some_shape(rng))

    @step
    def allocate_into(self, rng):
        out = self.pick(rng)
        if rng.random() < 0.4:
            self.call(out, "resize_", (0,))
        name = rng.choice(["empty", "zeros", "ones", "arange"])
        shape = rng.choice([out.real.shape, sizes(rng)])
        argument = math.prod(shape) % 100 if name == "arange" else shape
        note(f"{name}({argument}) into {facts(out.real)}")
        self.compare(
            lambda _, tensor: getattr(self.store, name)(argument, out=tensor),
            lambda tensor: reference.into(
                tensor,
                getattr(torch, name)(argument, dtype=tensor.dtype),
                is_scalar_fill=name != "arange",
            ),
            out,
        )

    @step
    def view(self, rng):
        for name in rng.sample(list(VIEW_ARGUMENTS), 3):
            x = self.pick(rng)
            self.call(x, name, *VIEW_ARGUMENTS[name](rng, x.real))

    @step
    def index(self, rng):
        x = self.pick(rng)
        self.call(x, "__getitem__", basic_index(rng, x.real))

    @step
    def reinterpret(self, rng):
        self.call(self.pick(rng), "view", some_dtype(rng))
        shape = sizes(rng, rng.randrange(4))
        offset = rng.choice([None, None, -1, 0, 1, 5])
        self.call(self.pick(rng), "as_strided", shape, some_strides(rng, shape), offset)

    @step
    def reshape(self, rng):
        x = self.pick(rng)
        self.call(x, "reshape", factors(rng, x.real.numel()))
        self.call(x, "flatten", *dims(rng, x.real, 2))
        self.call(x, rng.choice(["view_as", "reshape_as", "expand_as"]), self.pick(rng))

    @step
    def convert(self, rng):
        x, name = self.pick(rng), rng.choice(["clone", "contiguous", "to", "to"])
        options = some_format(rng, x.real.ndim)
        if name == "to":
            dtype = rng.choice([x.theirs.dtype, some_dtype(rng), some_dtype(rng)])
            options |= {"dtype": dtype, "copy": rng.random() < 0.3}
        if result := self.call(x, name, **options):
            self.adopt(result, reference.unspecified(x.theirs, result.theirs.dtype))

    @step
    def resize(self, rng):
        x, template = self.pick(rng), self.pick(rng)
        if rng.random() < 0.3:
            self.call(x, "resize_as_", template, **some_format(rng, template.real.ndim))
        else:
            shape = rng.choice([x.real.shape, some_shape(rng), some_shape(rng)])
            self.call(x, "resize_", shape, **some_format(rng, len(shape)))

    @step
    def fill(self, rng):
        x, value = self.pick(rng), rng.choice(SCALARS)
        self.call(x, *rng.choice([("zero_",), ("fill_", value), ("fill_", value)]))
        self.call(x, "assign_", basic_index(rng, x.real), rng.choice(SCALARS))

    @step
    def copy(self, rng):
        """From any tensor, from a new one that broadcasts, or from the target's own storage."""
        x, index = self.pick(rng), rng.choice([None, ..., 0, slice(1, None)])
        shape = x.real.shape[rng.randint(0, x.real.ndim) :]
        if (origin := rng.randrange(3)) == 0:
            self.make("empty", shape, dtype=some_dtype(rng))
            self.scribble(rng)
        elif origin == 1:
            self.call(x, "as_strided", shape, some_strides(rng, shape), rng.randrange(2))
        source = self.triples[-1]
        before = reference.snapshot(source.theirs)
        arguments = ("copy_",) if index is None else ("assign_", index)
        if self.call(x, *arguments, source):
            region = Triple(*(tensor[... if index is None else index] for tensor in x))
            loose = reference.unspecified(before, x.theirs.dtype).reshape(before.shape)
            loose = loose.reshape(before.shape[max(before.ndim - region.real.ndim, 0) :])
            self.adopt(region, np.broadcast_to(loose, region.real.shape).ravel())

    @step
    def draw(self, rng):
        """The streams are our own, so PyTorch is given those of a new row-major tensor."""
        x, (name, arguments) = self.pick(rng), rng.choice(list(RANDOM_FILLS.items()))
        seed = rng.getrandbits(64)
        note(f"{name} on {facts(x.real)}")

        def theirs(tensor):
            reference.check_distinct(tensor)
            getattr(torch.empty(2, dtype=tensor.dtype), name)(*arguments)
            values = getattr(x.real.new_empty(tensor.shape), name)(*arguments, seed=seed)
            reference.write(tensor, values.tobytes())
            return tensor

        self.compare(lambda _, tensor: getattr(tensor, name)(*arguments, seed=seed), theirs, x)


@pytest.fixture(autouse=True)
def deterministic_torch():
    torch.use_deterministic_algorithms(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ComplexHalf|Casting complex")
        yield
    torch.use_deterministic_algorithms(False)


def run_chains(store, count):
    seeded = settings(
        max_examples=count,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(store), settings=seeded)


@pytest.mark.parametrize(("path", "count"), [("embedded", 100), ("http", 6)])
def test_random_chains(store, count):
    run_chains(store, count)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("path", "count"), [("embedded", 1000), ("http", 40)])
def test_many_random_chains(store, count):
    run_chains(store, count)
