_target_: asr.local.librispeech.LibriSpeech
url: https://www.openslr.org/resources
train: train-clean-100+train-clean-360+train-other-500
dev: dev-clean
test: test-clean
