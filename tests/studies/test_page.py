"""report.html: what its charts show, and that users' text stays text."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import markdown
import matplotlib
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from studies.made_runs import log_steps, made_run
from support import tone_recipe, write_tone_corpus

from asr.studies.charts import Bar, Line, heat_map, interval_chart, line_chart
from asr.studies.text_tables import printable

HOSTILE = "=1+1|<script>document.title='ran'<\\script><img src=x onerror=alert(1)>$x^$"


@pytest.fixture
def compare(asr_command, tmp_path):
    def run(folder=tmp_path):
        status, out, err = asr_command("compare", folder, "--out", tmp_path / "report")
        assert status == 0, err
        report = json.loads((tmp_path / "report/report.json").read_text())
        return report | {"out": out, "page": (tmp_path / "report/report.html").read_text()}

    return run


def with_class(chart, css_class):
    return [group for group in chart.iter("g") if css_class in group.get("class", "").split()]


def tick_places(chart, coordinate):
    """Map each numeric tick label of the x or y axis to the place of its grid line, in pixels."""
    places = {}
    for tick in chart.iter("g"):
        line, label = tick.find("g/path"), tick.find("g/text")
        if line is not None and label is not None and re.fullmatch(r"-?[\d.]+", label.text):
            start, end = corners(line)[:2]
            if start[coordinate] == end[coordinate]:
                places[float(label.text)] = start[coordinate]
    return places


def corners(path):
    return np.array(re.findall(r"-?[\d.]+", path.get("d")), dtype=float).reshape(-1, 2)


def test_dots_lie_at_their_ticks_and_have_titles():
    line = Line(np.array([10, 20, 30, 40, 50]), np.array([100, np.nan, 10, 1, 0]), "s0", "run", ring=2, crosses=[20])
    chart = ElementTree.fromstring(line_chart([line], "Step", "WER"))
    x, y = tick_places(chart, 0), tick_places(chart, 1)
    (curve,) = with_class(chart, "curve")
    dots = {dot.findtext("title"): (float(dot.get("x")), float(dot.get("y"))) for dot in curve.iter("use")}
    assert list(dots) == ["run: 100 at 10", "run: 10 at 30", "run: 1 at 40", "run: 0 at 50"]
    assert np.allclose(list(dots.values())[:3], [(x[10], y[100]), (x[30], y[10]), (x[40], y[1])], atol=0.02)
    assert y[1] - y[10] == pytest.approx(y[10] - y[100], abs=0.05) and dots["run: 0 at 50"][1] > y[1]
    assert curve.findtext("title") == "run" and curve.find("path").get("d").count("M") == 2  # the gap at NaN
    marks = [float(with_class(chart, name)[0].find(".//use").get("x")) for name in ("ring", "crosses")]
    assert marks == pytest.approx([x[30], x[20]], abs=0.02)


def test_the_low_end_of_a_wer_curve_has_a_tick():
    chart = ElementTree.fromstring(line_chart([Line(np.arange(2), np.array([80, 12]), "s0", "run")], "Step", "WER"))
    assert sorted(tick_places(chart, 1)) == [15, 20, 30, 50, 70]


def test_bars_span_their_intervals_from_the_top_down():
    bars = [Bar("first", -4, -2, 0, "detected"), Bar("second", 0, 2, 6, "undetected", dots=[2, 4])]
    chart = ElementTree.fromstring(interval_chart(bars, "Difference", with_zero=True))
    x = tick_places(chart, 0)
    first, second = (corners(with_class(chart, bar.css_class)[0].find("path")) for bar in bars)
    assert [*first[:, 0], *second[:, 0]] == pytest.approx([x[-4], x[0], x[0], x[6]], abs=0.02)
    assert first[0, 1] < second[0, 1]
    assert {group.findtext("title") for group in with_class(chart, "undetected")} == {"second: 2.00 [0.00, 6.00]"}


def test_heat_map_cells_cover_their_steps_and_have_titles():
    chart = ElementTree.fromstring(heat_map(["a", "b"], np.array([[0, 0.05, 0.1, 0], [0, 0, 0, 0.95]]), 40))
    x = tick_places(chart, 0)
    cells = {cell.findtext("title"): corners(cell)[:2, 0] for cell in with_class(chart, "heat")[0].iter("path")}
    assert list(cells) == ["a: up to 10% cut", "b: up to 100% cut"]
    assert np.allclose(list(cells.values()), [(x[10], x[30]), (x[30], x[40])], atol=0.02)


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("values", [[0, 0], [np.nan, np.inf], [5], [-1, 3], [1e-30, 3e38]])
def test_degenerate_curves_are_drawn(values):
    chart = ElementTree.fromstring(line_chart([Line(np.arange(len(values)), np.array(values), "s0", "run")], "x", "y"))
    assert len(chart.findall(".//use/title")) == np.isfinite(values).sum()


@pytest.mark.filterwarnings("error::UserWarning")
@settings(max_examples=8)
@given(st.text(min_size=1, max_size=150))
@example(HOSTILE)
@example("\\$5 -- #000001 &amp; ]]> \x1b\uffff\ud800")
@example("最適化 مرحبا हिन्दी" * 12)
@example("W" * 200)
def test_any_name_is_whole_and_stays_text(name):
    chart = ElementTree.fromstring(interval_chart([Bar(name, 1, 2, 3, "s0")], "WER"))
    lines = [group.findtext("text") for group in with_class(chart, "name")]
    assert "".join("".join(lines).split()) == "".join(printable(name).split())
    assert with_class(chart, "bar")[0].findtext("title").startswith(printable(name))
    assert corners(with_class(chart, "bar")[0].find("path"))[0, 0] < 900  # the names leave room for the bar


def test_a_chart_has_only_the_pages_colours_whatever_the_users_matplotlibrc():
    def draw():
        return line_chart([Line(np.arange(3), np.arange(3) + 1, "s0", "run", 1, [2])], "x", "y")

    plain = draw()
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "axes.facecolor": "red"}):
        assert draw() == plain
    assert set(re.findall(r"(?:fill|stroke): ([^;\"]+)", plain)) == {
        "none",
        "currentColor",
        "var(--rule)",
        "var(--quiet)",
    }


def test_long_names_are_whole_in_the_charts(compare, tmp_path):
    for end in "ab":
        made_run(tmp_path / "runs" / end, model__name="x" * 100 + end)
    shown = "".join(re.findall(r'class="name"><text[^>]*>([^<]*)', compare(tmp_path / "runs")["page"]))
    assert [shown.count("x" * 100 + end) for end in "ab"] == [2, 2]  # among the results, and in the one pair


@pytest.fixture
def hostile_report(compare, tmp_path):
    for name, wer in (HOSTILE, 30), ("\x1b[2Jplain", 5):
        run = made_run(tmp_path / name, wer=wer, wrong="=<script>alert(1)</script>|x", optim__kind=name)
        changes = {"change/proposed": [2, 2], "change/total": [2, 1]}
        log_steps(run, {"dev/wer": [9, 8], f"layer_cap_factor/{HOSTILE}": [1, 0.5]} | changes)
    return compare()


def test_names_and_transcripts_stay_text(hostile_report, tmp_path):
    assert HOSTILE in hostile_report["out"] and "\x1b" not in hostile_report["out"] + hostile_report["page"]
    assert str(tmp_path / HOSTILE) in hostile_report["groups"][1]["runs"]
    rendered = markdown.markdown((tmp_path / "report/report.md").read_text(), extensions=["tables"])
    for page in rendered, hostile_report["page"]:
        assert not re.search("<script|<img", page)
        assert HOSTILE in html.unescape(page) and "=<script>alert(1)</script>|x" in html.unescape(page)


def test_the_page_has_its_sections_and_refers_only_to_itself(hostile_report):
    page = hostile_report["page"]
    titles = ["Results", "Differences", "Curves", "Change", "Caps", "Utterances", "Settings", "Runs"]
    sections = re.findall(r'<section id="(\w+)">\n<h2>(.*)</h2>', page)
    assert [title for _, title in sections] == titles and re.findall(r'<a href="#(\w+)">(.*)</a>', page) == sections
    ids = re.findall(r' id="([^"]*)"', page)
    assert {target.removeprefix("#") for target in re.findall(r'href="([^"]*)"', page)} <= set(ids)
    assert "url(" not in page and "http" not in page.replace("http-equiv", "")


@pytest.mark.slow
def test_a_browser_runs_and_loads_nothing(hostile_report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("chromium is not installed")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    if os.geteuid() == 0:
        flags += " --no-sandbox"
    page = (tmp_path / "report/report.html").as_uri()
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / '.profile'}", "--dump-dom", page]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>Comparison of runs</title>" in dom and 'class="heat"' in dom
    assert not re.search(r'<(script|img|link|iframe)|url\(|href="[^#]', dom)


@pytest.mark.slow
def test_only_drawing_imports_matplotlib_and_a_notebooks_back_end_does_no_harm(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    training = f"from asr.cli import main; assert main({tone_recipe(tmp_path)!r}) == 0"  # which draws a heat map
    comparing = """
