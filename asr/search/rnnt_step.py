"""One frame of an RNN-T's beam search."""

from dataclasses import replace

from torch import Tensor

from asr.search.hypotheses import Beam, FrameStep, confidence_of
from asr.text.units import BLANK


class RnntStep(FrameStep[Beam]):
    """Lets each hypothesis end the frame with a blank, after each number of tokens that a frame may emit."""

    def first(self, beam: Beam) -> Beam:
        return beam

    def __call__(self, frame: Tensor, beam: Beam, running: Tensor | None) -> Beam:
        ended = []
        for symbol in range(self._max_symbols):
            log_probs = self._scored(frame, beam)
            ended.append(replace(beam, score=beam.score + log_probs[..., BLANK]))
            beam = self._extended(beam, log_probs, symbol)
        if not self._model.joint.monotonic:  # in Graves's lattice only a blank ends a frame
            beam = replace(beam, score=beam.score + self._scored(frame, beam)[..., BLANK])
        return Beam.pooled([*ended, beam]).merged(beam.score.shape[1])[0]

    def _scored(self, frame: Tensor, beam: Beam) -> Tensor:
        pred = self._model.predictor.output(beam.state.flatten(0, 1)).unflatten(0, beam.score.shape)
        return self._log_probs(self._model.joint.logits(frame[:, None], pred))

    def _extended(self, beam: Beam, log_probs: Tensor, symbol: int) -> Beam:
        """Return the best continuations by one token, which is the frame's `symbol`-th."""
        scores = self._continuations(beam.score[..., None] + log_probs, beam.context)
        best, index = scores.flatten(1).topk(beam.score.shape[1])
        source = index // log_probs.shape[2]
        token = index % log_probs.shape[2]
        confidence = confidence_of(log_probs.flatten(1).gather(1, index), log_probs[..., BLANK].gather(1, source))
        grown = self._grown(beam, source, symbol, token, confidence)
        state = self._model.predictor.advance(grown.state.flatten(0, 1), token.flatten()).view_as(grown.state)
        return replace(grown, score=best, state=state)
