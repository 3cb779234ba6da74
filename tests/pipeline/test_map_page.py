"""The interactive map, in a browser."""

import functools
import http.server
import io
import re
import shutil
import threading

import numpy as np
import polars as pl
import pyproj
import pytest
import soundfile
from matplotlib.image import imread, imsave

import tdoanet
from tdoanet import pipeline
from tdoanet.io import read_recordings
from tdoanet.io.frames import WGS84, EarthFrame, Frame
from tdoanet.model import Deployment
from tdoanet.pipeline import call_excerpts, map_page
from tdoanet.pipeline.pictures import draw_results
from tdoanet.plots.excerpts import STRIP_HEIGHT
from tdoanet.plots.page.words import SENTENCES

RATE, SPEED = 16000, 340.0
SENSORS = np.array([[0.0, 0], [80, 0], [0, 80], [80, 80]])
MARKUP = "</script><img src=x onerror='window.ran=1'>$$\\alpha$$ ${js} é"
NAMES = ["A", "B", "C", MARKUP]
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
CALLS = pl.DataFrame(
    {
        "time": [1.0, 2.0, 3.0, 4.0],
        "x": [10.0, 60, 10, None],
        "y": [20.0, 70, 20, None],
        "status": ["ok", "ambiguous", "ok", "underdetermined"],
        "species": ["wren", MARKUP, "wren", None],
        MARKUP: MARKUP,
    }
).with_columns(
    event=pl.int_range(1, 5).cast(pl.String),
    start=pl.col("time"),
    end=pl.col("time") + 0.5,
    ellipse_major=pl.col("x") * 0 + 6,
    ellipse_minor=2.0,
    ellipse_azimuth=30.0,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Recordings in which each placed call is 30 ms of a 3 kHz tone."""
    time, signals = np.arange(5 * RATE) / RATE, np.random.default_rng(0).normal(0, 0.003, (4, 5 * RATE))
    for emitted, *place in CALLS.select("time", "x", "y").drop_nulls().rows():
        since = time - emitted - np.linalg.norm(SENSORS - place, axis=-1, keepdims=True) / SPEED
        signals += 0.3 * np.sin(2 * np.pi * 3000 * since) * np.exp(-(((since - 0.015) / 0.007) ** 2))
    soundfile.write(path := tmp_path_factory.mktemp("sound") / "four.wav", signals.T, RATE)
    return read_recordings(path), Deployment.of(SENSORS, speed=SPEED)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture
def show(browser, tmp_path):
    """Draw rows and open the page. It must raise no error, and ask no other machine for anything."""
    page, problems = browser.new_page(viewport={"width": 1300, "height": 700}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.route(
        re.compile(r"^http(?!://127\.0\.0\.1:)"), lambda route: (problems.append(route.request.url), route.abort())
    )

    def show(rows=(), frame=None, sensors=SENSORS, **options):
        """With no arguments, the page that a command wrote."""
        if not isinstance(rows, tuple):
            draw_results(tmp_path / "map.html", rows, frame or Frame(), NAMES, sensors, **options)
        page.goto((tmp_path / "map.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield show
    page.close()
    assert not problems


def layer(page, name):
    return page.evaluate("name => page.layer(name).data", name)


def pixel(page, x, y):
    """Where a point of the map is on the screen, once the layout has settled."""
    script = """async ([x, y]) => {
        const view = Bokeh.index.get_one(page.plot);
        for (const _ of [1, 2]) { page.draw(); view.repaint(); await new Promise(requestAnimationFrame); }
        const box = view.el.getBoundingClientRect();
        return [box.left + view.frame.x_scale.compute(x), box.top + view.frame.y_scale.compute(y)];
    }"""
    return page.evaluate(script, [x, y])


def colour_at(page, x, y):
    column, row = pixel(page, x, y)
    return (
        "#" + bytes((255 * imread(io.BytesIO(page.screenshot()))[int(row), int(column), :3]).round().astype("u1")).hex()
    )


def cells(page, table="row"):
    return {line[0]: line[1] for line in lines(page, table)}


def lines(page, table):
    return page.evaluate("id => [...byId(id).rows].map(row => [...row.cells].map(cell => cell.textContent))", table)


def counts(page, facet):
    return dict(zip(*(page.locator(f"#{facet} {tag}").all_text_contents() for tag in ("span", "small")), strict=True))


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def saved(page, button):
    with page.expect_download() as download:
        page.click(button)
    return download.value.path()


def view(page):
    """The middle and the metres in a pixel, once the layout has settled."""
    pixel(page, 0, 0)
    return page.evaluate("[...page.view.limits().map(([start, end]) => (start + end) / 2), page.view.pixel]")


def write_arrivals(folder, heading="time", scale=1, late=0.0):
    """Twelve events a second apart. The last sensor hears the first one `late`."""
    rng, sensors = np.random.default_rng(0), np.array([*SENSORS, [40, -20], [-20, 40], [100, 50]])
    times = np.arange(12)[:, None] + np.linalg.norm(rng.uniform(0, 80, (12, 1, 2)) - sensors, axis=-1) / SPEED
    times += rng.normal(0, 1e-4, times.shape)
    times[0, -1] += late
    rows = {"event": np.arange(12).repeat(7), "sensor": list("ABCDEFG") * 12, heading: scale * times.ravel()}
    pl.DataFrame(rows | dict(zip("xy", np.tile(sensors.T, 12), strict=True))).write_csv(folder / "arrivals.csv")
    return folder / "arrivals.csv"


def test_calls_are_drawn_filtered_chosen_and_played_and_labels_stay_text(show, sound):
    page = show(CALLS, label="species", sound=sound)
    assert page.locator("#groups span").all_text_contents() == ["wren", MARKUP, "(none)"]
    assert layer(page, "names")["text"] == NAMES
    assert [colour_at(page, 10, 20), colour_at(page, 60, 70)] == ["#0072b2", "#d55e00"]
    (left, bottom), (right, top) = pixel(page, 0, 0), pixel(page, 80, 80)
    assert right - left == pytest.approx(bottom - top, abs=3)
    ellipses = layer(page, "ellipses")
    assert [ellipses[name][0] for name in ("x", "width", "height", "angle")] == pytest.approx([10, 12, 4, np.pi / 6])

    for place, event in (((10, 20), "3"), ((10.2, 20), "1"), ((60, 70), "2")):  # two calls share a perch
        page.mouse.click(*pixel(page, *place))
        page.wait_for_selector(f"#row tr:has(th:text-is('event')):has(td:text-is('{event}'))")
        page.wait_for_timeout(350)  # or the next click makes it a double one
    assert cells(page).items() >= {"species": MARKUP, MARKUP: MARKUP, "status": "ambiguous"}.items()
    assert page.locator("#recorders li").all_text_contents()[:2] == [f"{MARKUP}  +0.0 ms", "C  +113.1 ms"]
    page.wait_for_function("byId('audio').currentTime > 0 && byId('spectrograms').naturalWidth > 0")
    assert page.evaluate("window.ran") is None

    page.locator("#groups input").first.uncheck()
    assert (page.text_content("#count"), layer(page, "points")["x"]) == ("2 of 4 rows", [60])
    assert counts(page, "statuses") == {"ok": "0", "ambiguous": "1", "underdetermined": "1"}
    page.click("#next")
    assert "Not lined up" in page.text_content("#caption")  # a row with no position can be heard too
    page.click("#all")
    page.get_by_label("ambiguous").uncheck()
    assert page.text_content("#count") == "3 of 4 rows"
    page.fill("#from", "0.5")
    assert (page.text_content("#count"), page.input_value("#from-text")) == ("2 of 4 rows", "2.500")


def test_tracks_have_bands_and_play_back(show):
    steps = np.arange(21)
    rows = pl.DataFrame({"track": "a", "x": 4.0 * steps, "y": 40.0, "status": "ok"}).with_columns(
        time=pl.Series([f"2024-05-01T07:30:{step:02}.5+02:00" for step in steps]),
        ellipse_major=5.0,
        ellipse_minor=1.0,
        ellipse_azimuth=90.0,
    )
    page = show(rows)
    assert layer(page, "heads")["x"] == [80]
    assert [colour_at(page, 30, y) for y in (44, 47)] == ["#c7e0ee", "#ffffff"]  # between two rows' ellipses
    for end, typed in (("from", "7:30:02"), ("to", "2024-05-01 07:30:10,7")):
        page.fill(f"#{end}-text", typed)
        page.keyboard.press("Enter")
    assert (layer(page, "heads")["x"], layer(page, "paths")["xs"]) == ([40], [list(range(8, 41, 4))])
    page.select_option("#colour", "time")
    colours = layer(page, "points")["color"]
    assert (colours[0], colours[-1]) == ("#440154", "#e3cf1c")  # the ends of the ramp are those of the stretch

    page.fill("#playhead", "0.8")
    assert layer(page, "heads")["x"] == [32]
    page.click("#play")
    page.wait_for_selector("#play:text-is('Play back')")
    assert (layer(page, "heads")["x"], page.input_value("#to-text")) == ([40], "2024-05-01 07:30:10.70")
    page.fill("#to-text", "noon")
    page.keyboard.press("Enter")
    assert "not a time" in page.text_content("#time-problem")
    page.click("#whole")
    assert page.text_content("#count") == "21 of 21 rows"


def test_marks_and_filters_survive_a_reload_and_are_saved_for_group(show, tmp_path):
    rows = CALLS[[0] * 6].with_columns(
        time=np.arange(6.0),
        x=pl.Series([10.0, 10.1, 9.9, 60, 60.1, 60.2]),
        note=pl.lit('=1+1,"a"'),
    )
    page = show(rows, label="species")
    press(page, "ArrowRight r ArrowRight ArrowRight w ArrowRight l")
    page.keyboard.type("Eule ü\n")
    page.click("#next")
    page.fill("#relabel", "eule Ü")
    page.click("#relabelling button")
    page.click("#next")
    page.click("#wrong")
    page.get_by_label("wrong").uncheck()
    assert page.text_content("#heading") == "Click a mark"  # the chosen row was filtered out

    page = show()
    assert counts(page, "reviews") == {"not reviewed": "1", "right": "1", "wrong": "2", "relabelled": "2"}
    assert (counts(page, "groups"), page.text_content("#count")) == ({"wren": "2", "Eule ü": "2"}, "4 of 6 rows")
    table = pl.read_csv(path := shutil.copy(saved(page, "#save-table"), tmp_path / "reviewed.csv"))
    assert table["review"].to_list() == ["right", None, "relabelled", "relabelled"]
    assert (table["note"][0], table[MARKUP][0]) == ('\'=1+1,"a"', MARKUP)
    assert sorted(pipeline.group(path).select("label", "calls").rows()) == [("Eule ü", 2), ("wren", 2)]
    assert counts(show(rows[::-1], label="species"), "reviews")["not reviewed"] == "6"  # other rows have other marks


def test_a_saved_picture_has_a_title_and_a_legend_and_no_trace_of_the_chosen_row(show):
    page = show(CALLS, label="species")
    pixel(page, 0, 0)
    plain = imread(saved(page, "#save-picture"), "png")
    press(page, "ArrowRight r")
    np.testing.assert_array_equal(imread(saved(page, "#save-picture"), "png"), plain)
    assert layer(page, "chosen")["x"] == [10]
    is_blue = (abs(255 * plain[..., :3] - [0, 114, 178]) < 1).all(-1)
    assert (is_blue[:, -480:].any(), is_blue[:, :-480].any(), plain[:60].min() < 0.2) == (True, True, True)


def test_a_row_is_explained_with_each_recorders_residual(show, tmp_path):
    assert set(SENTENCES) == set(tdoanet.Reason) - {tdoanet.Reason.NONE}
    pipeline.solve(write_arrivals(tmp_path, "time (ms)", 1000, 0.015), speed=SPEED, plot=tmp_path / "map.html")
    page = show()
    press(page, "ArrowRight")
    summary, residuals = cells(page, "summary"), cells(page, "residuals")
    assert re.fullmatch(r"x [\d.]+ m, y [\d.]+ m", summary["position"])
    assert list(summary) == ["position", "95% error", "status"]
    number, unit = residuals.pop("G (rejected)").split()
    assert float(number) * {"ms": 1, "µs": 1e-3}[unit] == pytest.approx(15, abs=0.4)
    assert (list(residuals), page.locator(".bar.full").count()) == (list("ABCDEF"), 1)
    # Eleven seconds of events, whose times are written in milliseconds.
    assert float(page.input_value("#to-text")) == pytest.approx(11_000, abs=1)
    assert (page.text_content("#times legend"), page.input_value("#pace")) == ("time (ms)", "")

    page = show(CALLS.with_columns(reason=pl.Series([None, "second_position", None, None])))
    press(page, "ArrowRight ArrowRight")
    assert page.text_content("#reason") == SENTENCES[tdoanet.Reason.SECOND_POSITION]


def test_spectrograms_zoom_to_the_onset_and_keep_to_a_raven_band(show, sound, tmp_path):
    pl.DataFrame({"x": SENSORS[:, 0], "y": SENSORS[:, 1]}).write_csv(tmp_path / "sensors.csv")
    headings = "Selection\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tBegin Path\tnote"
    (tmp_path / "raven.txt").write_text(
        f"{headings}\n1\t1\t1.4\t2000\t4000\tC:\\Users\\O'Neil\\four.wav\t/home/me/a b/c.txt\n"
    )
    flags = {"sensors": tmp_path / "sensors.csv", "events": tmp_path / "raven.txt", "speed": SPEED}
    pipeline.locate(sound[0].paths, **flags, plot=tmp_path / "map.html")
    page = show()
    press(page, "ArrowRight")
    assert "1.7 to 4.3 kHz" in page.text_content("#caption")
    assert cells(page)["note"] == "c.txt"
    assert not re.search("Users|Neil|/home", page.evaluate("JSON.stringify(page.calls.table)"))
    for _ in range(3):
        page.click("#closer")
    assert page.evaluate("byId('strips').clientWidth / byId('window').clientWidth") == pytest.approx(8, abs=0.1)
    assert imread(io.BytesIO(page.locator("#window").screenshot()))[25:50, :, :3].max(-1).min() < 0.2


def test_a_direction_is_a_ray_in_its_wedge(show):
    rows = pl.DataFrame({"status": "direction_only", "azimuth": [90.0, 200], "azimuth_std": [5.0, 1]})
    page = show(rows.with_columns(alternative_azimuth=pl.Series([270.0, None])))
    radius = map_page.COMPASS[1] * 40 * 2**0.5
    assert layer(page, "points")["x"] == []
    assert [layer(page, "rays")[name][0] for name in ("x0", "y0", "x1", "y1")] == pytest.approx(
        [40, 40, 40, 40 + radius]
    )
    assert layer(page, "mirrors")["y1"] == pytest.approx([40 - radius])
    assert np.degrees([layer(page, "wedges")[f"{end}_angle"][0] for end in ("start", "end")]) == pytest.approx(
        [80.2, 99.8]
    )
    assert "90°" in layer(page, "angles")["text"]
    page.mouse.click(*pixel(page, 40, 150))
    page.wait_for_selector("#summary tr")
    assert cells(page, "summary").items() >= {"direction": "azimuth 90.0°", "95% error": "± 9.8°"}.items()


def test_the_keyboard_moves_the_view_and_a_turned_tablet_keeps_it(show):
    page = show(CALLS)
    home = view(page)
    press(page, "+ + + Shift+ArrowRight Shift+ArrowUp")
    x, y, scale = view(page)
    assert (x > home[0], y > home[1], scale) == (True, True, pytest.approx(home[2] / 1.5**3, rel=0.02))
    for width, height in ((768, 1024), (1024, 768)):
        page.set_viewport_size({"width": width, "height": height})
        page.wait_for_timeout(400)
        assert view(page) == pytest.approx([x, y, scale], rel=0.02)
        assert min(page.evaluate("page.view.sides")) > 400
    press(page, "ArrowRight")
    assert page.evaluate("page.view.holds(10, 20)")
    press(page, "s s")
    assert (page.text_content("#heading"), page.evaluate("page.view.holds(80, 0)")) == ("B", True)
    page.set_viewport_size({"width": 1300, "height": 700})
    press(page, "0")
    page.wait_for_timeout(400)
    assert view(page) == pytest.approx(home, rel=0.02)


def test_a_wide_map_has_degrees_and_a_true_scale(show):
    frame, geod = EarthFrame.around(np.array([[60.0, 10.0]]), WGS84), pyproj.Geod(ellps="WGS84")
    page = show(None, frame, 8000 * (SENSORS - 40))
    press(page, "Shift+ArrowUp Shift+ArrowUp")
    middle = view(page)
    ticks = [
        dict(page.evaluate("name => [...page.layer(name).major_label_overrides].map(one => one.reverse())", name))
        for name in ("across", "up")
    ]
    assert [ticks[0]["10°E"], ticks[1]["60°N"]] == pytest.approx([0, 0], abs=1)
    latitude = np.interp(middle[1], list(ticks[1].values()), [float(text[:-2]) for text in ticks[1]])
    degree = (
        (ticks[0]["20°E"] - ticks[0]["10°E"])
        / 10
        * page.evaluate("page.layer('scale').end / (page.view.right - page.view.left)")
    )
    assert degree == pytest.approx(geod.inv(10, latitude, 11, latitude)[2], rel=0.005)


def test_a_calibration_shows_the_clocks_the_speed_and_each_move(show, tmp_path):
    rng, sensors = np.random.default_rng(0), np.array([*SENSORS, [40, -20], [-20, 40], [100, 50]])
    offsets, emitted = rng.uniform(-1, 1, 7) * (np.arange(7) > 0), 10 * np.arange(80)[:, None]
    times = emitted + np.linalg.norm(rng.uniform(-20, 100, (80, 1, 2)) - sensors, axis=-1) / SPEED + offsets
    times += 20e-6 * emitted * (np.arange(7) == 2) + rng.normal(0, 1e-5, times.shape)
    pl.DataFrame(times, list("ABCDEFG")).write_csv(tmp_path / "arrivals.csv")
    sensors[3] += [3, 4]
    pl.DataFrame({"sensor": list("ABCDEFG"), "x": sensors[:, 0], "y": sensors[:, 1]}).write_csv(
        tmp_path / "sensors.csv"
    )
    flags = {"sensors": tmp_path / "sensors.csv", "speed": SPEED, "reference": "A"}
    pipeline.calibrate(tmp_path / "arrivals.csv", **flags, plot=tmp_path / "map.html")
    page = show()
    headings, *found = lines(page, "row")
    assert headings == ["sensor", "moved (m)", "clock offset (s)", "drift (ppm)"]
    moved, offset, drift = np.array(found)[:, 1:].astype(float).T
    assert (moved.argmax(), offset, drift[2]) == (3, pytest.approx(offsets, abs=0.01), pytest.approx(20, abs=1))
    assert [layer(page, "moves")[name][3] for name in ("x0", "y0")] == [83, 84]
    assert re.search(r"The speed .*\b3[34]\d", page.text_content("#findings"))


@pytest.fixture
def tile_server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_tiles_lie_where_they_belong(show, tmp_path, tile_server):
    page = show(None, EarthFrame.around(np.array([[60.0, 10.0]]), WGS84))
    # Only the tile that holds the first sensor exists, by the numbering that all tile servers share.
    mercator = np.array(pyproj.Transformer.from_crs(WGS84, "EPSG:3857").transform(60, 10)) * [1, -1]
    tile, inside = np.divmod((mercator / 40075016.686 + 0.5) * 2**17, 1)
    image = np.ones((256, 256, 3))
    column, row = (256 * inside).astype(int)
    image[max(row - 20, 0) : row + 20, max(column - 20, 0) : column + 20] = 0  # 12 m to each side of the sensor
    imsave(tmp_path / "17_{:.0f}_{:.0f}.png".format(*tile), image)
    name = page.locator("#background option").nth(1).get_attribute("value")
    page.evaluate(
        "([name, url]) => { page.layer(name).tile_source.url = url }", [name, tile_server + "/{Z}_{X}_{Y}.png"]
    )
    page.select_option("#background", name)
    page.wait_for_function(
        "name => [...page.layer(name).tile_source.tiles.values()].some(tile => tile.loaded)", arg=name
    )
    shades = [int(colour_at(page, *place)[1:3], 16) for place in ((-7, -7), (7, -7), (-7, 17), (17, -7))]
    assert [shade < 128 for shade in shades] == [True, True, False, False]
    page.click("#save-picture")  # this server sends no leave to read its tiles
    page.wait_for_selector("#message:has-text('does not let its tiles be saved')")


def test_a_review_in_firefox(sound, tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("firefox") and shutil.which("geckodriver")):
        pytest.skip("needs Firefox and geckodriver on the PATH")
    from selenium.webdriver.support.wait import WebDriverWait

    draw_results(tmp_path / "map.html", CALLS, Frame(), NAMES, SENSORS, label="species", sound=sound)
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(tmp_path))
    with webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver"))) as firefox:
        wait = WebDriverWait(firefox, 60).until
        for keys in ("\ue014w\ue014lowl\ue007", ""):  # the right arrow and Enter, and then a reload
            firefox.get((tmp_path / "map.html").as_uri())
            wait(lambda _: firefox.find_elements("css selector", "body[data-ready]"))
            webdriver.ActionChains(firefox).send_keys(keys + "\ue014").perform()
        wait(lambda _: firefox.execute_script("return document.getElementById('spectrograms').naturalWidth"))
        for button, name in (("save-table", "map_reviewed.csv"), ("save-picture", "map.png")):
            firefox.find_element("id", button).click()
            wait(lambda _, path=tmp_path / name: path.exists() and path.stat().st_size)
    marks = pl.read_csv(tmp_path / "map_reviewed.csv").select("review", "review_label").rows()
    assert marks[:3] == [("wrong", None), ("relabelled", "owl"), (None, None)]
    assert (abs(255 * imread(tmp_path / "map.png")[:, :-480, :3] - [0, 114, 178]) < 1).all(-1).any()


def test_a_large_map_says_what_it_left_out(show, sound, monkeypatch):
    monkeypatch.setattr(map_page, "MOST_ROWS", 5000)
    monkeypatch.setattr(call_excerpts, "MOST_EXCERPTS", 3)
    rng = np.random.default_rng(0)
    rows = CALLS[[0] * 6000].with_columns(x=rng.uniform(0, 80, 6000), y=rng.uniform(0, 80, 6000))
    page = show(
        pl.concat([CALLS[1].with_columns(x=-5.0, y=20.0, status=pl.lit("ok")), rows[1:]]), label="species", sound=sound
    )
    assert [colour_at(page, -5, y) for y in (20, 21)] == ["#d55e00", "#ffffff"]
    assert "5,000 of the 6,000 rows" in page.text_content("#notes")
    assert "The other 4,997 were left out" in page.text_content("#notes")
    assert "zoom in" in page.text_content("#hint")
    page.click("#previous")
    assert page.is_visible("#excerpt")  # the latest row is the only one of its species
    page.click("#previous")
    assert page.is_visible("#silent")
    page.evaluate("page.plot.x_range.setv({start: 35, end: 55}); page.plot.y_range.setv({start: 35, end: 55})")
    page.wait_for_function("page.layer('ellipses').data.x.length > 100")
    page.check("#audible")
    assert page.text_content("#count") == "3 of 5,000 rows"


@pytest.mark.parametrize(("place", "is_right"), [((10, 20), True), ((18, 20), False)])
def test_spectrograms_line_up_only_under_the_right_position(sound, place, is_right):
    (excerpt,) = call_excerpts.call_excerpts(CALLS[:1], np.array([place], float), None, *sound)[0].values()
    darkness = 255.0 - imread(io.BytesIO(excerpt.picture), "jpeg")[..., 0]
    rows, columns = np.divmod(darkness.reshape(4, -1).argmax(1), darkness.shape[1])
    np.testing.assert_allclose((1 - rows / STRIP_HEIGHT) * RATE / 2, 3000, atol=300)
    assert (np.ptp(columns) / darkness.shape[1] * excerpt.seconds < 0.01) == is_right
    played, rate = soundfile.read(io.BytesIO(excerpt.sounds[0]))
    assert np.abs(np.fft.rfft(played)).argmax() * rate / len(played) == pytest.approx(3000, abs=50)


def test_an_ultrasonic_click_is_slowed_until_it_can_be_heard(tmp_path):
    time = np.arange(38400) / 384_000
    click = np.sin(2 * np.pi * 130_000 * time) * np.exp(-(((time - 0.05) / 0.001) ** 2))
    soundfile.write(tmp_path / "clicks.wav", np.tile(0.5 * click, (4, 1)).T, 384_000)
    rows = pl.DataFrame({"start": 0.049, "end": 0.051, "status": "ok"})
    sound = read_recordings(tmp_path / "clicks.wav"), Deployment.of(SENSORS, speed=1500)
    (excerpt,) = call_excerpts.call_excerpts(rows, np.array([[40.0, 40]]), None, *sound)[0].values()
    played, rate = soundfile.read(io.BytesIO(excerpt.sounds[0]))
    assert "12 times slower" in excerpt.caption
    assert np.abs(np.fft.rfft(played)).argmax() * rate / len(played) == pytest.approx(130_000 / 12, rel=0.01)


def test_the_sound_is_bounded_and_shared_among_labels_and_times(sound, monkeypatch):
    monkeypatch.setattr(call_excerpts, "SOUND_BYTES", 200_000)
    rows, groups = CALLS[[0] * 1000], np.array(["common"] * 998 + ["rare"] * 2)
    excerpts, note = call_excerpts.call_excerpts(rows, np.tile([10.0, 20], (1000, 1)), groups, *sound)
    assert 150_000 < sum(excerpt.size for excerpt in excerpts.values()) <= 200_000
    assert {998, 999} < excerpts.keys()
    assert {index // 334 for index in excerpts if index < 998} == {0, 1, 2}
    assert f"{len(excerpts)} of 1,000" in note
