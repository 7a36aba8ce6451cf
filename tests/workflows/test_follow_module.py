import asyncio
import contextvars
import functools
import gc
import importlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tensorwell as tw
from harness import eventually
from workflows.peers import is_in_a_store

torch = pytest.importorskip("torch")
models = importlib.import_module("workflows.models")
nn = torch.nn

embedded = pytest.mark.parametrize("path", ["embedded"])


class Tied(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embedding = nn.Embedding(20, width)
        self.head = nn.Linear(width, 20)
        self.head.weight = self.embedding.weight
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("positions", torch.arange(4), persistent=False)

    def forward(self):
        return self.head(self.embedding(self.positions)) + self.steps


def on_meta(build=Tied):
    with torch.device("meta"):
        return build()


def filled(value):
    model = Tied()
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


def values_in(model):
    return {value for tensor in model.state_dict().values() for value in tensor.flatten().tolist()}


def test_each_block_has_the_version_that_was_newest_when_it_began(store):
    first = store.publish_module("m", filled(1), attrs={"step": 1})
    live = store.follow_module("m", Tied)
    with live.current() as outer:
        second = store.publish_module("m", filled(2), attrs={"step": 2})
        with live.current() as inner:
            assert (values_in(inner), live.version, live.attrs["step"]) == ({2}, second.version, 2)
        assert (values_in(outer), live.version, live.attrs["step"]) == ({1}, first.version, 1)
    with live.current() as again:
        assert again is inner
        assert all(is_in_a_store(each) == store.shared_memory for each in again.parameters())
    assert (live.version, live.error) == (second.version, None)


def test_a_free_name_gets_the_weights_that_build_makes(store):
    built = filled(1)
    with store.follow_module("m", lambda: built).current() as model:
        assert values_in(model) == {1}
    version = store.get_group("m").version
    with store.follow_module("m", lambda: filled(2)).current() as model:
        assert values_in(model) == {1}
    assert (store.get_group("m").version, values_in(built)) == (version, {1})


def test_what_is_published_during_the_build_is_not_replaced(store):
    def build():
        store.publish_module("m", filled(2))
        return filled(1)

    with store.follow_module("m", build).current() as model:
        assert values_in(model) == {2}


def test_a_worker_may_start_on_meta(store):
    with pytest.raises(tw.NotFound, match="nothing is published as 'm'"):
        store.follow_module("m", on_meta)
    trained = Tied()
    store.publish_module("m", trained)
    with store.follow_module("m", on_meta).current() as model:
        assert torch.equal(model(), trained())
        assert model.head.weight is model.embedding.weight


@embedded
def test_ties_and_non_persistent_buffers_come_from_build(store):
    trained = Tied()
    live = store.follow_module("m", Tied)
    state = trained.state_dict()
    without_the_tie = {key: state[key] for key in state if key != "embedding.weight"}
    for members in (state, without_the_tie, {key: state[key].clone() for key in state}):
        version = store.put_group("m", members).version
        with live.current() as model:
            assert (live.version, torch.equal(model(), trained())) == (version, True)
            assert model.head.weight is model.embedding.weight
    with pytest.raises(tw.Conflict, match="the group lacks 'positions'"):
        store.follow_module("m", on_meta)


MISFITS = {
    "the group lacks 'head.bias'": lambda state: state.pop("head.bias"),
    "the module lacks 'extra'": lambda state: state.update(extra=1),
    r"'head.bias' is float32\[20\] in the module and float32\[3\]": lambda state: state.update(
        {"head.bias": torch.ones(3)}
    ),
    r"'steps' is int64\[\] in the module and float32": lambda state: state.update(
        steps=torch.tensor(0.5)
    ),
    "'head.weight' is tied to 'embedding.weight' only in the module": lambda state: state.update(
        {"head.weight": torch.zeros(20, 8)}
    ),
}


@pytest.mark.parametrize(
    ("path", "cause"), [*(("embedded", cause) for cause in MISFITS), ("http", next(iter(MISFITS)))]
)
def test_a_misfit_is_reported_once_and_the_last_good_version_serves(store, caplog, cause):
    good = store.publish_module("m", filled(1)).version
    live = store.follow_module("m", Tied)
    state = filled(2).state_dict()
    MISFITS[cause](state)
    bad = store.put_group("m", state).version
    for _ in range(2):
        with live.current() as model:
            assert (live.version, values_in(model)) == (good, {1})
    with pytest.raises(tw.Conflict, match=f"version {bad} of 'm' does not fit .*{cause}") as raised:
        store.follow_module("m", Tied)
    assert str(live.error) == str(raised.value)
    assert caplog.messages == [f"'m' stays on version {good}: {live.error}"]
    store.publish_module("m", filled(3))
    with live.current() as model:
        assert (values_in(model), live.error) == ({3}, None)


def test_a_worker_that_starts_on_a_misfit_takes_the_last_kept_version_that_fits(store):
    good = store.publish_module("m", filled(1), keep=3).version
    store.publish_module("m", Tied(width=4))
    store.put_group("m", {"other": 1})
    live = store.follow_module("m", Tied)
    with live.current() as model:
        assert (live.version, values_in(model), type(live.error)) == (good, {1}, tw.Conflict)
    back = store.link("m", store.get_group("m", version=good))
    with live.current() as model:
        assert (live.version, values_in(model), live.error) == (back.version, {1}, None)


def test_the_last_version_serves_while_the_name_is_gone(store):
    live = store.follow_module("m", lambda: filled(1))
    store.delete_group("m")
    for _ in range(2):
        with live.current() as model:
            assert values_in(model) == {1}
        store.put("m", 0)
    store.delete("m")
    store.publish_module("m", filled(2))
    with live.current() as model:
        assert values_in(model) == {2}


@pytest.mark.slow
def test_the_last_version_serves_while_the_service_is_away(serve):
    server = serve()
    with server.connect(shared_memory=False, timeout=1) as store, tw.open(server.directory) as near:
        live = store.follow_module("m", lambda: filled(1))
        server.kill()
        newer = near.publish_module("m", filled(2)).version
        with live.current() as model:
            assert (values_in(model), type(live.error)) == ({1}, tw.Unavailable)
        server.start()

        def has_caught_up():
            with live.current():
                return live.version == newer

        eventually(has_caught_up)
        eventually(lambda: live.error is None)


@embedded
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_are_converted_to_the_modules_dtype(store, dtype):
    trained = Tied()
    store.publish_module("m", trained)
    with store.follow_module("m", lambda: Tied().to(dtype)).current() as model:
        torch.testing.assert_close(
            model.state_dict(), trained.to(dtype).state_dict(), rtol=0, atol=0
        )
        assert model.head.weight is model.embedding.weight


class Entangled(nn.Module):
    """It reaches its own weights in ways that a copy must not leave behind."""

    def __init__(self, way):
        super().__init__()
        layer = self.layer = nn.Linear(4, 4)
        weight = layer.weight
        self.lock = threading.Lock() if way == "lock" else None
        self.call = {
            "closure": lambda x: self.layer(x) + 1,
            "closure over a tensor": lambda x: x @ weight,
            "method": self.apply_layer,
            "partial": functools.partial(torch.matmul, weight),
            "lock": torch.relu,
        }[way]

    def apply_layer(self, x):
        return self.layer(x)

    def forward(self):
        return self.call(self.layer(torch.ones(4)))


WAYS = ["closure", "closure over a tensor", "method", "partial", "lock"]
LAYERS = {
    "lstm": lambda: nn.LSTM(64, 8),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 8)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(64, 8)),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "attention": lambda: nn.TransformerEncoderLayer(64, 2, 16),
}


