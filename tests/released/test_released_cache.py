"""Cache entries and langs that a release stored without checksums still open, and gross damage to them is found."""

import json
import shutil
from pathlib import Path

import pytest
from faulty_files import damage, read_only
from released import stored_cache, stored_runs

STORED = Path(__file__).parent / "22267bf/cache"


@pytest.fixture
def run(asr_command, tmp_path, monkeypatch):
    """Runs both families up to their langs on a copy of the stored cache, and gives what they print."""
    monkeypatch.chdir(tmp_path)
    stored_runs.write_corpus(Path("corpus"))
    shutil.copytree(STORED, "cache")

    def run():
        calls = [asr_command(*command) for command in stored_cache.COMMANDS]
        assert [status for status, _, _ in calls] == [0, 0], calls
        return "".join(err for _, _, err in calls)

    return run


def stored_files():
    return [path.relative_to(STORED) for path in STORED.glob("*/*/*") if path.name != "done.json"]


def test_its_entries_are_reused_and_have_checksums_from_then_on(run):
    printed = run()
    assert len(stored_files()) > 10 and not any(f"wrote cache/{stage}" in printed for stage in stored_cache.STAGES)
    assert all(Path("cache", name).read_bytes() == (STORED / name).read_bytes() for name in stored_files())
    damage(frames := next(Path("cache").rglob("frames.f32")), "one bit changed")
    assert f"{frames} is damaged" in run()


@pytest.mark.slow
def test_its_entries_are_reused_when_they_are_read_only(run, asr_command):
    assert asr_command(*stored_cache.COMMANDS[0], "--stop-stage", "prepare")[0] == 0
    with read_only(Path("cache")):
        assert "wrote cache" not in run()
    assert {json.loads(path.read_text())["format"] for path in Path("cache").glob("features/*/done.json")} == {1}


@pytest.mark.slow
def test_zeros_in_its_entries_are_found_before_they_get_checksums(run):
    victims = [next(Path("cache").rglob(name)) for name in ("frames.f32", "tokens.txt", "lang.json", "HCLG.fst")]
    for path in victims:
        content = path.read_bytes()
        half = len(content) // 2
        path.write_bytes(content[:half] + bytes(len(content) - half))
    printed = run()
    assert [path for path in victims if f"{path} is damaged" not in printed] == []
