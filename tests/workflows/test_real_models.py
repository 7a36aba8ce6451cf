"""Following downloaded models, and following under gunicorn."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

import tensorwell as tw
from harness import eventually
from workflows.peers import is_in_a_store, status

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
TOKENS = torch.arange(100, 108)[None]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def store(directory):
    with tw.open(directory) as opened:
        yield opened


def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)


def on_meta(kind, name, transformers):
    with torch.device("meta"):
        return kind.from_config(transformers.AutoConfig.from_pretrained(name)).eval()


def generate(model):
    return model.generate(TOKENS, max_new_tokens=6, do_sample=False, pad_token_id=0).tolist()


def test_minilm_on_meta_in_another_dtype_and_from_a_state_dict(store, transformers):
    kind = transformers.AutoModel
    trained = kind.from_pretrained(MINILM)
    store.publish_module("m", trained)
    from_meta = store.follow_module("m", lambda: on_meta(kind, MINILM, transformers))
    halved = store.follow_module("m", lambda: kind.from_pretrained(MINILM, dtype=torch.bfloat16))
    for _ in range(2):
        train(trained)
        store.publish_module("m", trained)
        expected = trained(TOKENS, output_hidden_states=True).hidden_states
        with from_meta.current() as model:
            got = model(TOKENS, output_hidden_states=True).hidden_states
            torch.testing.assert_close(got, expected)
    store.put_group("m", trained.state_dict())
    with from_meta.current():
        assert "the group lacks 'embeddings.position_ids'" in str(from_meta.error)
    with halved.current() as model:
        torch.testing.assert_close(model(TOKENS)[0], trained.bfloat16()(TOKENS)[0])


def test_gpt2_generates_on_one_version_with_no_private_copy(store, transformers):
    kind = transformers.AutoModelForCausalLM
    trained = kind.from_pretrained(GPT2)
    live = store.follow_module("m", lambda: kind.from_pretrained(GPT2))
    before = generate(trained)
    train(trained)
    after = generate(trained)
    with live.current() as old:
        generate(old)
        weights, private = store.publish_module("m", trained).nbytes, status("RssAnon")
        with live.current() as new:
            assert (generate(old), generate(new)) == (before, after)
            assert status("RssAnon") - private < weights / 1024 / 50
    assert before != after
    assert new.lm_head.weight is new.transformer.wte.weight
    assert all(map(is_in_a_store, new.parameters()))


def test_gpt2_with_a_lora_adapter(store, transformers):
    peft = pytest.importorskip("peft")

    def build():
        base = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        return peft.get_peft_model(base, config).eval()

    trained, live = build(), store.follow_module("m", build)
    for _ in range(2):
        train(trained)
        version = store.publish_module("m", trained).version
        with live.current() as model:
            torch.testing.assert_close(model(TOKENS).logits, trained(TOKENS).logits)
            assert generate(model) == generate(trained)
            with model.disable_adapter():
                assert not torch.allclose(model(TOKENS).logits, trained(TOKENS).logits)
    store.put_group("m", peft.get_peft_model_state_dict(trained))
    with live.current():
        assert (live.version, "the group lacks" in str(live.error)) == (version, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap", [lambda model: torch.compile(model, backend="eager"), torch.jit.script]
)
def test_compiled_and_scripted_modules(store, wrap):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(4, 4))

    live, ones = store.follow_module("m", lambda: wrap(build())), torch.ones(4)
    with live.current() as first:
        answer = first(ones)
        for trained in (build(), wrap(build())):
            store.publish_module("m", trained)
            with live.current() as model:
                assert torch.equal(model(ones), trained(ones))
        assert torch.equal(first(ones), answer)


APP = """
import json, os, torch, tensorwell as tw

def build():
    with torch.device("meta"):
        return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))

live = tw.open().follow_module("m", build)

def app(environ, respond):
    with live.current() as model, torch.no_grad():
        model(torch.ones(256, 512))
        marks = sorted({layer.bias[0].item() for layer in model})
        respond("200 OK", [])
        return [json.dumps([os.getpid(), live.version, marks]).encode()]
"""


@pytest.mark.parametrize("flags", [[], ["--preload"]])
def test_gunicorns_workers_follow_and_restart_on_the_newest(store, directory, tmp_path, flags):
    pytest.importorskip("gunicorn")
    trained = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    marks = {}

    def publish():
        for layer in trained:
            layer.bias.data[0] = len(marks)
        marks[store.publish_module("m", trained).version] = [len(marks)]

    def ask(_=None):
        newest = max(marks.copy())
        with closing(HTTPConnection(*listener.getsockname(), timeout=120)) as connection:
            connection.request("GET", "/")
            pid, version, seen = json.load(connection.getresponse())
        assert version >= newest
        answers.append((version, seen))
        return pid

    publish()
    (tmp_path / "served.py").write_text(APP)
    answers, listener = [], socket.create_server(("127.0.0.1", 0))
    command = [sys.executable, "-m", "gunicorn", "served:app", "--workers=2", "--threads=3"]
    command += [f"--bind=fd://{listener.fileno()}", "--no-control-socket", "--timeout=120", *flags]
    options = {"cwd": tmp_path, "env": os.environ | {"TENSORWELL_DIR": str(directory)}}
    with listener, subprocess.Popen(command, pass_fds=[listener.fileno()], **options) as server:
        try:
            with ThreadPoolExecutor(6) as pool:
                eventually(lambda: len(set(pool.map(ask, range(12)))) == 2, 120)
                asked = pool.map(ask, range(150))
                for _ in range(9):
                    ask()
                    publish()
                workers = set(asked)
                os.kill(min(workers), signal.SIGKILL)
                publish()
                eventually(lambda: set(pool.map(ask, range(12))) - workers, 120)
        finally:
            server.terminate()
    assert len({version for version, _ in answers}) > 2
    assert [(version, seen) for version, seen in answers if seen != marks[version]] == []
