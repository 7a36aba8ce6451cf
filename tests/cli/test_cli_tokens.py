"""`token create`, `list` and `revoke`."""

import pytest
from command_line import invoke

import tensorwell as tw


@pytest.mark.parametrize("way", ["--dir", "--url"])
def test_the_life_of_a_token(serve, way):
    server = serve()
    flags = (
        [way, server.directory] if way == "--dir" else [way, server.url, "--token", server.token]
    )
    created = invoke("token", "create", "--prefix", "team/", "--ttl", 60, *flags)
    [secret] = created.text.splitlines()
    assert secret not in created.errors
    other = invoke(*flags, "token", "create", "--prefix", "z", "--read-only", "--json").json
    listed = invoke("token", "list", "--json", *flags).json
    assert [(each["prefix"], each["read_only"]) for each in listed] == [
        ("team/", False),
        ("z", True),
    ]
    assert listed[0]["id"] in created.errors
    assert invoke("token", "list", *flags).rows[2].startswith(f"{other['id']} z read ")

    with server.connect(token=secret) as store:
        store.ones(1, name="team/x")
        assert invoke("ls", "--url", server.url, "--token", secret).rows[1].startswith("team/x")
        assert "own" in invoke("token", "list", "--url", server.url, "--token", secret).refusal()
        assert invoke("token", "revoke", secret, *flags).text == f"revoked {listed[0]['id']}\n"
        with pytest.raises(tw.Unauthorized, match="revoked"):
            store.list()
    assert invoke("token", "revoke", other["id"], *flags).status == 0
    assert "no such token" in invoke("token", "revoke", other["id"], *flags).refusal()
    assert invoke("token", "list", "--json", *flags).json == []


@pytest.mark.parametrize(
    "arguments",
    [["create"], ["create", "--prefix", ""], ["revoke"], ["list", "x"], ["make"], ["--read-only"]],
)
def test_misuse(arguments):
    invoke("token", *arguments).refusal(2)
