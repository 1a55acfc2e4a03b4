import math
import os
import time
from contextlib import closing

import pytest

from asr.child_process import ChildFailed, ChildProcess, ChildTimedOut


@pytest.mark.slow
def test_a_child_serves_call_after_call_and_is_killed_when_one_hangs():
    with closing(ChildProcess()) as child:
        process = child.call(os.getpid, seconds=60)
        assert process != os.getpid()
        assert child.call(print, "this must not spoil the reply", seconds=60) is None
        assert child.call(os.getpid, seconds=60) == process
        with pytest.raises(ChildTimedOut):
            child.call(time.sleep, 3600, seconds=0.1)
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.slow
def test_a_new_child_takes_over_after_an_error_and_after_a_crash():
    with closing(ChildProcess()) as child:
        with pytest.raises(ChildFailed, match="ValueError"):
            child.call(math.sqrt, -1, seconds=60)
        with pytest.raises(ChildFailed, match="its process died"):
            child.call(os._exit, 1, seconds=60)
        assert child.call(math.sqrt, 4, seconds=60) == 2
