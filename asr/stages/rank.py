"""The program of a rank that asr.stages.launch starts: python -m asr.stages.rank SCRATCH LAUNCHER_PID"""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from asr.processes import end_with_parent, interruptible
from asr.runs.log import appending_messages
from asr.settings import Settings
from asr.stages import launch, train
from asr.stages.context import Context


def main(scratch: Path, launcher: int) -> None:
    end_with_parent(launcher)
    try:
        with launch.flushing_subnormals(), interruptible():
            context = Context.of(Settings.parse(json.loads((scratch / "settings.json").read_text())))
            log = appending_messages(context.folder) if context.ranks.is_rank_zero else nullcontext()
            with context.ranks.explaining_lost_contact(), log:
                train.run(context)
    except tuple(launch.FAULTS.values()) as error:
        launch.report_fault(scratch, int(os.environ["RANK"]), error)
        sys.stderr.flush()
        os._exit(1)  # an orderly exit could wait for ranks that are gone


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
