"""The parts of a Conformer (Gulati et al., 2020), which `asr.models.encoders.conformer` puts together."""
