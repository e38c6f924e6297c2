"""The thread pool for calls that may hang."""

import subprocess
import sys
import threading

import pytest

from rlhf.utils.daemon_executor import DaemonExecutor, in_background, thread_map


def test_a_hung_call_does_not_keep_the_process_alive():
    script = "import threading, rlhf.utils.daemon_executor as pool; pool.in_background(threading.Event().wait)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_base_exception_reaches_the_caller():
    with pytest.raises(SystemExit):
        in_background(sys.exit).result(60)


def test_calls_run_concurrently_and_their_results_keep_their_order():
    all_have_begun = threading.Barrier(3, timeout=60)

    def double(number):
        all_have_begun.wait()
        return 2 * number

    assert thread_map(double, range(6), 3) == [0, 2, 4, 6, 8, 10]


def test_a_single_worker_is_the_callers_thread():
    assert thread_map(lambda _: threading.current_thread(), [0], 1) == [threading.current_thread()]


def test_a_shutdown_cancels_queued_calls_and_ends_every_thread():
    executor = DaemonExecutor(2)
    barrier = threading.Barrier(3, timeout=60)

    def hold_thread():
        barrier.wait()  # until both calls are running
        barrier.wait()  # until the shutdown
        return threading.current_thread()

    running = [executor.submit(hold_thread) for _ in range(2)]
    queued = executor.submit(print)
    barrier.wait()
    executor.shutdown(cancel_futures=True)
    barrier.wait()
    for future in running:
        future.result(60).join(60)
        assert not future.result().is_alive()
    assert queued.cancelled()
