import itertools

import kaldialign
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.scoring import score
from asr.scoring.tokens import characters, mixed_tokens, tokens_without


@pytest.fixture
def run_score(asr_command, tmp_path):
    def run(ref, hyp, *flags):
        for name, words in ("ref", ref), ("hyp", hyp):
            (tmp_path / name).write_text(f"u1 {words}\n", "utf-8")
        return asr_command("score", tmp_path / "ref", tmp_path / "hyp", *flags)

    return run


def test_a_tag_is_one_token_beside_the_characters_around_it():
    assert characters(["早[cough]安<unk>", "a!SIL", "a<b", "[]"]) == [
        "早", "[cough]", "安", "<unk>", "a", "!SIL", "a", "<", "b", "[", "]",
    ]  # fmt: skip


def test_the_mixed_tokens_of_several_scripts():
    assert mixed_tokens(["开个meeting，ok?", "ペンwifi", "한국어", "café[noise]5点"]) == [
        "开", "个", "meeting", "，", "ok?", "ペ", "ン", "wifi", "한국어", "café", "[noise]", "5", "点",
    ]  # fmt: skip


SENTENCE = st.lists(st.tuples(st.sampled_from(["开", "会", "の", "ok", "e-mail", "[noise]", "<unk>"]), st.booleans()))


@given(SENTENCE, SENTENCE, st.sets(st.sampled_from(["会", "ok", "[noise]"])))
def test_the_mixed_error_rate_does_not_depend_on_optional_spaces(ref, hyp, ignored):
    def counted(sentence):
        pairs = itertools.pairwise([("开", False), *sentence])
        spaced = [" " * (space or (before + token).isascii()) + token for (before, _), (token, space) in pairs]
        return {"u": tokens_without("".join(spaced).split(), mixed_tokens, ignored)}

    kept = [[token for token, _ in sentence if token not in ignored] for sentence in (ref, hyp)]
    result = score(counted(ref), counted(hyp))
    assert result.tokens == len(kept[0])
    if kept[0]:
        assert result.errors == kaldialign.edit_distance(*kept)["total"]


@pytest.mark.parametrize(
    ("ref", "hyp", "flags", "counts"),
    [
        ("明天开 meeting", "明天 开meetings", ["--mixed"], "25.00 [ 1 / 4,"),
        ("明天开 meeting", "明天 开meetings", ["--cer", "--mixed"], "25.00 [ 1 / 4,"),
        ("早[cough]安 好", "早安好", ["--cer"], "25.00 [ 1 / 4,"),
        ("早[cough]安 好", "嗯早安好", ["--cer", "--ignore", "[cough],嗯"], "0.00 [ 0 / 3,"),
        ("uh hum[noise] a", "hum <a,b> um b", ["--ignore", "uh, [noise],<a,b>,", "--ignore=um"], "50.00 [ 1 / 2,"),
        ("uh huh", "huh", ["--cer", "--ignore", "uh"], "0.00 [ 0 / 3,"),
        ("a , b", "a b", ["--ignore", ","], "0.00 [ 0 / 2,"),
    ],
)
def test_the_flags(run_score, ref, hyp, flags, counts):
    status, out, err = run_score(ref, hyp, *flags)
    assert (status, err) == (0, "") and out.startswith(f"%WER {counts}")


def test_the_detail_files_hold_the_tokens_that_were_counted(run_score, tmp_path):
    assert run_score("开会 uh ok", "开ok", "--mixed", "--ignore", "uh", "--out", tmp_path / "out")[0] == 0
    assert (tmp_path / "out/mer_details/per_utt").read_text("utf-8").split()[:5] == ["u1", "ref", "开", "会", "ok"]


def test_ignoring_nothing_or_everything_is_pointed_out(run_score):
    status, _, err = run_score("a <UNK>", "a", "--ignore", "<unk>")
    assert status == 0 and "--ignore names <unk>, which neither file has" in err
    status, _, err = run_score("a", "b", "--ignore", "a")
    assert status == 2 and "leaves no word" in err
