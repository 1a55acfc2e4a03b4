_target_: asr.criteria.lfmmi.LfmmiLoss