def calling(layer):
    model = models.Calling(layer())
    model.input = torch.linspace(0, 1, 384).view(2, 3, 64)
    model()
    return model.eval()


BUILDS = {way: functools.partial(Entangled, way) for way in WAYS}
BUILDS |= {name: functools.partial(calling, layer) for name, layer in LAYERS.items()}


@embedded
@pytest.mark.parametrize("name", BUILDS)
def test_two_versions_of_any_module_run_side_by_side_and_are_freed(store, name):
    build = BUILDS[name]
    old, new = build(), build()
    size = store.publish_module("m", old).nbytes
    live = store.follow_module("m", build)
    gc.disable()
    try:
        with live.current() as outer:
            store.publish_module("m", new)
            with live.current() as inner:
                assert (torch.equal(outer(), old()), torch.equal(inner(), new())) == (True, True)
        del outer, inner
        for _ in range(6):
            store.publish_module("m", new)
            with live.current():
                pass
        usage = store.usage()
        assert size <= usage.named
        assert usage.held <= usage.named  # a module with cycles may wait for the next swap
    finally:
        gc.enable()


@embedded
def test_a_module_that_cannot_be_copied_may_be_built_on_meta(store):
    trained = Entangled("closure over a tensor")
    store.publish_module("m", trained)
    live = store.follow_module("m", lambda: on_meta(BUILDS["closure over a tensor"]))
    with live.current() as model:
        assert torch.equal(model(), trained())


@embedded
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_swap_catches_up_by_itself(store):
    def build():
        if threading.current_thread() is not threading.main_thread():
            swapping.set()
            forked.wait()
        return Entangled("lock")

    def version_served():
        with live.current():
            return live.version

    swapping, forked = threading.Event(), threading.Event()
    live = store.follow_module("m", build)
    version = store.publish_module("m", build()).version
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(version_served)
        swapping.wait()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            os._exit(version_served() != version)
        forked.set()
    assert (os.waitpid(child, 0)[1], served.result()) == (0, version)


@embedded
def test_a_build_that_fails_for_a_later_version_is_tried_again(store):
    def build():
        if failures:
            raise failures.pop()
        return Entangled("lock")

    def version_served():
        with live.current():
            return live.version

    failures = []
    live = store.follow_module("m", build)
    first, second = live.version, store.publish_module("m", build()).version
    failures.append(OSError("the disk is gone"))
    assert (version_served(), str(live.error)) == (first, "the disk is gone")
    eventually(lambda: version_served() == second and live.error is None)


