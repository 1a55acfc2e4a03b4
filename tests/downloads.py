"""Tiny corpora in the layouts in which well-known ones are published."""

import json

from own_data import speak

SAID = [("7", "one two"), ("8", "go"), ("8", "two go one")]  # each with its speaker


def write_fleurs(folder, part="train"):
    lines = []
    for number, (_, text) in enumerate(SAID):
        speak(folder / "audio" / part / f"{part}{number}.wav", text)
        letters = " ".join(text.replace(" ", "|"))
        samples = 4800 * len(text.split())
        lines.append(f'2\t{part}{number}.wav\t"{text.title()}.\t{text}"\t{letters} |\t{samples}\tMALE\n')
    (folder / f"{part}.tsv").write_text("".join(lines))
    return folder / f"{part}.tsv"


def write_mls(root, language="polish"):
    folder = root / f"mls_{language}"
    for book, part in enumerate(("train", "dev", "test")):
        names = [f"{speaker}_{book}_{number:06}" for number, (speaker, _) in enumerate(SAID)]
        for name, (speaker, text) in zip(names, SAID, strict=True):
            speak(folder / part / "audio" / speaker / str(book) / f"{name}.flac", text)
        lines = [f"{name}\t{text}\n" for name, (_, text) in zip(names, SAID, strict=True)]
        (folder / part / "transcripts.txt").write_text("".join(lines))
    (folder / "metainfo.txt").write_text("SPEAKER | GENDER | PARTITION\n7 | F | train\n8 | M | train\n")
    return folder


def write_tedlium(root):
    for part in "train", "dev", "test":
        folder = root / "legacy" / part
        (folder / "stm").mkdir(parents=True)
        for talk in f"Ada_{part}", f"Bo_{part}":
            speak(folder / "sph" / f"{talk}.sph", "one two go", format="NIST")
            lines = f"{talk} 1 {talk} 0.00 0.6 <o,f0,female> one two\n{talk} 1 {talk} 0.6 0.85 <NA> go\n"
            (folder / "stm" / f"{talk}.stm").write_text(lines)
    return root


def write_gigaspeech(folder, subsets=(["{XS}", "{S}"], ["{S}"], ["{DEV}"])):
    speak(folder / "audio/podcast/POD1.opus", "one two go", format="OGG", subtype="OPUS")
    segments = [
        dict(sid=f"S{n}", speaker="N/A", begin_time=n * 0.3, end_time=n * 0.3 + 0.25, text_tn=word, subsets=each)
        for n, (word, each) in enumerate(zip(("ONE", "TWO", "GO"), subsets, strict=True))
    ]
    audios = [{"aid": "POD1", "path": "audio/podcast/POD1.opus", "segments": segments}]
    (folder / "GigaSpeech.json").write_text(json.dumps({"dataset": "GigaSpeech", "audios": audios}, indent=1))
    return folder / "GigaSpeech.json"
