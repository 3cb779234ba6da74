"""The interactive map, in a browser that is offline."""

import io
import shutil

import numpy as np
import polars as pl
import pyproj
import pytest
import soundfile
from matplotlib.image import imread, imsave

from tdoanet.io import read_recordings
from tdoanet.io.frames import WGS84, EarthFrame, Frame
from tdoanet.model import Deployment
from tdoanet.pipeline import call_excerpts, map_page
from tdoanet.pipeline.pictures import draw_results
from tdoanet.plots.excerpts import STRIP_PIXELS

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
    """Draw rows and open the page. It must raise no error, and ask for nothing but files."""
    page, problems = browser.new_page(offline=True, viewport={"width": 1300, "height": 700}), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))

    def show(rows, frame=None, sensors=SENSORS, **options):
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
        for (const _ of [1, 2]) { page.draw(); await view.ready; await new Promise(requestAnimationFrame); }
        const box = view.el.getBoundingClientRect();
        return [box.left + view.frame.x_scale.compute(x), box.top + view.frame.y_scale.compute(y)];
    }"""
    return page.evaluate(script, [x, y])


def colour_at(page, x, y):
    column, row = pixel(page, x, y)
    return (
        "#" + bytes((255 * imread(io.BytesIO(page.screenshot()))[int(row), int(column), :3]).round().astype("u1")).hex()
    )


def cells(page):
    return dict(zip(*(page.locator(f"#row {tag}").all_text_contents() for tag in ("th", "td")), strict=True))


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
    assert page.locator("#recorders li").all_text_contents()[:2] == ["4  +0.0 ms", "3  +113.1 ms"]
    page.wait_for_function("byId('audio').currentTime > 0 && byId('spectrograms').naturalWidth > 0")
    assert page.evaluate("window.ran") is None

    page.locator("#groups input").first.uncheck()
    assert (page.text_content("#count"), layer(page, "points")["x"]) == ("2 of 4 rows", [60])
    page.click("#next")
    assert "Not lined up" in page.text_content("#caption")  # a row with no position can be heard too
    page.click("#all")
    page.get_by_label("ambiguous").uncheck()
    assert page.text_content("#count") == "3 of 4 rows"
    page.fill("#from", "0.5")
    assert (page.text_content("#count"), page.text_content("#from-text")) == ("2 of 4 rows", "2.50")


def test_tracks_have_bands_and_play_back(show):
    steps = np.arange(21)
    rows = pl.DataFrame({"track": "a", "x": 4.0 * steps, "y": 40.0, "status": "ok"}).with_columns(
        time=pl.Series([f"2024-05-01T07:30:{step:02}.5+02:00" for step in steps]),
        ellipse_major=5.0,
        ellipse_minor=1.0,
        ellipse_azimuth=90.0,
    )
    bare = pl.DataFrame({"track": "b", "status": "direction_only", "azimuth": 90.0, "time": rows["time"][0]})
    page = show(pl.concat([rows, bare], how="diagonal"))
    assert layer(page, "heads")["x"] == pytest.approx([80, 40])
    assert layer(page, "heads")["y"] == pytest.approx([40, 40 + map_page.RING * 40 * 2**0.5])
    assert [colour_at(page, 30, y) for y in (44, 47)] == ["#c7e0ee", "#ffffff"]  # between two rows' ellipses
    page.fill("#to", "0.51")
    assert (layer(page, "heads")["x"], layer(page, "paths")["xs"]) == ([40], [list(range(0, 41, 4))])
    assert page.text_content("#to-text") == "2024-05-01 07:30:10.70 +02:00"
    page.click("#play")
    page.wait_for_function("page.layer('heads').data.x[0] > 40")


def test_a_calibration_shows_each_move_and_tiles_lie_where_they_belong(show, tmp_path):
    frame = EarthFrame.around(np.array([[60.0, 10.0]]), WGS84)
    page = show(None, frame, survey=SENSORS + np.outer(range(4), [3, 4]), sensor_std=np.array([1, 1, 1, np.inf]))
    assert cells(page) == dict(zip(NAMES, ["0.0 m", "5.0 m", "10.0 m", "15.0 m"], strict=True))
    moves = layer(page, "moves")
    np.testing.assert_allclose([moves[name][3] for name in ("x0", "y0", "x1", "y1")], [89, 92, 80, 80], rtol=0.005)

    # Only the tile that holds the first sensor exists, by the numbering that all tile servers share.
    mercator = np.array(pyproj.Transformer.from_crs(WGS84, "EPSG:3857").transform(60, 10)) * [1, -1]
    tile, inside = np.divmod((mercator / 40075016.686 + 0.5) * 2**17, 1)
    image = np.ones((256, 256, 3))
    column, row = (256 * inside).astype(int)
    image[max(row - 20, 0) : row + 20, max(column - 20, 0) : column + 20] = 0  # 12 m to each side of the sensor
    imsave(tmp_path / "17_{:.0f}_{:.0f}.png".format(*tile), image)
    name = page.locator("#background option").nth(1).get_attribute("value")
    page.evaluate(
        "([name, url]) => { page.layer(name).tile_source.url = url }", [name, tmp_path.as_uri() + "/{Z}_{X}_{Y}.png"]
    )
    page.select_option("#background", name)
    page.wait_for_function(
        "name => [...page.layer(name).tile_source.tiles.values()].some(tile => tile.loaded)", arg=name
    )
    shades = [int(colour_at(page, *place)[1:3], 16) for place in ((-7, -7), (7, -7), (-7, 17), (17, -7))]
    assert [shade < 128 for shade in shades] == [True, True, False, False]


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
    darkness = 255.0 - imread(io.BytesIO(excerpt.picture), "jpeg")[..., 0].reshape(4, *STRIP_PIXELS)
    rows, columns = np.unravel_index(darkness.reshape(4, -1).argmax(1), STRIP_PIXELS)
    np.testing.assert_allclose((1 - rows / STRIP_PIXELS[0]) * RATE / 2, 3000, atol=300)
    assert (np.ptp(columns) <= 4) == is_right
    played, rate = soundfile.read(io.BytesIO(excerpt.sounds[0][1]))
    assert np.abs(np.fft.rfft(played)).argmax() * rate / len(played) == pytest.approx(3000, abs=50)


def test_an_ultrasonic_click_is_slowed_until_it_can_be_heard(tmp_path):
    time = np.arange(38400) / 384_000
    click = np.sin(2 * np.pi * 130_000 * time) * np.exp(-(((time - 0.05) / 0.001) ** 2))
    soundfile.write(tmp_path / "clicks.wav", np.tile(0.5 * click, (4, 1)).T, 384_000)
    rows = pl.DataFrame({"start": 0.049, "end": 0.051, "status": "ok"})
    sound = read_recordings(tmp_path / "clicks.wav"), Deployment.of(SENSORS, speed=1500)
    (excerpt,) = call_excerpts.call_excerpts(rows, np.array([[40.0, 40]]), None, *sound)[0].values()
    played, rate = soundfile.read(io.BytesIO(excerpt.sounds[0][1]))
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
