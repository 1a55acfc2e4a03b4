"""Having lhotse read audio as the rest of asr does."""

from collections.abc import Iterator
from contextlib import contextmanager

from lhotse.audio import backend


@contextmanager
def preferring_libsndfile() -> Iterator[None]:
    """Make lhotse try libsndfile first. It would ask for the program sph2pipe even for plain SPHERE files."""
    before = backend.get_current_audio_backend()
    backend.set_current_audio_backend(backend.CompositeAudioBackend([backend.LibsndfileBackend(), before]))
    try:
        yield
    finally:  # lhotse's own context manager does not restore the back end after an error
        backend.set_current_audio_backend(before)
