"""A real cgroup, most of whose memory the kernel uses to cache inodes and names."""

import pytest
from test_full_memory import cgroup

from harness import MiB, run_python
from tensorwell_core.memory import host

MAKE_FILES_AND_A_TENSOR = """
    from pathlib import Path
    for number in range(170_000):
        Path(sys.argv[2], str(number)).touch()
    print(tw.open(sys.argv[1]).ones(100 << 20, dtype="uint8").nbytes)
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2], ids=["v1", "v2"])
def test_the_kernels_caches_give_way_to_a_tensor(version, directory, tmp_path):
    if host.is_tmpfs(str(tmp_path)):
        pytest.skip("the inodes of a tmpfs are no cache")
    with cgroup(version, 300 * MiB) as join:
        nbytes = run_python(MAKE_FILES_AND_A_TENSOR, directory, tmp_path, preexec_fn=join)
    assert int(nbytes) == 100 * MiB
