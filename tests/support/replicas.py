"""Looks at the processes and the metrics of an engine's replicas."""

import os
import time

import psutil

from tests.support.helpers import core_of


def by_replica(llm, name):
    return [metric.value for metric in llm.get_metrics() if metric.name == name]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_ends(started):
    deadline = time.monotonic() + 20
    while not all(map(is_gone, started)):
        assert time.monotonic() < deadline, [one for one in started if not is_gone(one)]
        time.sleep(0.05)


def process_of(llm, number):
    link = core_of(llm)._group.replicas[number].link
    return psutil.Process(link.call("lend_models", lambda *models: os.getpid()).result().value)
