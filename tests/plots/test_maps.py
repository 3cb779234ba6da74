import numpy as np
from matplotlib.collections import EllipseCollection

from tdoanet.plots.directions import direction_plot, sky
from tdoanet.plots.maps import Marks, Network, View, position_map

NETWORK = Network(["$a$", "near", "=b"], np.array([[0.0, 0], [0.1, 0], [10, 10]]), ("x", "y"))
CORNERS = np.array([[-1.0, -1], [11, 11]])


def test_a_map_puts_the_likelihood_and_the_ellipse_where_they_belong():
    fields = ["1"], ["ok"], [[8.0, 2]], [[2.0, 1, 30]], [[np.nan] * 2], [0.0]
    likelihood = np.zeros((13, 13))
    likelihood[3, 9] = 1
    axes = position_map(NETWORK, Marks(*map(np.array, fields)), View(CORNERS, likelihood)).axes[0]
    (image,) = axes.images
    assert (image.origin, list(image.get_extent())) == ("lower", [-1.5, 11.5, -1.5, 11.5])
    (ellipses,) = (item for item in axes.collections if isinstance(item, EllipseCollection))
    drawn = [*ellipses.get_offsets()[0], *ellipses.get_widths(), *ellipses.get_heights(), *ellipses.get_angles()]
    np.testing.assert_allclose(drawn, [8, 2, 4, 2, 30])
    assert [text.get_text() for text in axes.texts] == [r"\$a\$", "=b", "1"]  # "near" would cover "$a$"


def test_a_polar_plot_has_the_zenith_in_the_middle_and_bearings_on_a_map():
    axes = direction_plot(["1"], np.array([[90.0, 60]]), 0, np.zeros_like(sky(0)[0]), is_map=True).axes[0]
    np.testing.assert_allclose(axes.collections[-1].get_offsets(), [[np.pi / 2, 30]])
    assert [label.get_text() for label in axes.get_xticklabels()[:3]] == ["90°", "45°", "0°"]
