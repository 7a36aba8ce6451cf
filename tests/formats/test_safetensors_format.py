import io
import json
import math

import numpy as np
import pytest
import safetensors as reference
import safetensors.numpy as reference_numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from tensorwell_core.dtypes import BUILT_IN, PACKED, resolve
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import safetensors
from tensorwell_core.formats.contents import NO_NOTES, Notes
from tensorwell_core.stream import Stream

from .support import damaged, joined, noise, seeded, stream_of


def written(members, notes=NO_NOTES):
    length, chunks = safetensors.write(members, notes)
    data = joined(chunks)
    assert len(data) == length
    return data


def parsed(data):
    """The contents, and each key's bytes."""
    file = io.BytesIO(data)
    contents = safetensors.read_header(file.read)
    body = file.read()
    return contents, {
        key: body[begin : begin + layout.nbytes]
        for key, (layout, begin) in contents.entries.items()
    }


def framed(document):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    return len(text).to_bytes(8, "little") + text


def entry(begin=0, end=4, **changes):
    return {"dtype": "F32", "shape": [1], "data_offsets": [begin, end]} | changes


def noted(key, value):
    return framed({"__metadata__": {f"tensorwell.{key}": json.dumps(value)}, "a": entry()})


@st.composite
def groups(draw):
    dtypes = st.sampled_from([row.numpy for row in (*BUILT_IN, *PACKED, resolve("M8[s]"))])
    shapes = numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3)
    streams = draw(
        st.lists(st.builds(noise, dtypes, shapes).map(stream_of), min_size=1, max_size=5)
    )
    return draw(st.dictionaries(st.text(max_size=3), st.sampled_from(streams), max_size=8))


attributes = st.dictionaries(
    st.text(max_size=2) | st.sampled_from(["format", "tensorwell.ties", "tensorwell.key"]),
    st.text(max_size=1) | st.integers(),
    max_size=2,
)


@seeded
@given(groups(), st.builds(Notes, attributes, st.none() | st.text(max_size=1)))
def test_round_trip(members, notes):
    data = written(members, notes)
    contents, values = parsed(data)
    assert list(contents.entries) == list(members)
    assert contents.notes == notes
    assert (len(data) - contents.nbytes) % 64 == 0
    for key, member in members.items():
        ours = contents.entries[key]
        assert (ours.layout, values[key]) == (member.layout, joined(member.chunks()))
        assert ours.begin % math.gcd(member.layout.dtype.itemsize, 64) == 0
        for other in members:
            is_tied = other == key or (members[other] is member and member.layout.numel > 0)
            assert (contents.entries[other] is ours) == is_tied
    theirs = dict(reference.deserialize(data))
    distinct = {member if member.layout.numel else key for key, member in members.items()}
    assert len(theirs) == len(distinct)
    assert all(fields["data"] == values[key] for key, fields in theirs.items())


@pytest.mark.parametrize("dtype", [row for row in BUILT_IN if row.safetensors], ids=str)
def test_dtype_codes_are_the_librarys(dtype):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save

    contents, _ = parsed(save({"a": torch.empty(2, dtype=getattr(torch, dtype.name))}))
    assert contents.entries["a"].layout.dtype is dtype


@pytest.mark.parametrize("dtype", [row for row in BUILT_IN if not row.safetensors], ids=str)
def test_a_dtype_that_the_format_lacks_is_refused_by_name(dtype):
    with pytest.raises(InvalidArgument, match=dtype.name):
        safetensors.write({"a": stream_of(noise(dtype.numpy, (2,)))}, extended=False)


def test_an_alias_needs_no_layout():
    layout = stream_of(np.zeros(2)).layout
    head, order = safetensors.header({"a": layout}, {"b": "a"}, extended=False)
    entries = parsed(head)[0].entries
    assert order == ["a"]
    assert entries["a"] is entries["b"]


def test_metadata_that_names_a_key_is_no_tie():
    contents, _ = parsed(reference_numpy.save({"3": np.zeros(1)}, {"epoch": "3"}))
    assert (list(contents.entries), contents.notes) == (["3"], Notes({"epoch": "3"}))


def test_packed_floats_are_the_librarys():
    torch = pytest.importorskip("torch")
    from safetensors.torch import save

    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch has no float4")
    theirs = save({"a": torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)})
    contents, values = parsed(theirs)
    layout = contents.entries["a"].layout
    assert (layout.dtype.name, layout.shape) == ("float4_e2m1fn_x2", (2, 3))
    ours = written({"a": Stream(layout, lambda: iter([values["a"]]))})
    assert reference.deserialize(ours) == reference.deserialize(theirs)