@embedded
def test_classes_flags_and_the_mode_are_builds(store):
    def build():
        model = Tied().eval()
        model.head.bias = models.Tagged(model.head.bias.data, requires_grad=False)
        model.head.bias.note = "kept"
        return model

    live = store.follow_module("m", build)
    store.publish_module("m", Tied())
    with torch.inference_mode(), live.current() as model:
        bias = model.head.bias
    assert (type(bias), bias.requires_grad, bias.note) == (models.Tagged, False, "kept")
    model().sum().backward()
    assert (model.training, model.head.weight.grad.shape) == (False, (20, 8))


@embedded
def test_a_write_or_a_hook_stays_in_its_version(store):
    live = store.follow_module("m", lambda: filled(1))
    with live.current() as model:
        nn.init.zeros_(model.head.bias)
        model.register_forward_hook(lambda *_: 0)
    assert store["m/head.bias"].stats().min == 1
    store.publish_module("m", filled(1))
    with live.current() as model:
        assert torch.equal(model(), filled(1)())


@embedded
def test_what_cannot_be_followed_is_refused(store):
    def with_attribute(make):
        model = Tied()
        model.extra = make(model)
        return model

    def in_a_helper(model):
        return SimpleNamespace(turned=model.head.weight.data.t())

    store.publish_module("m", Tied())
    store.publish_module("entangled", only := Entangled("closure"))
    for name, build, cause in [
        ("m", Tied(), "build must be a function"),
        ("m", dict, "must return a torch.nn.Module"),
        ("m", lambda: nn.LazyLinear(1), "'weight' is still lazy"),
        ("m", lambda: with_attribute(lambda model: model.head.bias.data[:2]), "'extra' is a view"),
        ("m", lambda: with_attribute(in_a_helper), "a tensor that the module refers to is a view"),
        ("m", lambda: with_attribute(lambda _: torch.ones(1, device="meta")), "left it on meta"),
        ("entangled", lambda: only, "make a new one each time"),
    ]:
        with pytest.raises((tw.InvalidArgument, tw.Conflict), match=cause):
            store.follow_module(name, build)
    with pytest.raises(tw.InvalidArgument, match="put_group takes a state dict"):
        store.publish_module("m", Tied().state_dict())


def test_threads_never_see_a_mixture(store):
    values = {store.publish_module("m", filled(0)).version: 0}
    live, done = store.follow_module("m", Tied), threading.Event()
    answers = set()

    def is_served(value):
        return any(value in answer[1:] for answer in answers.copy())

    def serve():
        while not done.is_set():
            newest = max(values.copy())
            with live.current() as model:
                before = values_in(model)
                time.sleep(0.001)
                assert live.version >= newest
                answers.add((live.version, *(before | values_in(model))))

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(serve) for _ in range(4)]
        try:
            eventually(lambda: is_served(0))
            for value in range(1, 20):
                values[store.publish_module("m", filled(value)).version] = value
                time.sleep(0.003)
            eventually(lambda: is_served(19))
        finally:
            done.set()
    for worker in workers:
        worker.result()
    assert answers <= set(values.items())


def test_tasks_keep_their_own_versions(store):
    async def request(awaited, live, value, all_began):
        version = (await awaited.publish_module("m", filled(value))).version
        async with live.current() as model:
            began.release()
            await all_began.wait()
            assert (live.version, values_in(model)) == (version, {value})

    async def main():
        awaited, all_began, tasks = tw.AsyncStore(store), asyncio.Event(), []
        live = await awaited.follow_module("m", Tied)
        for value in range(3):
            tasks.append(asyncio.create_task(request(awaited, live, value, all_began)))
            await asyncio.wait_for(began.acquire(), 60)
        all_began.set()
        await asyncio.gather(*tasks)

    began = asyncio.Semaphore(0)
    asyncio.run(main())


@embedded
def test_a_block_may_end_in_another_context(store):
    """As a dependency of FastAPI's does."""
    live = store.follow_module("m", Tied)
    use, first = live.current(), live.version
    contextvars.copy_context().run(use.__enter__)
    newer = store.publish_module("m", Tied()).version
    with live.current():
        contextvars.copy_context().run(use.__exit__, None, None, None)
        assert (use.version, live.version) == (first, newer)


@embedded
def test_a_printed_history_shows_the_versions_to_roll_back_to(store):
    group = store.publish_module("m", Tied(), keep=2)
    [entry] = store.history("m")
    assert (
        repr(entry) == f"TensorInfo('m', a group, version={group.version}, nbytes={entry.nbytes})"
    )


def test_a_new_worker_also_passes_over_a_version_that_torch_cannot_hold(store):
    good = store.publish_module("m", Tied(), keep=2)
    running = store.follow_module("m", Tied)
    store.put_group("m", {"day": np.array(3, "M8[D]")})
    for live in (running, store.follow_module("m", Tied)):
        with live.current():
            assert live.version == good.version
        assert "no dtype" in str(live.error)
