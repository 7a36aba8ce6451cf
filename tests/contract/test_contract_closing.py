import numpy as np
import pytest

import tensorwell as tw


def test_a_closed_store_reads_nothing_more_and_its_arrays_stay(open_store):
    store = open_store()
    x, member = store.ones(2), store.put_group("g", {"a": np.ones(2)})["a"]
    arrays = [x.numpy(), member.numpy()]
    store.close()
    for tensor in (x, member):
        for read in (tensor.numpy, tensor.tolist, tensor.tobytes, tensor.digest):
            with pytest.raises(tw.Unavailable, match="closed"):
                read()
    assert [array.tolist() for array in arrays] == [[1, 1]] * 2
