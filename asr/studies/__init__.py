"""The code behind `asr compare` and `asr convergence`. The commands are public; these modules are not."""
