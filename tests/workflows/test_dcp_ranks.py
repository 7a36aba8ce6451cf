"""`tensorwell.dcp` on real ranks. The functions that take a rank run in those."""

import gc
import importlib
import multiprocessing
import os
import signal
import socket

import pytest

import tensorwell as tw
from harness import eventually
from workflows.ranks import run_jobs

torch = pytest.importorskip("torch")
checkpoint = importlib.import_module("torch.distributed.checkpoint")
dcp = importlib.import_module("tensorwell.dcp")
dist = torch.distributed


@pytest.fixture
def path():
    return "http"


@pytest.fixture
def where(server, store):
    return server.url, server.token


def connect(where, rank):
    """Rank 1 is as on another host."""
    return tw.connect(*where, shared_memory=rank != 1)


def wholes(seed):
    torch.manual_seed(seed)
    return {
        "rows": torch.randn(7, 5),
        "columns": torch.randn(3, 8).bfloat16(),
        "few": torch.randn(1, 4),
        "everywhere": torch.arange(6) + seed,
        "large": torch.randn(600, 1000),
    }


def sharded(seed, *, turned=False):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    placements = [Shard(turned), Shard(not turned), Shard(0), Replicate(), Shard(turned)]
    tensors = {
        key: distribute_tensor(tensor, mesh, [placement], src_data_rank=None)
        for (key, tensor), placement in zip(wholes(seed).items(), placements, strict=True)
    }
    return {"model": tensors, "step": seed, "count": torch.tensor(seed)}


def assert_is(state, seed):
    gathered = {key: tensor.full_tensor() for key, tensor in state["model"].items()}
    torch.testing.assert_close(gathered, wholes(seed), rtol=0, atol=0)
    assert (state["step"], state["count"].item()) == (seed, seed)


def save(rank, where, seed):
    with connect(where, rank) as store:
        state = sharded(seed) | {f"rank {rank}": {"position": (rank, "here")}}
        checkpoint.save(state, storage_writer=dcp.Writer(store, "run"))
        with pytest.raises(tw.InvalidArgument, match="'rows': a DTensor .* tensorwell.dcp"):
            store.put_group("g", state["model"])


def save_in_the_background(rank, where, seed):
    with connect(where, rank) as store:
        state = sharded(seed)
        saving = checkpoint.async_save(state, storage_writer=dcp.Writer(store, "run"))
        state["model"]["large"].zero_()
        saving.result()


def load(rank, where, seed):
    with connect(where, rank) as store:
        state = sharded(0, turned=True)
        checkpoint.load(state, storage_reader=dcp.Reader(store, "run"))
        assert_is(state, seed)


def load_while_it_is_replaced(rank, where, seed):
    class Late(dcp.Reader):
        def read_metadata(self):
            if rank == 0:
                found = super().read_metadata()
                other = {f"model.{key}": tensor for key, tensor in wholes(99).items()}
                state = other | {"step": 99, "count": torch.tensor(99)}
                checkpoint.save(state, storage_writer=dcp.Writer(store, "run"), no_dist=True)
            dist.barrier()
            return found if rank == 0 else super().read_metadata()

    with connect(where, rank) as store:
        state = sharded(0)
        checkpoint.load(state, storage_reader=Late(store, "run"))
        assert_is(state, seed)


def test_any_number_of_ranks_load_what_any_number_saved(store, where, tmp_path):
    jobs = [
        (save_in_the_background, 3, where, 1),
        (load, 2, where, 1),
        (load_while_it_is_replaced, 3, where, 1),
        (save, 2, where, 2),
        (load, 3, where, 2),
    ]
    assert run_jobs(tmp_path, *jobs) == [[0] * size for _, size, *_ in jobs]
    assert torch.equal(store["run/model.rows"].torch(), wholes(2)["rows"])
    assert store.get_state("run")["rank 1.position"] == (1, "here")


