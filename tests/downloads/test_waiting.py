"""Two processes that download the same file."""

import threading
from concurrent.futures import ThreadPoolExecutor

from inferry.checkpoints.hub_client import RemoteCommit
from inferry.core.hub_names import HubName


def test_a_download_that_waits_for_another_reports_that(hub):
    hub.publish("o/m", {"weights": bytes(1000)})
    first_has_begun, second_has_reported = threading.Event(), threading.Event()
    tasks = []

    def hold_the_download(_):
        first_has_begun.set()
        second_has_reported.wait(30)

    def note(progress):
        tasks.append(progress.task)
        second_has_reported.set()

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(RemoteCommit(HubName("o/m"), hold_the_download).fetch, "weights")
        assert first_has_begun.wait(30)
        RemoteCommit(HubName("o/m"), note).fetch("weights")
        first.result()
    assert set(tasks) == {"Waiting for another download of weights"}
    assert hub.downloaded == ["weights"]
