"""Tables of results, read back: as a command wrote them, or as the map or a spreadsheet saved them since."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from tdoanet.analysis.spots import Sightings
from tdoanet.atomic import reading
from tdoanet.io import delimited, events
from tdoanet.io.frames import WGS84, EarthFrame, Frame
from tdoanet.io.results import STATUS_NAMES
from tdoanet.io.sensors import Sensors, factorize
from tdoanet.io.tables import FilePath, Table, read_table
from tdoanet.io.times import LOOKS_LIKE_CLOCK, to_seconds
from tdoanet.io.units import ANGLES, DEGREES, HERTZ, METRES, parse_heading
from tdoanet.io.writers import GEOJSON_SUFFIXES
from tdoanet.solvers import Status
from tdoanet.solvers.noise import ELLIPSE_SCALE

AXES = ("x", "y", "z"), ("latitude", "longitude", "height")
_HEADINGS = (
    "event track spot tag start end time clock_time status review review_label bearing "
    "label_confidence other_labels "
    "azimuth elevation azimuth_std elevation_std alternative_azimuth ellipse_major ellipse_minor ellipse_azimuth std_z"
)
ROLES = {
    name: [parse_heading(name).name]
    for name in [
        *_HEADINGS.split(),
        *(prefix + axis for axes in AXES for axis in axes for prefix in ("", "alternative_")),
    ]
} | {role: events.ROLES[role] for role in ("label", "low", "high")}
REVIEWS = ("right", "wrong", "relabelled")


@dataclass(frozen=True)
class Results:
    """``frame`` leads from the local metres of `sightings` back to the table's own coordinates."""

    table: Table
    frame: Frame

    def text(self, role: str) -> pl.Series:
        """The first of a role's columns that holds anything, or else nulls."""
        columns = (self.table.text(index, required=False) for index in self.table.matches(role))
        nothing = pl.Series(dtype=pl.String).clear(len(self.table))
        return next((column for column in columns if column.count()), nothing).alias(role)

    @property
    def cells(self) -> pl.DataFrame:
        """Every column that has a heading, as text."""
        named = ((index, heading.text) for index, heading in enumerate(self.table.headings) if heading.text)
        return pl.DataFrame({text: self.table.text(index, required=False) for index, text in named})

    @cached_property
    def labels(self) -> pl.Series:
        """The reviewer's, the detector's, or else the tag's name, which `track` writes in place of a number."""
        tracks = self.text("track")
        names = [tracks] * tracks.str.contains(r"\D").any()
        return pl.select(label=pl.coalesce(*map(self.text, ("review_label", "label", "tag")), *names)).to_series()

    @cached_property
    def reviews(self) -> np.ndarray:
        reviews = self.text("review").str.to_lowercase()
        self.table.refuse(~reviews.is_in(REVIEWS).fill_null(True), "review", f"is none of: {', '.join(REVIEWS)}")
        return reviews.fill_null("").to_numpy()

    @property
    def dims(self) -> int:
        return 2 + any(map(self.table.has_values, (self.frame.axes[2], "elevation")))

    @property
    def bands(self) -> np.ndarray:
        """``(rows, 2)`` hertz, or NaN."""
        if not ("low" in self.table and "high" in self.table):
            return np.full((len(self.table), 2), np.nan)
        columns = (self.table.matches(role)[0] for role in ("low", "high"))
        return np.column_stack([self.table.numbers(index, HERTZ, required=False) for index in columns])

    def times(self, role: str) -> np.ndarray:
        """Dates as seconds since 1970, and numbers as they stand. An empty cell is NaN."""
        if self.text(role).drop_nulls().head(1).str.contains(LOOKS_LIKE_CLOCK).any():
            return to_seconds(self.table.times(role, required=False))
        return self.table.optional_numbers(role)

    @cached_property
    def sightings(self) -> Sightings:
        """A row that was reviewed as wrong is unanswered, and an ambiguous one that was reviewed as right is ok."""
        table, frame = self.table, self.frame
        names = self.text("status").str.to_lowercase().fill_null("ok").cast(STATUS_NAMES, strict=False)
        table.refuse(names.is_null(), "status", f"is none of: {', '.join(STATUS_NAMES.categories)}")
        status = names.to_physical().to_numpy().astype(np.int64)
        status[(self.reviews == "right") & np.isin(status, [Status.AMBIGUOUS, Status.INCONSISTENT])] = Status.OK
        status[self.reviews == "wrong"] = Status.UNDERDETERMINED

        def numbers(units: dict[str, float], *roles: str) -> np.ndarray:
            return np.column_stack([table.optional_numbers(role, units) for role in roles])

        position, alternative = (self._local(prefix) for prefix in ("", "alternative_"))
        major, minor, upward = numbers(METRES, "ellipse_major", "ellipse_minor", "std_z").T
        turn, zero = np.radians(table.optional_numbers("ellipse_azimuth", ANGLES)), np.zeros(len(table))
        axes = np.array(
            [[np.cos(turn), np.sin(turn), zero], [-np.sin(turn), np.cos(turn), zero], [zero, zero, zero + 1]]
        )
        axes *= np.array([major / ELLIPSE_SCALE, minor / ELLIPSE_SCALE, np.nan_to_num(upward)])[:, None]
        axes = frame.from_upright(position[None], axes.transpose(0, 2, 1))
        time = self.times("time")
        return Sightings(
            position=position,
            alternative=alternative,
            covariance=np.einsum("ari,arj->rij", axes, axes),
            angles=numbers(ANGLES, "azimuth", "elevation"),
            angle_std=numbers(ANGLES, "azimuth_std", "elevation_std"),
            alternative_azimuth=table.optional_numbers("alternative_azimuth", ANGLES),
            status=status,
            time=np.where(np.isnan(time), self.times("start"), time),
            label=codes(self.labels.str.to_lowercase()),
            track=codes(self.text("track")),
        )

    def _local(self, prefix: str) -> np.ndarray:
        own = _coordinates(self.table, self.frame.axes, prefix)[:, : 2 + self.table.has_values(self.frame.axes[2])]
        local, is_placed = np.full((len(own), 3), np.nan), np.isfinite(own).all(1)
        local[is_placed] = np.pad(self.frame.to_local(own[is_placed]), ((0, 0), (0, 3 - own.shape[1])))
        return local


