"""Handles over HTTP keep their storages for as long as their process lives, and no longer."""

import signal
import time

import pytest
from wires import LEASE_SECONDS

import tensorwell as tw
from harness import MiB, eventually, python, run_python, suspend

CONNECT = """
import multiprocessing, os, time
store = tw.connect(sys.argv[1], sys.argv[2], shared_memory=False)
x = store.full((1 << 20,), 7, dtype="uint8")
"""


def client(server, code):
    return python(CONNECT + code, server.url, server.token)


def tell(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def outlive_a_lease(server, local):
    """Return once a lease that starts now, and is never renewed, has been reaped."""
    with server.http() as http:
        storage = http.post("/v1/tensors", json={"shape": [1], "name": "m"}).json()["storage"]
        http.put("/v1/leases/marker", json={"hold": {"m": storage["id"]}}).raise_for_status()
    local.delete("m")
    eventually(lambda: local.usage().held % MiB == 0, 6 * LEASE_SECONDS)


def test_a_dropped_handle_and_a_closed_store_release_at_once(server, local):
    with server.connect(shared_memory=False) as store:
        dropped, kept = store.ones(MiB, dtype="uint8"), store.ones(MiB, dtype="uint8")[1:]
        assert local.usage().held == 2 * MiB
        del dropped
        eventually(lambda: local.usage().held == MiB)
        assert kept[-1].item() == 1
    eventually(lambda: local.usage().held == 0)


def test_a_live_client_keeps_its_handles_and_a_killed_one_loses_them(hasty_server, hasty_local):
    with client(hasty_server, "while input() == '': print(x[-1].item(), flush=True)") as process:
        assert tell(process) == "7"
        outlive_a_lease(hasty_server, hasty_local)
        assert tell(process) == "7"
        process.kill()
    eventually(lambda: hasty_local.usage().used == 0)


def test_a_client_that_slept_past_its_lease_gets_an_error_and_goes_on(hasty_server, hasty_local):
    code = """
named = store.ones(2, name="named")
print(input(), flush=True)
input()
try: x[-1].item()
except tw.NotFound: print(named.tolist(), store.ones(1).item(), flush=True)
"""
    with client(hasty_server, code) as process:
        tell(process)
        suspend(process)
        try:
            eventually(lambda: hasty_local.usage().held == 0)
        finally:
            process.send_signal(signal.SIGCONT)
        assert tell(process) == "[1.0, 1.0] 1.0"


def test_handles_survive_an_outage_longer_than_the_lease(serve):
    server = serve("--lease-seconds", LEASE_SECONDS)
    with server.connect(shared_memory=False) as store, tw.open(server.directory) as local:
        x = store.full((MiB,), 7, dtype="uint8")
        server.kill()
        time.sleep(LEASE_SECONDS + 0.2)
        server.start()
        outlive_a_lease(server, local)
        assert x[-1].item() == 7


def test_a_forked_child_keeps_what_its_parent_drops(server, local):
    code = """
def work(x, go):
    go.wait()
    print(x[-1].item(), store.ones(1).item(), flush=True)

fork = multiprocessing.get_context("fork")
go = fork.Event()
child = fork.Process(target=work, args=(x, go))
child.start()
del x
store.ones(1 << 22)
while store.usage().held > 1 << 20:  # until a later release has arrived
    time.sleep(0.01)
go.set()
child.join()
input()
"""
    with client(server, code) as process:
        assert process.stdout.readline() == "7 1.0\n"
        eventually(lambda: local.usage().used == 0)  # long before the child's lease would end
        tell(process)


def test_a_child_that_never_uses_the_store_holds_nothing_once_it_ends(server, local):
    code = """
if not os.fork():
    os._exit(0)
os.wait()
del x
print(flush=True)
input()
"""
    with client(server, code) as process:
        process.stdout.readline()
        eventually(lambda: local.usage().used == 0)
        tell(process)


def test_a_forked_child_outlives_its_parent(hasty_server, hasty_local):
    code = """
parent = os.getpid()
if os.fork() == 0:
    while os.getppid() == parent:
        time.sleep(0.01)
    print(x[-1].item(), flush=True)
    input()
    print(x[-1].item(), flush=True)
"""
    with client(hasty_server, code) as process:
        assert process.stdout.readline() == "7\n"
        outlive_a_lease(hasty_server, hasty_local)
        assert tell(process) == "7"
    eventually(lambda: hasty_local.usage().used == 0)


@pytest.mark.usefixtures("local")
def test_parent_and_children_do_not_share_connections(server):
    code = """
def work(number):
    mine = store.full((3,), number)
    return all(mine.tolist() == [number] * 3 for _ in range(20))

with multiprocessing.get_context("fork").Pool(3) as pool:
    theirs = pool.map_async(work, range(6))
    print(work(9), all(theirs.get()))
    pool.close()
    pool.join()
"""
    assert run_python(CONNECT + code, server.url, server.token) == "True True"
