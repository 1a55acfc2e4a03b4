"""A forked worker ends with its work, and leaves its parent's garbage alone, since freeing that could hang it."""

import gc
import multiprocessing
import os

import pytest

from asr.data.workers import load_in_workers
from asr.errors import UserError
from asr.processes import _workers_start_at_once, map_files, without_garbage_collection

pytestmark = pytest.mark.skipif(not _workers_start_at_once(), reason="workers are not forked")


class Garbage:
    """Refers to itself, so that only the collector frees it, and writes down which process did."""

    def __init__(self, record):
        self.record = record
        self.cycle = self

    def __del__(self):
        with self.record.open("a") as file:
            print(os.getpid(), file=file)


def collect(_):
    gc.collect()
    return os.getpid()


class CollectingDataset:
    def __getitem__(self, indices):
        raise UserError(str(collect(indices)))


def collect_in_a_pool():
    (worker,) = map_files("collecting", collect, [None], is_noisy=True)
    return worker


def collect_in_a_loader():
    with pytest.raises(UserError) as raised:
        next(load_in_workers(CollectingDataset(), [[0]], workers=1, pin_memory=False))
    return int(str(raised.value))


@pytest.mark.parametrize("collect_in_a_worker", [collect_in_a_pool, collect_in_a_loader])
def test_only_the_parent_frees_its_garbage(collect_in_a_worker, tmp_path):
    record = tmp_path / "freed_by"
    with without_garbage_collection():
        Garbage(record)
        assert collect_in_a_worker() != os.getpid()
    gc.collect()
    assert record.read_text().split() == [str(os.getpid())]


def test_a_loaders_error_ends_its_worker_without_the_garbage_collector():
    with without_garbage_collection():
        worker = collect_in_a_loader()
        assert worker not in [child.pid for child in multiprocessing.active_children()]