def codes(names: pl.Series) -> np.ndarray:
    """Integers from 1 that like names share, and 0 for none."""
    return factorize(pl.concat([pl.Series([""]), names.fill_null("")]))[1][1:].astype(np.int64)


def read_results(path: FilePath, sensors: Sensors | None = None, crs: str | None = None) -> Results:
    """A table that ``locate``, ``solve`` or ``track`` wrote, in the frame of its ``sensors`` if they are given."""
    path = Path(path)
    table = _read_geojson(path) if path.suffix.lower() in GEOJSON_SUFFIXES else read_table(path, ROLES)
    # An event table's own coordinates come after the result's.
    given = sorted(
        (axes for axes in AXES if axes[0] in table and axes[1] in table), key=lambda axes: table.index(axes[0])
    )
    if not (given or "azimuth" in table):
        raise table.lacks("no positions or directions. Give a table that locate, solve or track wrote", "x")
    axes = given[0] if given else sensors.frame.axes if sensors else AXES[0]
    if sensors is not None:
        if sensors.frame.axes != axes:
            raise ValueError(
                f"{path} has {axes[0]} and {axes[1]}, and {sensors.path} has other coordinates. "
                "Give the sensor table that the rows were made with."
            )
        return Results(table, sensors.frame)
    own = _coordinates(table, axes, "")
    placed, crs = np.nan_to_num(own[np.isfinite(own[:, :2]).all(1)]), WGS84 if axes != AXES[0] else crs
    frame = Frame(is_map="bearing" in table)
    if crs is not None:
        frame = EarthFrame.around(placed if len(placed) else np.zeros((1, 3)), crs)
        if frame.axes != axes or not np.isfinite(frame.origin).all():
            raise ValueError(f"The positions of {path} do not lie in {crs}. Check the coordinate system.")
    across, up = (table.heading(role).unit if role in table else "" for role in ("ellipse_major", axes[2]))
    return Results(table, replace(frame, units=(across or "m", up or "m")))


def _coordinates(table: Table, axes: tuple[str, str, str], prefix: str) -> np.ndarray:
    units = [METRES if axes == AXES[0] else DEGREES] * 2 + [METRES]
    return np.column_stack(
        [table.optional_numbers(prefix + axis, unit) for axis, unit in zip(axes, units, strict=True)]
    )


def _read_geojson(path: Path) -> Table:
    try:
        features = json.loads(delimited.read_text(reading(path)))["features"]
        rows = [one["properties"] for one in features if one["properties"].get("feature", "position") == "position"]
        columns = pl.DataFrame(rows, infer_schema_length=None).drop("feature", strict=False)
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError, pl.exceptions.PolarsError) as error:
        raise ValueError(f"{path} is not GeoJSON as tdoanet writes it ({error}). Give the rows as CSV.") from error
    return Table(path, delimited.Grid.of(columns, "position"), ROLES)
