"""An example worker: whenever `input` changes, it publishes the squares as `output`."""

import signal
import sys

import numpy as np

import tensorwell as tw


def square(store: tw.Store) -> None:
    values = store["input"].numpy()  # the shared memory itself, not a copy
    store.put("output", np.square(values))
    print(f"squared {values.size} elements", flush=True)


def main() -> None:
    # A container's first process ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    # The service is at TENSORWELL_URL. Its token is in TENSORWELL_TOKEN or the store's directory.
    with tw.connect(shared_memory=True) as store:
        print("attached to the store's memory", flush=True)
        version = 0
        while True:
            version = store.wait("input", newer_than=version)
            try:
                square(store)
            except (tw.NotFound, tw.OutOfMemory) as error:
                print(f"skipped version {version}: {error}", flush=True)


if __name__ == "__main__":
    main()