def save_and_lose_a_rank(rank, where, victim, step):
    def die(*arguments):
        getattr(dcp.Writer, step)(writer, *arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    gc.disable()
    store, planner = tw.connect(*where), checkpoint.DefaultSavePlanner()
    writer = dcp.Writer(store, "run")
    if rank == victim:
        setattr(writer, step, die)
    try:
        checkpoint.save(sharded(5), storage_writer=writer, planner=planner)
    except RuntimeError:
        pass
    else:
        raise AssertionError("the save went on without a rank")
    eventually(lambda: not store.usage().held)  # while this rank, its writer and its planner live


def test_a_killed_rank_leaves_the_previous_checkpoint_and_no_memory(store, where, tmp_path):
    deaths = [(0, "prepare_global_plan"), (0, "write_data"), (1, "write_data")]
    jobs = [(save_and_lose_a_rank, 2, where, *death) for death in deaths]
    codes = run_jobs(tmp_path, (save, 2, where, 1), *jobs, (load, 2, where, 1))
    assert codes == [[0, 0], [-9, 0], [-9, 0], [0, -9], [0, 0]]


def save_apart(rank, folder):
    with tw.open(f"{folder}/{rank}") as store:
        with pytest.raises(checkpoint.CheckpointException, match="rank 1 has another store"):
            checkpoint.save(sharded(1), storage_writer=dcp.Writer(store, "run"))
        assert store.usage().used == 0


def trainer(seed):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.ReLU(), torch.nn.Linear(5, 3))
    fully_shard(model)
    return model, torch.optim.AdamW(model.parameters(), lr=seed / 10)


def train(model, optimizer):
    model(torch.ones(2, 6)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}


def save_fsdp(rank, where):
    model, optimizer = trainer(1)
    train(model, optimizer)
    weights, moments = checkpoint.state_dict.get_state_dict(model, optimizer)
    with connect(where, rank) as store:
        state = {"model": weights, "optimizer": moments}
        checkpoint.save(state, storage_writer=dcp.Writer(store, "run"))
        store.put_group("next", train(model, optimizer))


def resume_fsdp(rank, where):
    model, optimizer = trainer(2)
    weights, moments = checkpoint.state_dict.get_state_dict(model, optimizer)
    with connect(where, rank) as store:
        state = {"model": weights, "optimizer": moments}
        checkpoint.load(state, storage_reader=dcp.Reader(store, "run"))
        checkpoint.state_dict.set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=moments
        )
        torch.testing.assert_close(train(model, optimizer), store.get_group("next").torch())


@pytest.mark.slow
def test_fsdp_resumes_on_more_ranks_and_separate_stores_are_refused(where, directory, tmp_path):
    jobs = (save_fsdp, 2, where), (resume_fsdp, 3, where), (save_apart, 2, str(directory.parent))
    assert run_jobs(tmp_path, *jobs) == [[0, 0], [0, 0, 0], [0, 0]]


def save_from_another_process(rank, where, port):
    os.environ |= {"DCP_USE_PREFIX_STORE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    kind = checkpoint.state_dict_saver.AsyncCheckpointerType.PROCESS
    with connect(where, rank) as store:
        for seed in (1, 2):
            writer = dcp.Writer(store, "run")
            checkpoint.async_save(
                sharded(seed), storage_writer=writer, async_checkpointer_type=kind
            ).result()
        load(rank, where, seed)
        if rank == 0:
            store.delete_group("run")
        eventually(lambda: not store.usage().used)  # while torch's processes live
    for child in multiprocessing.active_children():
        child.kill()


@pytest.mark.slow
def test_torchs_own_processes_save_in_the_background(where, tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, torch listens everywhere
    port = listener.getsockname()[1]
    meeting = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    assert run_jobs(tmp_path, (save_from_another_process, 2, where, str(meeting.port))) == [[0, 0]]


def publish_wrapped(rank, where):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def build(wrap=lambda layer: layer):
        layer = torch.nn.Linear(2, 2)
        layer.register_buffer("table", torch.rand(2), persistent=False)
        return torch.nn.Sequential(wrap(layer))

    parallel = torch.nn.parallel.DistributedDataParallel
    with connect(where, rank) as store:
        live = store.follow_module("m", build)
        for outer, inner in (torch.compile, parallel), (parallel, torch.compile):
            trained = build(checkpoint_wrapper)
            store.publish_module("m", outer(inner(trained)))
            with live.current() as model:
                assert live.error is None
                assert torch.equal(model[0].weight, trained[0].weight)
                assert torch.equal(model[0].table, trained[0].table)


@pytest.mark.slow
def test_a_trainers_wrappers_leave_no_trace_in_the_keys(where, tmp_path):
    assert run_jobs(tmp_path, (publish_wrapped, 1, where)) == [[0]]
