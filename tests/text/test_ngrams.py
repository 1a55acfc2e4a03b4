import gzip
import itertools
import math
import os
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ngram_support import listed, reference_log10
from support import shared

from asr.errors import UserError
from asr.integrity import DamagedFile
from asr.text import arpa
from asr.text.arpa import read_arpa, write_arpa
from asr.text.kneser_ney import discounts, estimate
from asr.text.ngrams import NgramModel
from asr.text.pruning import prune

ARPA = """A comment that mentions \\data\\
\\data\\
ngram 1=4
ngram 2=1
ngram 3=1

\\1-grams:
-99 <s> -0.5
-0.6 </s>
-0.3\té -0.25
-0.7 b

\\2-grams:
-0.1 <s> é -0.125

\\3-grams:
-0.2 é b </s>

\\end\\
"""


def chen_goodman(sentences, order, vocabulary):
    """The paper's recursion, counting afresh in the text at every level."""
    padded = [("<s>", *sentence, "</s>") for sentence in sentences]

    def count(ngram):
        places = [(line, i) for line in padded for i in range(len(line)) if line[i : i + len(ngram)] == ngram]
        return len(places) if len(ngram) == order or ngram[0] == "<s>" else len({line[i - 1] for line, i in places})

    ngrams = {n: {line[i : i + n] for line in padded for i in range(len(line) - n + 1)} for n in range(1, order + 1)}
    taken = {n: (0, *discounts([count(each) for each in found - {("<s>",)}])) for n, found in ngrams.items()}

    def probability(history, word):
        lower = probability(history[1:], word) if history else 1 / len(vocabulary)
        counts = {each: count((*history, each)) for each in vocabulary}
        less = {each: taken[len(history) + 1][min(value, 3)] for each, value in counts.items()}
        total = sum(counts.values())
        return (counts[word] - less[word] + sum(less.values()) * lower) / total if total else lower

    return probability


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=6), min_size=1, max_size=12), st.integers(1, 4))
def test_kneser_ney_follows_its_definition_and_sums_to_one(sentences, order):
    vocabulary = [*"abcd", "</s>"]
    model, expected = estimate(sentences, order, "abcd"), chen_goodman(sentences, order, vocabulary)
    for words in [(), ("a",), ("d",), ("a", "b"), ("c", "a", "a"), tuple(sentences[0][:3])]:
        history = ("<s>", *words)[max(0, len(words) + 2 - order) :]
        found = [10 ** model.log10(history, word) for word in vocabulary]
        assert found == pytest.approx([expected(history, word) for word in vocabulary], rel=1e-5)
        assert sum(found) == pytest.approx(1, rel=1e-5)


def test_discounts_come_from_counts_of_counts():
    # Y = 100 / (100 + 2 × 40) = 5/9, then D_k = k - (k + 1) Y n_(k+1) / n_k.
    assert discounts([1] * 100 + [2] * 40 + [3] * 20 + [4] * 10 + [9]) == pytest.approx((5 / 9, 7 / 6, 17 / 9))
    assert discounts([1, 1, 2]) == (0.5, 1.0, 1.5)


def test_a_model_survives_its_file(tmp_path):
    draw = random.Random(0)
    model = estimate([draw.choices("abcdefgh", [9, 7, 5, 3, 2, 1, 1, 1], k=6) for _ in range(60)], 3)
    write_arpa(model, tmp_path / "lm")
    again = read_arpa(tmp_path / "lm")
    for *history, word in itertools.product(["<s>", "a", "h"], "abh", ["a", "g", "</s>"]):
        assert again.log10(history, word) == pytest.approx(model.log10(history, word), abs=1e-5)


