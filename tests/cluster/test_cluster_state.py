"""Attributes, state and records under `cluster/`."""

import numpy as np
import pytest
from test_cluster_names import cluster, nodes, stores  # noqa: F401

import tensorwell as tw
from workflows.values import PLAIN, assert_same

pytestmark = pytest.mark.cluster


def test_every_node_has_them(stores):  # noqa: F811
    texts = tw.records("é" * (number % 200) for number in range(20_000))
    stores[0].put_state("cluster/run", {"plain": PLAIN, "texts": texts}, attrs={"step": 1})
    stores[0].put("cluster/x", np.ones(2), attrs={"units": "µm"})
    for store in stores:
        state = store.get_state("cluster/run")
        assert_same(state["plain"], PLAIN)
        assert state["texts"].__getitems__([19_999, 1]) == ["é" * 199, "é"]
        assert store.get_group("cluster/run").attrs == {"step": 1}
        assert store["cluster/x"].attrs == {"units": "µm"}


def test_what_would_change_a_name_in_place_is_refused(stores):  # noqa: F811
    stores[0].put("cluster/x", [1])
    with pytest.raises(tw.InvalidArgument, match="cluster"):
        stores[0].set_attrs("cluster/x", {})
    with pytest.raises(tw.InvalidArgument, match="cluster"):
        stores[0].draft("cluster/scan", {"x": "int8"})
