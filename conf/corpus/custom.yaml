# Your own data: set corpus.train, and corpus.dev and corpus.test if you have them. See docs/own-data.md.
_target_: asr.local.custom.Custom
case: auto
language: auto
markers: auto
hold_out: auto
reserve_test: auto
