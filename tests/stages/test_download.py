import hashlib
import io
import tarfile
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import write_tone_corpus

from asr.corpora.fetch import fetch
from asr.errors import UserError
from asr.stages.archives import unpack


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers["Range"]
        server.requests.append(wanted)
        if server.refusals:
            status, retry_after = server.refusals.pop(0)
            self.send_response(status)
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            return
        start = int(wanted[6:-1]) if wanted and server.resumes else 0
        if self.path != "/an4.tar.gz" or start >= len(server.content):
            self.send_error(416 if start else 404)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(server.content) - start)
        self.end_headers()
        self.wfile.write(server.content[start:][: server.breaks.pop(0) if server.breaks else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("asr.corpora.fetch._BACKOFF_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.add(write_tone_corpus(tmp_path / "source"), "an4-abc")
    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.content, httpd.requests, httpd.breaks, httpd.resumes = packed.getvalue(), [], [], True
        httpd.refusals = []
        httpd.url = f"http://127.0.0.1:{httpd.server_port}/an4.tar.gz"
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def download(server, asr_command, tmp_path):
    def run(*overrides):
        return asr_command(
            "run", "an4/rnnt", "--stop-stage", "1", f"cache_dir={tmp_path / 'cache'}", f"exp_dir={tmp_path / 'run'}",
            f"corpus.url=http://127.0.0.1:{server.server_port}/an4.tar.gz", "corpus.content_sha256=null",
            f"corpus.sha256={hashlib.sha256(server.content).hexdigest()}", *overrides,
        )[::2]  # fmt: skip

    return run


def test_downloads_once_and_prepares(server, download):
    for _ in range(2):
        status, err = download()
        assert status == 0 and "train: 20 utterances" in err
    assert server.requests == [None]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_connection_is_picked_up(server, download, resumes):
    server.breaks, server.resumes = [1000, 3000], resumes
    assert download()[0] == 0
    assert server.requests == [None, "bytes=1000-", f"bytes={4000 if resumes else 3000}-"]


def test_the_next_run_resumes_what_one_gave_up_on(server, download):
    server.breaks = [1000, 0, 0, 0]
    status, err = download()
    assert status == 1 and "Run again to resume" in err
    assert download()[0] == 0 and server.requests[-1] == "bytes=1000-"


def test_a_download_that_lost_a_file_is_fetched_again(server, download, tmp_path):
    download()
    next((tmp_path / "cache").rglob("*.wav")).unlink()
    assert download()[0] == 0 and server.requests == [None, None]


def test_a_wrong_checksum_discards_the_archive(download, tmp_path):
    for key in "sha256", "content_sha256":
        status, err = download(f"corpus.{key}={'0' * 64}")
        assert status == 2 and f"corpus.{key} is 000" in err
    assert not list((tmp_path / "cache").rglob("archive*")) and not list((tmp_path / "cache").rglob("done.json"))


def test_the_content_checksum_is_that_of_a_sha256sum_listing(download, tmp_path):
    root = tmp_path / "source"
    files = sorted(str(path.relative_to(root)) for path in root.rglob("*.*"))
    listing = "".join(f"{hashlib.sha256((root / name).read_bytes()).hexdigest()}  {name}\n" for name in files)
    assert (
        download("corpus.sha256=null", f"corpus.content_sha256={hashlib.sha256(listing.encode()).hexdigest()}")[0] == 0
    )


def test_a_missing_or_damaged_archive(server, download):
    status, err = download(f"corpus.url=http://127.0.0.1:{server.server_port}/gône")
    assert status == 2 and "404" in err and "corpus.root" in err
    server.content = server.content[:5000]
    status, err = download()
    assert status == 2 and "not a whole tar archive" in err


def test_nothing_is_unpacked_outside_the_cache(server, download, tmp_path):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../../../../outside"))
    server.content = packed.getvalue()
    status, err = download()
    assert status == 2 and "not a plain file inside it" in err and not (tmp_path / "outside").exists()


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_only_plain_files_are_unpacked(tmp_path, kind):
    member = tarfile.TarInfo("odd")
    member.type = kind
    member.linkname = "other"
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(member)
    with pytest.raises(UserError, match="'odd' is not a plain file"):
        unpack(tmp_path / "a.tar", tmp_path / "files", int)


def test_a_python_without_the_data_filter_is_refused_before_the_download(server, download, monkeypatch):
    monkeypatch.delattr(tarfile, "data_filter")
    status, err = download()
    assert status == 2 and "Python 3.11.4 or later" in err and not server.requests


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.mark.parametrize("status", [408, 429, 503])
def test_a_busy_server_is_asked_again_when_it_says(server, tmp_path, waits, status):
    in_ten_minutes = formatdate(time.time() + 600, usegmt=True)
    server.refusals = [(status, "7"), (status, in_ten_minutes), (status, "soon"), (status, None)]
    (tmp_path / "archive").write_bytes(server.content[:100])
    fetch(server.url, tmp_path / "archive")
    assert (tmp_path / "archive").read_bytes() == server.content
    assert server.requests == ["bytes=100-"] * 5
    assert waits == [7, pytest.approx(600, abs=60)]


@pytest.mark.parametrize(("status", "requests", "exit_status"), [(408, 5, 1), (429, 5, 1), (500, 5, 1), (403, 1, 2)])
def test_only_a_lasting_refusal_counts_as_a_wrong_address(server, download, status, requests, exit_status):
    server.refusals = [(status, None)] * 10
    found, err = download()
    assert (found, len(server.requests)) == (exit_status, requests) and str(status) in err


def test_a_whole_file_is_left_as_it_is(server, tmp_path):
    (tmp_path / "archive").write_bytes(server.content)
    fetch(server.url, tmp_path / "archive")
    assert (tmp_path / "archive").read_bytes() == server.content
