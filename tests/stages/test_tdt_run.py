import pytest
from support import tone_recipe, write_tone_corpus

from asr import Recognizer
from asr.errors import UserError
from asr.scoring import read_transcripts

pytestmark = pytest.mark.slow


def test_an_rnnt_is_fine_tuned_into_a_tdt_whose_folder_keeps_its_hotwords(asr_command, tmp_path):
    corpus = write_tone_corpus(tmp_path / "corpus")
    assert asr_command(*tone_recipe(tmp_path, "train.epochs=1", "decode=greedy", exp="rnnt"))[0] == 0
    phrases = tmp_path / "phrases.txt"
    tdt = [f"train.init_from={tmp_path / 'rnnt'}", "model.durations=[0,1,2]", "decode.max_symbols=1"]
    command = tone_recipe(tmp_path, *tdt, f"decode.hotwords={phrases}", "decode.hotword_bonus=9")

    status, _, err = asr_command(*command)
    assert status != 0 and "phrases.txt is not a file" in err and not list(tmp_path.glob("run/checkpoints/*"))

    (tmp_path / "set.tsv").write_text(f"audio\ttext\n{corpus / 'wav/test/an0-z-b.wav'}\tONE\n")
    for word in "go", "two":
        phrases.write_text(f"{word}\nthree\n")
        status, _, err = asr_command(*command)
        assert status == 0 and "left out: 'three'" in err, err
        found = read_transcripts(tmp_path / "run/decode/test/hyp.txt")
        assert {each for words in found.values() for each in words} == {word.upper()}
        evaluation = tmp_path / "rnnt", tmp_path / "set.tsv"
        status, _, err = asr_command("eval", *evaluation, f"decode.hotwords={phrases}", "decode.hotword_bonus=9")
        assert status == 0 and "brings decode=beam" in err, err
        newest = max(tmp_path.glob("rnnt/eval/**/hyp.txt"), key=lambda path: path.stat().st_mtime_ns)
        assert set(newest.read_text().split()[1:]) == {word.upper()}

    phrases.unlink()
    transcript = Recognizer(tmp_path / "run").transcribe(corpus / "wav/test/an0-z-b.wav")
    assert [word.text for word in transcript.words] == found["an0-z-b"]
    with pytest.raises(UserError, match="no effect without decode=beam"):
        Recognizer(tmp_path / "run", ["decode=greedy", "decode.hotwords=other.txt"])
