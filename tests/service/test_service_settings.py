"""Settings are checked before anything is bound or created, so these start no server."""

import re

import pytest
from pydantic import ValidationError
from watched import refusal

from harness import ROOT
from tensorwell_service.settings import Settings

CLUSTER = {"etcd": "127.0.0.1:2379", "advertise": "127.0.0.1:8470"}


@pytest.mark.parametrize(
    ("given", "blamed", "cause"),
    [
        *[
            ({"auth": False, "host": host}, "host", "--no-auth")
            for host in ("0.0.0.0", "::", "0", "192.0.2.1", "node.test", "localhost.site.test")
        ],
        ({"auth": False, "read_token": "t"}, "read_token", "--no-auth"),
        ({"host": ""}, "host", "address"),
        ({"host": "127.0.0.1:8470"}, "host", "--port"),
        ({"token": "two words"}, "token", "no spaces"),
        ({"group": "no-such-group-here"}, "group", "no Unix group"),
        ({"tls_key": __file__}, "tls_key", "--tls-cert"),
        ({"tls_cert": "missing.pem"}, "tls_cert", "file"),
        ({"tls_cert": __file__, "uds": "s"}, "tls_cert", "--uds"),
        ({"log_format": "xml"}, "log_format", "json"),
        ({"etcd": "127.0.0.1:2379"}, "etcd", "--advertise"),
        ({"advertise": "127.0.0.1:8470"}, "advertise", "--etcd"),
        (CLUSTER | {"uds": "s"}, "etcd", "--uds"),
        (CLUSTER | {"etcd_password": "p"}, "etcd_password", "--etcd-user"),
        (CLUSTER | {"etcd_key": __file__}, "etcd_key", "--etcd-cert"),
        (CLUSTER | {"cluster_name": "a/b"}, "cluster_name", "letters"),
        (CLUSTER | {"etcd": "127.0.0.1:2379,ftp://a:1"}, "etcd", "http://host:port"),
        *[
            (CLUSTER | {"advertise": url}, "advertise", "http://host:port")
            for url in ("0.0.0.0:1", "http://[::]:1", "node", ":1", "a:b", "http://u:p@a:1", "")
        ],
    ],
)
def test_a_mistake_names_its_flag_and_cause(given, blamed, cause):
    with pytest.raises(ValidationError) as caught:
        Settings(**given)
    [error] = caught.value.errors()
    assert error["loc"] == (blamed,)
    assert cause in error["msg"]


@pytest.mark.parametrize(
    "where",
    [
        *({"host": host} for host in ("127.0.0.1", "127.0.0.2", "Localhost", "::1", "[::1]")),
        {"host": "0.0.0.0", "uds": "s"},
    ],
)
def test_no_auth_is_allowed_on_loopback_or_a_socket(where):
    assert not Settings(auth=False, **where).auth


def test_settings_are_read_as_people_type_them(monkeypatch):
    typed = {"LOG_FORMAT": "JSON", "CAPACITY": "8 GiB", "ACCESS_LOG": "yes", "GROUP": ""}
    for name, value in typed.items():
        monkeypatch.setenv(f"TENSORWELL_{name}", value)
    settings = Settings(etcd="a:1, https://b:2/", advertise="node:8470")
    assert (settings.log_format, settings.capacity, settings.access_log) == ("json", 8 << 30, True)
    assert (settings.etcd, settings.advertise) == ("a:1,https://b:2", "http://node:8470")
    assert Settings(uds="unix:///run/tensorwell.sock").uds == "/run/tensorwell.sock"


def test_no_token_is_shown():
    assert "s3cret" not in repr(Settings(token="s3cret", read_token="s3cret-too"))
    with pytest.raises(ValidationError) as caught:
        Settings(token="s3cret with spaces")
    assert "s3cret" not in str(caught.value)


def test_a_refusal_is_one_line_and_creates_nothing(directory):
    assert "--read-token" in refusal(directory, "--no-auth", "--read-token", "t")
    assert not directory.exists()


@pytest.mark.slow
def test_a_bad_authority_for_etcd_is_refused_before_the_start(directory):
    flags = ("--etcd", "https://127.0.0.1:1", "--advertise", "127.0.0.1:1", "--etcd-ca", __file__)
    assert "--etcd-ca" in refusal(directory, *flags)


def test_the_manual_has_every_setting_with_its_default():
    names = list(Settings.model_fields)
    page = (ROOT / "docs/service.md").read_text()
    rows = dict(re.findall(r"^\| `--(?:no-)?([\w-]+)[^|]*\| ([^|]*) \|", page, re.MULTILINE))
    assert list(rows) == [name.replace("_", "-") for name in names[: names.index("etcd")]]
    for flag, default in rows.items():
        field = Settings.model_fields[flag.replace("-", "_")]
        if field.default is not None and field.annotation is not bool:
            assert default.strip("`") == str(field.default), flag
