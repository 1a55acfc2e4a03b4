"""The checks behind `asr doctor`, and the acceptance report of a machine that `asr doctor --report` writes."""
