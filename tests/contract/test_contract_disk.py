"""Where the disk device differs from memory."""

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB


def test_copies_ask_first_and_fall_back_to_row_major(store):
    source = store.arange(24).view(1, 2, 3, 4).to(memory_format="channels_last")
    on_disk = source.to("disk")
    for copy in (
        on_disk,
        source.clone(device="disk"),
        on_disk.transpose(1, 3).clone().transpose(1, 3).contiguous(),
    ):
        assert (copy.device, copy.stride()) == ("disk", (24, 12, 4, 1))
        assert copy.tolist() == source.tolist()
    assert store.empty_like(source, device="disk").is_contiguous()
    assert store.empty_like(source).stride() == source.stride() == (24, 1, 8, 2)
    assert on_disk.to("disk") is on_disk
    assert on_disk.to("shm").device == "shm"


def test_strides_are_refused(store):
    for call in (
        lambda: store.empty_strided((2, 3), (1, 2), device="disk"),
        lambda: store.empty(1, 2, 3, 4, memory_format="channels_last", device="disk"),
        lambda: store.empty(1, device="disk").new_empty_strided((2,), (1,)),
    ):
        with pytest.raises(tw.InvalidArgument, match="disk device"):
            call()


def test_disk_tensors_are_static(store):
    x = store.zeros(2, 3, device="disk", name="x")
    assert (x.dynamism, x.resize_(2, 3).shape) == ("static", (2, 3))
    for call in (lambda: x.resize_(1, 3), lambda: x.append_([1, 2, 3]), lambda: x.reserve_(99)):
        with pytest.raises(tw.InvalidArgument, match="static"):
            call()
    with pytest.raises(tw.InvalidArgument, match="static"):
        store.empty(1, device="disk", dynamism="unbounded")


def test_they_do_not_count_against_the_capacity(store):
    store.ones(MiB, device="disk", name="x").flush()
    usage = store.usage()
    assert (usage.used, usage.tensors) == (0, 1)
    assert 4 * MiB < usage.disk < 5 * MiB


def test_groups(store):
    tied = np.arange(3, dtype="int8")
    members = {"a": tied, "wide": np.ones(2), "b": tied, "none": np.empty((0, 2))}
    store.put_group("g", members, device="disk")
    group = store.get_group("g")
    assert (list(group), group["wide"].device, group.nbytes) == (list(members), "disk", 19)
    for key, array in group.numpy().items():
        np.testing.assert_array_equal(array, members[key], strict=True)