import contextlib, sys
from asr.cli import main
for words in ["--help"], ["compare", "--help"], ["compare", "run"]:
    with contextlib.suppress(SystemExit):
        assert main(words) == 0
    assert "matplotlib" not in sys.modules, words
assert main(["compare", "run", "--out", "report"]) == 0 and "matplotlib" in sys.modules
"""
    environment = os.environ | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    for program in training, comparing:
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


@pytest.mark.slow
def test_a_real_sweep_that_was_moved_gets_every_plot(asr_command, compare, tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    words = "-m", "optim=max_change", "optim.max_change_per_layer=0.01,inf", "optim.lr_scale=1,2"
    assert asr_command(*tone_recipe(tmp_path, *words))[0] == 0
    report = compare((tmp_path / "run").rename(tmp_path / "moved"))
    assert {group["system"] for group in report["groups"]} == {f"optim.max_change_per_layer={v}" for v in (0.01, "inf")}
    for group in report["groups"]:
        with open(f"{group['runs'][0]}/results.json") as results:
            assert group["test"]["cer"]["mean"] == pytest.approx(json.load(results)["test"]["cer"], abs=0.01)
    plots = " ".join(re.findall(r'aria-label="([^"]*)"', report["page"]))
    wanted = [f"{y} against {x}" for y in ("Dev WER, %", "Training loss") for x in ("Samples", "Seconds")]
    assert all(plot in plots for plot in [*wanted, "change against Step", "by layer and step", "against Peak learning"])
