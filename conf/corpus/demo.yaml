_target_: asr.local.demo.Demo
