_target_: asr.local.an4.An4
url: https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.tar.gz
# GitHub does not promise the same archive bytes twice, so the files inside are checked.
content_sha256: bfee7bf70c411871e756d18a8c7edfd2cc943cefb119de9cee52cf88a21cb80d
