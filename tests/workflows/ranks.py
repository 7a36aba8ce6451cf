"""Real gloo ranks on loopback, as forks of one interpreter that has imported torch."""

import json
from pathlib import Path

from harness import run_python

_PROGRAM = """
    import importlib, json, os, traceback, warnings
    from datetime import timedelta
    import torch
    import torch.distributed.checkpoint.state_dict

    sys.path.insert(0, sys.argv[1])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    folder, jobs = sys.argv[2], json.loads(sys.argv[3])

    def be_a_rank(number, rank, size, function, arguments):
        os.dup2(2, 1)  # some releases of gloo print
        meeting, patience = f"file://{folder}/meeting-{number}", timedelta(seconds=60)
        torch.distributed.init_process_group("gloo", meeting, patience, size, rank)
        function(rank, *arguments)

    for number, (module, name, size, arguments) in enumerate(jobs):
        function, children = getattr(importlib.import_module(module), name), []
        for rank in range(size):
            if not (child := os.fork()):
                try:
                    be_a_rank(number, rank, size, function, arguments)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            children.append(child)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]))
        sys.stdout.flush()
"""


def run_jobs(folder, *jobs):
    """Each job is `(function, ranks, *arguments)`. They run in turn, and give their exit codes."""
    described = [(job.__module__, job.__name__, size, arguments) for job, size, *arguments in jobs]
    output = run_python(_PROGRAM, Path(__file__).parent.parent, folder, json.dumps(described))
    return list(map(json.loads, output.splitlines()))
