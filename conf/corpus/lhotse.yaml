# Any corpus that lhotse can prepare: set corpus.name and corpus.root. See docs/lhotse.md.
defaults:
  - custom
  - _self_

_target_: asr.local.lhotse_corpus.LhotseCorpus
args: {}
