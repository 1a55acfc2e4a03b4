_target_: asr.local.librispeech.LibriSpeech
url: https://www.openslr.org/resources
train: train-clean-5
dev: held-out  # corpus.dev=dev-clean-2 is OpenSLR's own dev set, and leaves all speakers to training
dev_speakers: 3
test: test-clean