@pytest.mark.parametrize(
    "save", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig"))]
)
def test_an_arpa_file_is_read_with_its_back_offs(tmp_path, save):
    (tmp_path / "lm").write_bytes(save(ARPA))
    model = read_arpa(tmp_path / "lm")
    assert model.log10(["<s>", "é"], "b") == pytest.approx(-0.125 - 0.25 - 0.7)
    assert model.log10(["é", "b"], "</s>") == pytest.approx(-0.2) and model.log10([], "c") == -math.inf
    assert listed(model)["é", "b"] == pytest.approx((-0.25 - 0.7, 0))  # the history that the file lacks


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n\\data\\", "", "no line .data"),
        ("\\end\\", "", "cut short"),
        ("ngram 2=1", "ngram 2=2", "promises 2 2-grams and holds 1"),
        ("ngram 1=4", "ngram 1=3", "promises 3 1-grams and holds more"),
        ("-0.7 b", "-0.7\u00a0b", r"lm:11: .* holds U\+00A0"),
        ("ngram 2=1", "ngram two", r"lm:4: expected a line such as"),
        ("-0.7 b", "0.7 b", r"lm:11: expected a log-probability"),
        ("-0.7 b", "-0,7 b", r"lm:11: expected a log-probability"),
        ("<s> é", "<s> c", r"lm:14: 'c' has no 1-gram"),
        ("-0.7 b", "-0.7 b\0", r"lm:11: holds a NUL byte"),
        ("\\2-grams:", "\\3-grams:", r"lm:13: .* not the next section"),
        ("<s>", "<S>", "no 1-gram for <s>"),
        ("\\3-grams:\n-0.2 é b </s>", "", "the 3-grams are missing"),
    ],
)
def test_a_faulty_arpa_file_is_refused_by_line(tmp_path, old, new, message):
    (tmp_path / "lm").write_text(ARPA.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_arpa(tmp_path / "lm")


def test_a_cut_gzip_file_is_refused(tmp_path):
    (tmp_path / "lm.gz").write_bytes(gzip.compress(ARPA.encode())[:-20])
    with pytest.raises(UserError, match="cannot be unpacked"):
        read_arpa(tmp_path / "lm.gz")


@pytest.mark.slow
def test_other_toolkits_arpa_files():
    for path in [*shared("data/user-files").glob("arpa-*/*.arpa"), shared("data/an4/etc/an4.lm")]:
        if path.name == "missing_bos.arpa":
            with pytest.raises(UserError, match="no 1-gram for <s>"):
                read_arpa(path)
        else:
            assert len(read_arpa(path).words) + 2 == int(re.search(r"ngram 1=(\d+)", path.read_text())[1])


@given(st.sampled_from("\u00a0\u3000\u2009\u202f\u0085\u2028\x1c"), st.sampled_from(["{}", "b{}", "{}b", "b{}b"]))
def test_only_ascii_blanks_separate_fields(tmp_path_factory, space, pattern):
    word = pattern.format(space)
    path = tmp_path_factory.mktemp("arpa") / "lm"
    text = f"\\data\\\nngram 1=4\nngram 2=2\n\\1-grams:\n-9 <s>\n-1 </s>\n-2 b\n-3\t{word}\n"
    path.write_text(f"{text}\\2-grams:\n-0.5 b b\n-0.25 b {word}\n\\end\\\n", "utf-8")
    model = read_arpa(path)
    assert model.words == sorted(["b", word]) and (model.log10(["b"], "b"), model.log10(["b"], word)) == (-0.5, -0.25)


@pytest.mark.parametrize("save", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))])
def test_too_many_ngrams_are_refused_from_the_header(tmp_path, save):
    (path := tmp_path / "lm").write_bytes(save(ARPA.replace("ngram 3=1", "ngram 3=199999996")))
    with pytest.raises(UserError, match=r"200,000,001 n-grams, over the limit of 200 million \(lm.max_ngrams=2000"):
        read_arpa(path)
    path.write_bytes(save(ARPA))
    assert read_arpa(path, 6).order == read_arpa(path, None).order == 3
    with pytest.raises(UserError, match="max_ngrams=5"):
        read_arpa(path, 5)


def test_a_file_far_larger_than_its_header_says_is_not_read(tmp_path):
    (path := tmp_path / "lm").write_text(ARPA)
    os.truncate(path, 2**33)
    with pytest.raises(UserError, match=r"over the limit of 4\.\d+ MiB.*promises only 6 n-grams"):
        read_arpa(path)


