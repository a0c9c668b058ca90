"""Plays a .dat file at the camera's pace, as a driver would deliver it, and reconstructs it live."""

import itertools
import queue
import sys
import threading
import time

import spikeline

RATE = 20_000  # read-outs a second
BUFFER_READOUTS = 400
BUFFER_BYTES = BUFFER_READOUTS * 400 * 250 // 8
BUFFER_COUNT = 30  # the driver's pool; a buffer that finds it full is lost


def run_driver(path, callback):
    """Call `callback(sequence_number, buffer)` whenever the camera would have filled a buffer."""
    start_time = time.monotonic()
    with open(path, "rb") as file:
        for sequence_number in itertools.count():
            if not (buffer := file.read(BUFFER_BYTES)):
                return
            time.sleep(max(0, start_time + (sequence_number + 1) * BUFFER_READOUTS / RATE - time.monotonic()))
            callback(sequence_number, buffer)


def iter_camera_buffers(path):
    """Adapt the driver's callback to an iterable of (sequence number, buffer)."""
    pool = queue.Queue()

    def receive_buffer(sequence_number, buffer):
        if pool.qsize() < BUFFER_COUNT:
            pool.put((sequence_number, bytes(buffer)))  # a real driver reuses its memory, so copy it

    def run_until_end():
        try:
            run_driver(path, receive_buffer)
        finally:
            pool.put(None)

    threading.Thread(target=run_until_end, daemon=True).start()
    yield from iter(pool.get, None)


if __name__ == "__main__":
    path, store = sys.argv[1:]
    print(spikeline.run("tfp", iter_camera_buffers(path), store, follow=True, size="400x250", rate=RATE))
