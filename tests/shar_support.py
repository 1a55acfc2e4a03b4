"""Small corpora in Shar shards, written by lhotse itself."""

import own_data
from lhotse import CutSet, Recording, SupervisionSegment

from asr.corpora.lhotse_backend import preferring_libsndfile


def tone_cuts(folder, count, prefix="u"):
    cuts = []
    for number in range(count):
        text = " ".join(["one", "two", "go"][(number + place) % 3] for place in range(1 + number % 3))
        name = f"{prefix}{number * 7 % count:02}"  # so that the order of the ids is not that of the shards
        cut = Recording.from_file(own_data.speak(folder / f"{name}.wav", text)).to_cut()
        cut.supervisions = [SupervisionSegment(name, name, 0, cut.duration, text=text, speaker=f"s{number % 4}")]
        cuts.append(cut)
    return cuts


def write_shar(folder, cuts, audio_format="flac", shard_size=3):
    folder.mkdir(parents=True)
    with preferring_libsndfile():
        CutSet.from_cuts(cuts).to_shar(folder, fields={"recording": audio_format}, shard_size=shard_size)
    return folder


def command(folder, *overrides, train="train", exp="run"):
    """A short run on the sets in folder/train and folder/dev."""
    sets = [f"corpus.train={'+'.join(str(folder / each) for each in train.split('+'))}"]
    sets += [f"corpus.{name}={folder / 'dev'}" for name in ("dev", "test")]
    places = [f"cache_dir={folder / 'cache'}", f"exp_dir={folder / exp}"]
    schedule = ["train.epochs=2", "train.global_batch=3", "features.train_from=audio", "kernels=torch"]
    return ["run", "custom/rnnt", *sets, *places, *own_data.TINY, *schedule, *overrides]
