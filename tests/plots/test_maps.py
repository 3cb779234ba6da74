import numpy as np
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_hex
from matplotlib.image import imread

from tdoanet import plots
from tdoanet.plots import save_figure
from tdoanet.plots.directions import direction_plot, sky
from tdoanet.plots.maps import Marks, Network, Viewport, extent, position_map

NETWORK = Network(["$a$", "near", "=b"], np.array([[0.0, 0], [0.1, 0], [10, 10]]), ("x", "y"))
CORNERS = np.array([[-1.0, -1], [11, 11]])


def test_a_map_puts_the_likelihood_and_the_ellipse_where_they_belong():
    fields = ["1"], ["ok"], [[8.0, 2]], [[2.0, 1, 30]], [[np.nan] * 2], [0.0]
    likelihood = np.zeros((13, 13))
    likelihood[3, 9] = 1
    axes = position_map(NETWORK, Marks(*map(np.array, fields)), Viewport(CORNERS, likelihood)).axes[0]
    (image,) = axes.images
    assert (image.origin, list(image.get_extent())) == ("lower", [-1.5, 11.5, -1.5, 11.5])
    (ellipses,) = (item for item in axes.collections if isinstance(item, EllipseCollection))
    drawn = [*ellipses.get_offsets()[0], *ellipses.get_widths(), *ellipses.get_heights(), *ellipses.get_angles()]
    np.testing.assert_allclose(drawn, [8, 2, 4, 2, 30])
    assert [text.get_text() for text in axes.texts] == [r"\$a\$", "near", "=b", "1"]
    assert axes.texts[0].xyann != axes.texts[1].xyann  # or "near" would cover "$a$"


def test_a_polar_plot_has_the_zenith_in_the_middle_and_bearings_on_a_map():
    axes = direction_plot(["1"], np.array([[90.0, 60]]), 0, np.zeros_like(sky(0)[0]), is_map=True).axes[0]
    np.testing.assert_allclose(axes.collections[-1].get_offsets(), [[np.pi / 2, 30]])
    assert [label.get_text() for label in axes.get_xticklabels()[:3]] == ["90°", "45°", "0°"]


def marks(*rows, groups=None):
    """From rows of a status, a position, a semi-major axis and an alternative."""
    statuses, positions, majors, alternatives = map(np.array, zip(*rows, strict=True))
    ellipses = np.outer(majors, [1, 0.5, 0])
    return Marks(np.arange(len(rows)).astype(str), statuses, positions, ellipses, alternatives, 0 * majors, groups)


def test_strays_and_huge_ellipses_do_not_set_the_extent():
    none, good = [np.nan] * 2, ("ok", [4.0, 4], 1.0, [np.nan] * 2)
    bad = [("ambiguous", [5, 5], 1, [28, 5]), ("ambiguous", [-20, 5], 1, [5, 5]), ("ok", [30, 30], 200, none)]
    np.testing.assert_allclose(
        extent(NETWORK.positions, marks(good, *bad, ("inconsistent", [20, 0], 1, none))), CORNERS
    )
    assert extent(NETWORK.positions, marks(good, ("ok", [25, 5], 2, none)))[1, 0] > 25
    assert extent(NETWORK.positions, marks(bad[0]))[1, 0] > 28  # the two answers are all there is to see


def test_labels_have_colours_and_nothing_is_clipped(tmp_path):
    long = "_a $very$ long name " * 9
    rows = [("ok", [x, 5.0], 50.0 if x == 8 else 1.0, [np.nan] * 2) for x in (2, 5, 8, 99)]
    shown = marks(*rows, groups=np.array(["owl", long, "owl", "owl"]))
    figure = position_map(NETWORK, shown, Viewport(CORNERS, np.eye(3)), (Viewport(CORNERS, None), long))
    _, points, ellipses = figure.axes[0].collections
    assert [to_hex(colour) for colour in points.get_facecolors()] == ["#0072b2", "#d55e00", "#0072b2", "#0072b2"]
    assert ellipses.get_offsets()[:, 0].tolist() == [2, 5, 99]
    assert [text.get_text()[:11] for text in figure.legends[0].texts[-2:]] == ["owl", r"_a \$very\$"]
    assert figure.axes[0].get_title() == "All events; 1 beyond the edge"
    save_figure(figure, tmp_path / "map.png")
    image = imread(tmp_path / "map.png")
    assert min(image[[0, -1]].min(), image[:, [0, -1]].min()) == 1


def test_labels_in_any_script_are_drawn_or_spelt(tmp_path, recwarn, monkeypatch):
    figure = plots.new_figure()
    figure.suptitle(plots.literal("ウグイス, бекас, कोयल"))
    plots.save_figure(figure, tmp_path / "scripts.png")
    assert not [warning for warning in recwarn if "missing from font" in str(warning.message)]

    monkeypatch.setattr(plots, "_fonts", list)
    monkeypatch.setattr(plots, "_family", plots._family.__wrapped__)
    assert plots.literal("ウグイス, бекас") == "uguisu, бекас"
