"""Who can open a store, tried as real other users."""

import grp
import os
import signal
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from processes import Child, fingerprint, in_child, insides_of, mount_tmpfs, private_mounts

import tensorwell as tw
from harness import shared_folder
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.fsck import check

# Users and groups need no entry in /etc to own files.
ANN, BOB, EVE, TEAM, OTHER_TEAM = range(61_001, 61_006)
DATA = np.arange(30_000.0)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def commons():
    """A folder like /dev/shm or /tmp."""
    with shared_folder() as folder:
        use(folder / "warm", disk_dir=folder / "warm disk")  # others may not read our modules
        (folder / "commons").mkdir()
        (folder / "commons").chmod(0o1777)
        folder.chmod(0o755)
        yield folder / "commons"


def become(user, *groups):
    try:
        os.setgroups(groups)
        os.setgid(user)
        os.setuid(user)
    except OSError as error:
        pytest.skip(f"root cannot become another user here: {error}")
    os.umask(0o077)


def as_user(user, *groups):
    return lambda function, *args, **options: in_child(
        lambda: (become(user, *groups), function(*args, **options))[1]
    )


ann, bob, eve = as_user(ANN, TEAM), as_user(BOB, TEAM), as_user(EVE)


def use(path, **options):
    """Read, change, replace and recycle what the last user left. Returns how many came before."""
    with closing(Engine.open(path, **options)) as engine, tw.open(path) as store:
        engine.store.directory.keep_note("token", "secret")
        for device in ("shm", "disk") if engine.store.disk.is_used else ("shm",):
            if device in store:
                assert np.array_equal(store[device].touch_().numpy(copy=True), DATA)
            for _ in range(2):
                store.put(device, DATA, device=device)
        if "visits" not in store:
            store.zeros(0, name="visits")
        assert not check(engine.store).damaged
        return len(store["visits"].append_(np.ones(1, np.float32))) - 1


def refused(path, match, **options):
    with pytest.raises(tw.Unauthorized, match=match):
        Engine.open(path, **options)


def modes(folder):
    paths = [path for path in (folder, *folder.rglob("*")) if not path.is_symlink()]
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def make(path, owner, group, mode):
    path.mkdir()
    os.chown(path, owner, group)
    path.chmod(mode)
    return path


def test_a_store_is_private_whatever_the_umask(directory):
    def scenario():
        os.umask(0)
        with tw.open(directory):
            use(directory, disk_dir=directory.parent / "disk")
            return modes(directory) | modes(directory.parent / "disk")

    assert in_child(scenario) == {0o600, 0o700}


def test_a_group_by_name_or_id(directory):
    number = os.getegid()
    for count, group in enumerate((grp.getgrgid(number).gr_name, number, f" {number}")):
        use(directory / str(count), group=group)
        assert modes(directory / str(count)) == {0o660, 0o2770}


@pytest.mark.parametrize("group", ["no such group", "", -1, 1 << 40, True, 1.5, "a\0b"])
def test_an_unknown_group_is_refused_before_anything_is_made(directory, group):
    with pytest.raises(tw.InvalidArgument, match="no Unix group"):
        Engine.open(directory, group=group)
    assert not directory.exists()


