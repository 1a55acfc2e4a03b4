_target_: asr.local.aishell.Aishell
url: https://www.openslr.org/resources
