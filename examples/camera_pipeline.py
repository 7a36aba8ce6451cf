"""A camera's 1080p frames go to two workers, which find a ball in each without copying it.

One worker is killed with a frame in its hands. The other gets that frame, so none is lost.
"""

import multiprocessing
import os
import signal

import numpy as np

import tensorwell as tw

FRAMES, HEIGHT, WIDTH, BALL = 120, 1080, 1920, 40


def film(frames: tw.Table) -> None:
    """`add` waits while the workers are behind, so four frames are all the memory this takes."""
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for number in range(FRAMES):
        ball = image[500 : 500 + BALL, 10 * number : 10 * number + BALL]
        ball[...] = 255
        frames.add({"number": number, "image": image})
        ball[...] = 0


def detect(frames: tw.Reader, results: tw.Table, crashes: bool) -> None:
    while True:
        with frames.take(copy=False) as rows:
            if crashes:
                os.kill(os.getpid(), signal.SIGKILL)
            left = rows["image"][0, ::BALL, :, 0].max(0).argmax()
            results.add({"number": rows["number"][0], "left": left, "attempts": rows.attempts[0]})


def start(target, *args) -> multiprocessing.Process:
    process = multiprocessing.Process(target=target, args=args, daemon=True)
    process.start()
    return process


if __name__ == "__main__":
    store = tw.open()
    frame = {"number": "int64", "image": ("uint8", (HEIGHT, WIDTH, 3))}
    frames = store.table("examples/frames", frame, rows=4, when_full="wait")
    result = dict.fromkeys(["number", "left", "attempts"], "int64")
    results = store.table("examples/results", result, rows=64, when_full="wait")
    workers, report = frames.reader("workers"), results.reader("report")

    start(film, frames)
    start(detect, workers, results, True).join()  # the first worker dies at once
    start(detect, workers, results, False)
    start(detect, workers, results, False)

    # A worker that dies after its result is added leaves its frame to be done again, hence a dict.
    found, repeated = {}, []
    while len(found) < FRAMES:
        with report.take(64, timeout=60) as rows:
            found.update(zip(rows["number"].tolist(), rows["left"].tolist(), strict=True))
            repeated += rows["number"][rows["attempts"] > 1].tolist()

    right = sum(left == 10 * number for number, left in found.items())
    print(f"the ball was found in the right place in {right} of {FRAMES} frames")
    print(f"a worker was killed, and another got its frames: {repeated}")
    for table in (frames, results):
        store.delete(table.name)
