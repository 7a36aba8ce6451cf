"""What importing the package gives, and what it costs."""

import ast

import tensorwell as tw
from harness import run_python


def test_every_public_name_is_listed():
    public = {name for name in dir(tw) if name[0] != "_"}
    assert sorted(tw.__all__) == sorted(public - {"dcp", "protocol"})


def test_importing_loads_neither_the_service_nor_torch_nor_the_linux_engine():
    loaded = set(ast.literal_eval(run_python("print(list(sys.modules))")))
    assert loaded.isdisjoint({"fastapi", "pydantic", "httpx", "torch", "sqlite3", "asyncio"})


def test_the_http_client_needs_nothing_that_only_linux_has(serve):
    client = """
        sys.modules["fcntl"] = sys.modules["resource"] = None
        with tw.connect(*sys.argv[1:], shared_memory=False) as store:
            print(store.arange(3).reshape(3, 1).tolist())
        print("tensorwell_core.memory.libc" in sys.modules)
    """
    server = serve()
    assert run_python(client, server.url, server.token) == "[[0], [1], [2]]\nFalse"


def test_capacity_is_kept_in_the_directory(directory):
    for given, expected in [("8 MiB", 8 << 20), (None, 8 << 20), (1 << 24, 1 << 24)]:
        with tw.open(directory, capacity=given) as store:
            assert store.usage().capacity == expected


def test_the_owner_needs_no_token_and_maps_by_default(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("TENSORWELL_DIR", str(server.directory))
    monkeypatch.setenv("TENSORWELL_URL", server.url)
    with tw.connect() as client, tw.open() as embedded:
        array = client.zeros(2, name="x").numpy()
        embedded["x"].fill_(1)
        assert (client.shared_memory, array.tolist()) == (True, [1, 1])
