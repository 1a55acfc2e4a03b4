import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.errors import UserError
from asr.text.normalise import Normaliser
from asr.text.survey import TextSurvey, survey_text
from asr.text.units import Units, UnitSettings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“Don’t,” she said — well-known?", "don't she said well known"),
        ("It's 3.5% at 10:30.", "it's 3.5% at 10:30"),
        ("<s> Hello [NOISE], <unk> </s>", "hello [noise] <unk>"),
        ("E\u0301TE\u0301\u00a0ﬁn\u00adal", "été final"),
        ("İSTANBUL'da ΟΔΟΣ, Привет!", "istanbul'da οδος привет"),
        ("你好，世界。ＡＢＣ", "你好世界 abc"),
        ("नमस्ते। می\u200cخواهم؟", "नमस्ते می\u200cخواهم"),
        ("a▁b ... ", "a b"),
    ],
)
def test_the_default(text, expected):
    assert Normaliser()(text) == expected


def test_each_step_can_be_changed():
    assert Normaliser("keep", "keep", "keep")(" Ｈi,\tyou! ") == "Ｈi, you!"
    assert Normaliser("NFC", "upper")("Straße, e\u0301²") == "STRASSE É²"


@settings(max_examples=200)
@given(st.text(), st.sampled_from(["lower", "upper", "keep"]), st.sampled_from(["remove", "keep"]))
def test_any_text_comes_out_as_units_can_spell_it(text, case, punctuation):
    normalise = Normaliser("NFKC", case, punctuation)
    result = normalise(text)
    units = Units.fit([result], UnitSettings("char"))
    assert " ".join(units.decode(units.encode(result))) == result == normalise(result)


@pytest.mark.parametrize(
    "text", ["คำถาม", "ค่ำ", "ຄຳ ໜ້າ ໝາ", "բարև", "ㅋㅋ ㄱㅏ", "kʷa siaⁿ", "ⴰⴽⵯ", "ik kom 's avonds in 't huis"]
)
def test_correct_spellings_are_left_alone(text):
    assert Normaliser()(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ค\u0e4d\u0e32 น\u0e4d\u0e49\u0e32 น\u0e49\u0e4d\u0e32 ຄ\u0ecd\u0eb2", "คำ น้ำ น้ำ ຄຳ"),
        ("ＯＫคำ", "okคำ"),
        ("Ինչո՞ւ։", "ինչու"),
        ("好[cough]的，<unk>吗", "好 [cough] 的 <unk> 吗"),
        ("([Laughter])so[a][b], ［ｎｏｉｓｅ］", "[laughter] so [a] [b] [noise]"),
        ("<s>hush!SIL</s> Hush!Silence", "hush !sil hush silence"),
        ("IGNORE_TIME_SEGMENT_IN_SCORING", ""),
        (" <OTHER> ", ""),
        ("NO <COMMA> 1 <COMMA> 2<PERIOD> <SIL> WHY <QUESTIONMARK> <NOISE>", "no 1 2 why <noise>"),
        ("<F0_M> {COUGH} to(3) <sil> it 's(2) me (Ann_2009X-1.50-3.25-F0_M-S12)", "[cough] to it's me"),
        ("we 'll go at six o 'clock i 'm sure she isn ’t", "we'll go at six o'clock i'm sure she isn't"),
        ("Is it 's' or get 'em, in 5(2)?", "is it s or get em in 5 2"),
    ],
)
def test_scripts_tags_and_markers(text, expected):
    assert Normaliser()(text) == expected


def test_markers_that_could_be_tags_go_only_on_request():
    text = "<unk> anna 's {UM} boat <MUSIC> [noise] o 'neill got 'em"
    assert Normaliser()(text) == "<unk> anna 's [um] boat <music> [noise] o neill got em"
    assert Normaliser(markers="remove")(text) == "anna's boat [noise] o'neill got em"


def test_punctuation_tags_become_marks_where_those_are_kept():
    assert Normaliser(punctuation="keep")("SO <COMMA> GO <EXCLAMATIONPOINT> OK[noise]") == "so, go! ok [noise]"


@given(st.text("aeıioöuüçğşkə", min_size=1), st.sampled_from(["tr", "az", "tur", "az-Latn-AZ", "TR_tr"]))
def test_turkic_words_survive_both_cases(word, language):
    capitals = word.translate(str.maketrans("aeıioöuüçğşkə", "AEIİOÖUÜÇĞŞKƏ"))
    assert Normaliser(case="upper", language=language)(f"{word}[sigh]") == f"{capitals} [SIGH]"
    decomposed = unicodedata.normalize("NFD", capitals)
    assert Normaliser(language=language)(f"{capitals} [SIGH] {decomposed}") == f"{word} [sigh] {word}"


def test_other_languages_have_their_own_case_rules():
    assert Normaliser(language="en")("I saw İzmir") == "i saw izmir"
    assert Normaliser(case="upper", language="el")("άλφα") == "ΑΛΦΑ"


@pytest.mark.parametrize("language", ["turkish", "tu", "", "tr az"])
def test_what_is_no_language_code_is_refused(language):
    with pytest.raises(UserError, match="ISO 639"):
        Normaliser(language=language)


def test_the_first_rules_give_what_they_gave():
    first = Normaliser(text_rules=1)
    assert first("คำ yes[noise] it 's <COMMA> a(2) {UM}") == "ค\u0e4d\u0e32 yes noise it s <comma> a 2 um"
    assert first.settings() == {"unicode_form": "NFKC", "case": "lower", "punctuation": "remove"}


@pytest.mark.parametrize(
    ("transcripts", "expected"),
    [
        (["I met Yıldız in Paris, and it is still raining in this city.", "<unk> [noise] 'tis"], {}),
        (["YES[noise] <unk>", "你好"], {"case": "upper"}),
        (["你好"], {}),
        (["Ilık bir akşam", "Kapıyı aç"], {"language": "tr"}),
        (["BİR KAPI"], {"case": "upper", "language": "tr"}),
        (["Qapını gərək açım"], {"language": "az"}),
        (["GO", "ignore_time_segment_in_scoring"], {"case": "upper", "markers": "remove"}),
        (["go", "well <comma> no"], {"markers": "remove"}),
        (["<unk> that 's all"], {"markers": "remove"}),
        (["{SMACK} so <sil> yes"], {"markers": "remove"}),
    ],
)
def test_settings_are_chosen_to_suit_the_text(transcripts, expected):
    assert survey_text(iter(transcripts)) == TextSurvey(**expected)
