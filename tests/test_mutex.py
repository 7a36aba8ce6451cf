from harness import run_python

INTERRUPT_OFTEN = """
    import signal
    from concurrent.futures import ThreadPoolExecutor
    from tensorwell_core.mutex import Mutex

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    mutexes = [Mutex() for _ in range(300)]
    for mutex in mutexes:
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
            while True:
                with mutex:
                    pass
        except KeyboardInterrupt:
            pass
    with ThreadPoolExecutor(1) as other:
        print(sum(other.map(lambda mutex: mutex.acquire(blocking=False), mutexes)))
"""


def test_an_interrupt_never_leaves_it_locked():
    assert run_python(INTERRUPT_OFTEN) == "300"