@pytest.mark.parametrize("name", ["file", "file/below", "loop", "nul\0"])
def test_a_path_that_cannot_be_a_directory(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(tw.InvalidArgument):
        tw.open(tmp_path / name)


def test_a_path_through_our_own_link_is_the_same_store(commons):
    (commons / "real").mkdir()
    (commons / "link").symlink_to("real")
    assert [use(commons / name / "store") for name in ("link", "real")] == [0, 1]


@needs_root
def test_nobody_else_opens_a_private_store(commons):
    ann(use, commons / "store")
    bob(refused, commons / "store", "another user")
    home = make(commons.parent / "home", ANN, ANN, 0o755)
    ann(use, home / "store")
    bob(refused, home / "store", "may not write.*--group")


@needs_root
@pytest.mark.parametrize("at_first", [True, False], ids=["from the start", "later"])
def test_a_group_shares_the_store_and_its_disk(commons, at_first):
    path, disk = commons / "store", commons / "disk"
    ann(use, path, disk_dir=disk, group=TEAM if at_first else None)
    ann(use, path, group=TEAM)
    assert [user(use, path) for user in (bob, ann, bob)] == [2, 3, 4]
    assert bob(use, path, group=TEAM, disk_dir=disk) == 5
    assert modes(path) | modes(disk) == {0o660, 0o2770}
    eve(refused, path, "another user")
    eve(refused, commons / "hers", "not in the group", group=TEAM)


@needs_root
def test_a_process_from_before_the_sharing_shares_what_it_makes(commons):
    def keep_open():
        become(ANN, TEAM)
        with tw.open(commons / "store") as store:
            store.put("early", DATA)
            os.kill(os.getpid(), signal.SIGSTOP)
            store.put("late", DATA)
            os.kill(os.getpid(), signal.SIGSTOP)

    with Child(keep_open) as early:
        assert early.wait() == "stopped"
        ann(use, commons / "store", group=TEAM)
        early.send(signal.SIGCONT)
        assert early.wait() == "stopped"
        bob(lambda: [tw.open(commons / "store")[name].zero_().shape for name in ("early", "late")])


@needs_root
def test_a_member_who_cannot_reach_the_disk_directory_harms_nothing(commons):
    def hold_a_temporary():
        become(ANN, TEAM)
        temporary = tw.open(commons / "store").ones(3, device="disk")
        os.kill(os.getpid(), signal.SIGSTOP)
        return temporary.fill_(2).tolist()

    def visit():
        with tw.open(commons / "store") as store:
            store.put("x", DATA)
            assert store.usage().disk
            for call in (lambda: store["disk"], lambda: store.ones(1, device="disk")):
                with pytest.raises(tw.TensorwellError, match="open to this user"):
                    call()

    home = make(commons.parent / "home", ANN, ANN, 0o700)
    ann(use, commons / "store", group=TEAM, disk_dir=home / "disk")
    with Child(hold_a_temporary) as holder:
        assert holder.wait() == "stopped"
        bob(visit)
        holder.send(signal.SIGCONT)
        assert holder.result() == [2, 2, 2]


@needs_root
def test_another_group_takes_the_place_of_the_first(commons):
    ann(use, commons / "store", group=TEAM)
    as_user(BOB, TEAM, OTHER_TEAM)(refused, commons / "store", "only its owner", group=OTHER_TEAM)
    as_user(ANN, TEAM, OTHER_TEAM)(use, commons / "store", group=OTHER_TEAM)
    as_user(EVE, OTHER_TEAM)(use, commons / "store")
    bob(refused, commons / "store", "another user")


def plant_directory(commons):
    (commons / "store").mkdir()
    (commons / "store").chmod(0o777)
    return commons / "store"


def plant_parent(commons):
    return plant_directory(commons) / "below"


def plant_link(commons):
    (commons / "store").symlink_to(commons.parent / "home")
    return commons / "store"


def plant_open_store(commons):
    use(commons / "store")
    for path in (commons / "store", *commons.glob("store/**/*")):
        path.chmod(0o777)
    return commons / "store"


def plant_marker(commons):
    (commons / "format").write_text("Tensorwell store, format 1")
    (commons / "format").chmod(0o666)
    return commons


@needs_root
@pytest.mark.parametrize("victim", [ann, as_user(0)], ids=["user", "root"])
@pytest.mark.parametrize(
    "plant", [plant_directory, plant_parent, plant_link, plant_open_store, plant_marker]
)
def test_what_another_user_planted_is_refused_untouched(commons, plant, victim):
    make(commons.parent / "home", ANN, ANN, 0o700)
    path = eve(plant, commons)
    before = fingerprint(commons.parent)
    victim(refused, path, f"another user \\(uid {EVE}\\)")
    assert fingerprint(commons.parent) == before


@needs_root
def test_a_planted_disk_directory_or_token_is_refused(commons):
    def keep_token():
        with insides_of(commons) as insides, pytest.raises(tw.Unauthorized, match="another user"):
            insides.directory.keep_note("token", "ours")

    ann(refused, commons / "mine", "another user", disk_dir=eve(plant_directory, commons))
    eve((commons / "token").write_text, "known to eve")
    ann(keep_token)


@needs_root
def test_a_planted_default_directory_is_refused(monkeypatch):
    monkeypatch.delenv("TENSORWELL_DIR")

    def scenario():
        private_mounts(users=False)
        shm = mount_tmpfs(Path("/dev/shm"), "size=16m")
        make(shm / f"tensorwell-{ANN}", BOB, TEAM, 0o770)
        ann(refused, None, "not your own")
        bob(lambda: tw.open().close())
        return modes(shm / f"tensorwell-{BOB}")

    assert in_child(scenario) == {0o600, 0o700}


@needs_root
@pytest.mark.parametrize("below", ["", "tensorwell"], ids=["itself", "below"])
@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=["emptyDir", "tmpfs"])
def test_a_root_owned_volume_works_and_stays_as_it_is(commons, mode, below):
    volume = make(commons / "volume", 0, 0, mode)
    assert ann(use, volume / below) == 0
    bob(refused, volume / below, "another user")
    assert ann(use, volume / below, group=TEAM) == 1
    assert [user(use, volume / below) for user in (bob, ann)] == [2, 3]
    eve(refused, volume / below, "another user")
    assert (volume.stat().st_gid, stat.S_IMODE(volume.stat().st_mode)) == (0, mode)


@needs_root
@pytest.mark.parametrize(
    ("owner", "mode"),
    [(0, 0o2777), (0, 0o3777), (0, 0o770), (EVE, 0o2770)],
    ids=["fsGroup", "fsGroup on a tmpfs", "root's", "a third user's"],
)
def test_a_directory_that_was_made_for_a_group_is_shared(commons, owner, mode):
    volume = make(commons / "volume", owner, TEAM, mode)
    assert [user(use, volume) for user in (ann, bob, ann)] == [0, 1, 2]


@needs_root
def test_what_root_makes_in_a_users_store_is_that_users(commons):
    def scenario():
        private_mounts(users=False)
        mounted = mount_tmpfs(commons / "mounted", f"size=16m,uid={ANN},gid={ANN},mode=700")
        for path in (mounted, make(commons.parent / "home", ANN, ANN, 0o700)):
            assert use(path, disk_dir=path / "disk") == 0
            assert [ann(use, path), use(path), ann(use, path)] == [1, 2, 3]

    in_child(scenario)
