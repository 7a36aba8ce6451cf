"""TorchRL's own buffer code, collectors and losses on a table."""

import pickle
import threading
import tracemalloc

import pytest

import tensorwell as tw

pytestmark = [
    pytest.mark.slow,  # importing TorchRL takes seconds
    pytest.mark.filterwarnings("ignore"),  # it and its dependencies warn of themselves
]


@pytest.fixture(autouse=True)
def torch():
    pytest.importorskip("torchrl")
    return pytest.importorskip("torch")


def steps(start, stop):
    import torch
    from tensordict import TensorDict

    number = torch.arange(start, stop)
    after = {"obs": number[:, None].expand(-1, 3).bfloat16(), "done": (number % 2 == 0)[:, None]}
    return TensorDict({"number": number, "next": after}, [stop - start])


def buffer_on(store, example, rows=8, **options):
    from tensorwell.torchrl import TableReplayBuffer, fields_of

    return TableReplayBuffer(store.table("replay", fields_of(example), rows), **options)


def test_it_gives_what_torchrls_buffer_gives(store):
    from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

    ours = buffer_on(store, steps(0, 1), batch_size=5)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(8), batch_size=5)
    assert isinstance(ours, ReplayBuffer)
    assert len(ours[:]) == 0
    for buffer in (ours, theirs):
        assert buffer.extend(steps(0, 4)).tolist() == [0, 1, 2, 3]
        assert buffer.add(steps(4, 5)[0]) == 4
        assert (len(buffer), buffer.write_count) == (5, 5)
    for index in (2, -1, slice(1, 4), [4, 0]):
        assert (ours[index] == theirs[index].exclude("index")).all()
    batch, expected = next(iter(ours)), theirs.sample()
    assert (batch.batch_size, batch["next"].keys()) == (expected.batch_size, {"obs", "done"})
    assert (batch == theirs[batch["index"]]).all()
    assert batch["next", "obs"].dtype == expected["next", "obs"].dtype
    ours.extend(batch)
    assert ours[:]["number"].tolist() == [2, 3, 4, *batch["number"].tolist()]


def test_priorities_are_shared_and_weighted(store, torch):
    learner = buffer_on(store, steps(0, 1), alpha=0.5, beta=1.0, eps=0.0)
    other = pickle.loads(pickle.dumps(learner))
    other.extend(steps(0, 3).set("td_error", torch.tensor([0.0, 1.0, 16.0])))
    batch = learner.sample(2000)
    assert (batch["number"] == 2).float().mean() == pytest.approx(0.8, abs=0.05)
    assert (batch["priority_weight"] == torch.where(batch["number"] == 2, 0.25, 1)).all()
    batch["td_error"] = (batch["number"] == 1)[:, None].float().requires_grad_()
    learner.update_tensordict_priority(batch)
    assert (other.sample(50)["number"] == 1).all()


def test_transforms_prefetching_and_seeds(store, torch):
    def sampled(**options):
        generator = torch.Generator().manual_seed(0)
        return buffer_on(store, steps(0, 1), batch_size=6, generator=generator, **options).sample()

    buffer_on(store, steps(0, 1)).extend(steps(0, 8))
    doubled = sampled(transform=lambda batch: batch.set("number", 2 * batch["number"]))
    assert (doubled["number"] == 2 * sampled(prefetch=2)["number"]).all()


def test_a_learner_waits_for_rows_that_others_add(store):
    learner, actor = buffer_on(store, steps(0, 1)), buffer_on(store, steps(0, 1))
    adding = threading.Timer(0.1, actor.extend, [steps(0, 4)])
    adding.start()
    assert len(learner.sample(2, wait=True)) == 2
    adding.join()
    with pytest.raises(tw.InvalidArgument, match="store.save"):
        learner.state_dict()


def cart_pole():
    from torchrl.envs import GymEnv

    return GymEnv("CartPole-v1")


@pytest.mark.timeout(600)
def test_a_collectors_processes_fill_it_and_a_loss_learns_from_it(directory, torch):
    pytest.importorskip("gymnasium")
    from torchrl.collectors import Collector, MultiSyncCollector
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, SoftUpdate

    spec = cart_pole().action_spec
    policy = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], spec=spec)
    example = next(iter(Collector(cart_pole, policy, frames_per_batch=2)))
    store = tw.open(directory)  # a store of its own, since TorchRL keeps the buffer for good
    buffer = buffer_on(store, example, 1000, alpha=0.7, beta=0.5, batch_size=32)
    collector = MultiSyncCollector(
        [cart_pole] * 2, policy, frames_per_batch=50, total_frames=200, replay_buffer=buffer
    )
    try:
        for _ in collector:
            pass
    finally:
        collector.shutdown()
    assert len(buffer) == 200

    loss, batch = DQNLoss(policy, action_space=spec), buffer.sample()
    SoftUpdate(loss, eps=0.9)
    loss(batch)["loss"].backward()
    buffer.update_tensordict_priority(batch)
    assert len(set(buffer.table.sample(500, prioritized=True).probabilities)) > 10


def test_a_few_rows_by_position_are_read_without_the_others(store, torch):
    from tensorwell.torchrl import TableReplayBuffer

    table = store.table("t", {"n": "int64"}, 500_000)
    buffer = TableReplayBuffer(table)
    assert buffer[:].shape == (0,)
    table.extend({"n": torch.arange(500_000)})
    table.add({"n": 500_000})
    tracemalloc.start()
    try:
        assert (buffer[-1]["n"].item(), buffer[:4:2]["n"].tolist()) == (500_000, [1, 3])
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 8
    finally:
        tracemalloc.stop()