def test_a_lone_surrogate_cannot_be_written():
    with pytest.raises(InvalidArgument, match="surrogate"):
        safetensors.write({"\ud800": stream_of(np.zeros(1))})


def test_a_member_may_have_the_key_that_the_format_reserves():
    contents, _ = parsed(written({"__metadata__": stream_of(np.zeros(1))}))
    assert list(contents.streams(Stream)) == ["__metadata__"]


def test_a_stream_that_ends_early_is_not_passed_off_as_whole():
    short = Stream(stream_of(np.zeros(2)).layout, lambda: iter([bytes(15)]))
    with pytest.raises(InvalidArgument, match="too short"):
        written({"a": short})


BAD = {
    "empty": (b"", "cut short"),
    "cut header": (framed({})[:-1], "cut short"),
    "huge header": (b"\xff" * 8, "past the limit"),
    "not JSON": (framed(b"{a}"), "not valid JSON"),
    "not UTF-8": (framed("{}".encode("utf-16")), "not valid JSON"),
    "not an object": (framed([]), "JSON object"),
    "deep nesting": (framed(b"[" * 100_000 + b"]" * 100_000), "nested too deeply"),
    "countless arrays": (framed(b"[" * 6_000_000), "too many"),
    "endless number": (framed(b'{"a":' + b"9" * 100_000 + b"}"), "not valid JSON"),
    "duplicate key": (framed(b'{"a":1,"a":2}'), "duplicate key 'a'"),
    "surrogate": (framed({"\ud800": entry()}), "surrogate"),
    "unknown field": (framed({"a": entry(extra=[[]])}), "expected dtype, shape"),
    "packed dtype": (framed({"a": entry(dtype="F4")}), "'a': F4 packs 2"),
    "unknown dtype": (framed({"a": entry(dtype="F3")}), "'a': dtype 'F3'"),
    "dtype of a list": (framed({"a": entry(dtype=[])}), "dtype"),
    "boolean size": (framed({"a": entry(shape=[True])}), "list of integers"),
    "NaN size": (framed({"a": entry(shape=[float("nan")])}), "list of integers"),
    "negative size": (framed({"a": entry(shape=[-1])}), "negative"),
    "too many elements": (framed({"a": entry(shape=[1 << 40, 1 << 40])}), "overflows"),
    "wrong span": (framed({"a": entry(0, 8)}), "do not span"),
    "negative offset": (framed({"a": entry(-4, 0)}), "do not span"),
    "one offset": (framed({"a": entry(data_offsets=[4])}), "do not span"),
    "hole": (framed({"a": entry(), "b": entry(8, 12)}), "'b' leaves a hole"),
    "overlap": (framed({"a": entry(), "b": entry(2, 6)}), "'b' overlaps"),
    "nested metadata": (framed({"__metadata__": {"a": {}}}), "text to text"),
    "tie to nothing": (noted("ties", {"b": "c"}), "holds no data"),
    "tie with data": (noted("ties", {"a": "a"}), "its own data"),
    "ties of a list": (noted("ties", []), "JSON object"),
    "wrong recorded dtype": (noted("dtypes", {"a": "complex128"}), "cannot be complex128"),
    "unknown recorded dtype": (noted("dtypes", {"a": "posit8"}), "posit8"),
    "order of lists": (noted("order", {"keys": [[]]}), "must list keys"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_refused(data, cause):
    with pytest.raises(InvalidArgument, match=cause) as refusal:
        parsed(data)
    assert len(str(refusal.value)) < 600


@seeded
@given(damaged(reference_numpy.save({"a": noise("f4", (2, 9)), "b": noise("u1", (10,))})))
def test_damage_is_judged_as_the_library_judges_it(data):
    try:
        theirs = {key: fields["data"] for key, fields in reference.deserialize(data)}
    except reference.SafetensorError:
        theirs = None
    try:
        contents, ours = parsed(data)
        whole = len(data) == 8 + int.from_bytes(data[:8], "little") + contents.nbytes
    except InvalidArgument:
        whole = False
    assert (ours if whole else None) == theirs


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 8) | st.floats() | st.sampled_from(["F32", "U8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=4,
)


@seeded
@given(st.sampled_from(list(entry())), json_values)
def test_any_value_in_a_field_is_refused_or_valid(field, value):
    head = framed({"a": entry(**{field: value})})
    try:
        contents, _ = parsed(head)
    except InvalidArgument:
        return
    [(_, theirs)] = reference.deserialize(head + bytes(contents.nbytes))
    assert tuple(theirs["shape"]) == contents.entries["a"].layout.shape
