"""A module for each command of `asr`."""

# Each is a module of this package. It imports torch only inside `main`, since that takes seconds and --help should not.
COMMANDS = {
    "run": "Take a recipe through its stages.",
    "import": "Turn a pretrained Parakeet model into a run, to use or to fine-tune.",
    "eval": "Score a trained run on any number of sets, side by side.",
    "average": "Average the last checkpoints of a run.",
    "score": "Print the WER of two Kaldi text files, as compute-wer does.",
    "compare": "Compare runs, with intervals that cover seed and test-set noise.",
    "convergence": "Record the samples that runs need to reach a WER, or check runs against a record.",
    "transcribe": "Transcribe audio files with a trained run.",
    "export": "Write a trained transducer or CTC model for sherpa-onnx.",
    "tensorboard": "Start TensorBoard, keeping every step.",
    "doctor": "Show versions, devices and back ends, and check each kernel against its reference.",
}