def random_model(seed, order):
    draw = random.Random(seed)
    return estimate([draw.choices("abcde", [9, 5, 3, 1, 1], k=draw.randint(0, 6)) for _ in range(25)], order)


@given(st.integers(0, 999), st.integers(1, 5))
def test_an_arpa_file_with_gaps_in_any_order_and_in_small_pieces_scores_as_its_lines_say(tmp_path_factory, seed, order):
    draw = random.Random(seed)
    rows = [row for row in listed(random_model(seed, order)).items() if len(row[0]) == 1 or draw.random() < 0.5]
    draw.shuffle(rows)
    lines = ["\\data\\", *(f"ngram {n}={sum(len(ngram) == n for ngram, _ in rows)}" for n in range(1, order + 1))]
    for n in range(1, order + 1):
        lines += ["", f"\\{n}-grams:", *(f"{a} {' '.join(ngram)} {b}" for ngram, (a, b) in rows if len(ngram) == n)]
    path = tmp_path_factory.mktemp("arpa") / "lm"
    path.write_text("\n".join([*lines, "\\end\\"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arpa, "_PIECE_CHARACTERS", 300 + seed)
        patch.setattr("asr.files._BLOCK_BYTES", 7 + seed % 50)
        model = read_arpa(path)
    for _ in range(30):
        *history, word = ["<s>", *draw.choices(model.words, k=draw.randint(1, 5))]
        assert model.log10(history, word) == pytest.approx(reference_log10(dict(rows), order, history, word), abs=1e-5)


def test_a_byte_that_is_no_text_is_refused_by_line(tmp_path):
    (tmp_path / "lm").write_bytes(ARPA.encode("latin-1"))
    with pytest.raises(UserError, match="lm:10: not valid UTF-8"):
        read_arpa(tmp_path / "lm")


def test_a_saved_model_is_mapped_whole_or_refused(tmp_path):
    model = random_model(0, 4)
    model.save(path := tmp_path / "model")
    assert listed(NgramModel.load(path)) == listed(model)
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    with pytest.raises(DamagedFile, match="cut short"):
        NgramModel.load(path)
    path.write_bytes(content.replace(b'"format": 1', b'"format": 2'))
    with pytest.raises(UserError, match="Upgrade asr"):
        NgramModel.load(path)


@given(st.integers(0, 999), st.integers(2, 4), st.integers(0, 40))
def test_a_pruned_model_is_a_part_of_the_whole_and_sums_to_one(seed, order, size):
    whole = random_model(seed, order)
    pruned = prune(whole, size)
    rows = listed(pruned)
    assert pruned.vocabulary == whole.vocabulary and sum(pruned.sizes[1:]) <= size
    assert {ngram: row[0] for ngram, row in rows.items()}.items() <= {k: v[0] for k, v in listed(whole).items()}.items()
    for history in rows:
        assert sum(10 ** pruned.log10(history, word) for word in pruned.vocabulary) == pytest.approx(1, abs=1e-4)


@given(st.integers(0, 999))
def test_pruning_first_drops_the_ngram_whose_loss_has_the_least_relative_entropy(seed):
    whole = random_model(seed, 2)
    rows = listed(whole)

    def relative_entropy(history, word):
        before = {each: 10 ** whole.log10([history], each) for each in [*whole.words, "</s>"]}
        backing_off = [each for each in before if each == word or (history, each) not in rows]
        weight = sum(before[each] for each in backing_off) / sum(10 ** rows[each,][0] for each in backing_off)
        change = sum(before[each] * math.log(before[each] / weight / 10 ** rows[each,][0]) for each in backing_off)
        return 10 ** rows["</s>" if history == "<s>" else history,][0] * change

    costs = {ngram: relative_entropy(*ngram) for ngram in rows if len(ngram) == 2}
    kept = listed(prune(whole, len(costs) // 2))
    dropped = [cost for ngram, cost in costs.items() if ngram not in kept]
    assert len(dropped) < len(costs) and max(dropped) <= min(costs[each] for each in kept if each in costs) + 1e-6
