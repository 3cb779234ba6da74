"""A `Fix` as rows of a table, in the sensors' own coordinates."""

import numpy as np
import polars as pl

from tdoanet.io.frames import Frame
from tdoanet.io.units import METRES
from tdoanet.solvers import Fix, Reason, Status
from tdoanet.solvers.noise import ELLIPSE_SCALE

STATUS_NAMES = pl.Enum([status.name.lower() for status in sorted(Status)])
REASON_NAMES = pl.Enum([reason.name.lower() for reason in sorted(Reason)])
FINE_PLACES = 6
PLACES = {"latitude": 11, "longitude": 11}  # decimal places: a micrometre, like the six of metres
# Columns that only the interactive map shows. No table that leaves the program has them.
RESIDUALS, MEASURED, BAND = HIDDEN = ".residuals", ".measured", ".band"


def fix_rows(fix: Fix, frame: Frame, names: list[str], slots: np.ndarray | None = None) -> pl.DataFrame:
    """A row for each fix in the batch. ``slots`` ``(fixes, sensors)`` picks each one's sensors out of ``names``.

    What is unknown, infinite or absent from two dimensions is null.
    """
    dims = fix.position.shape[-1]
    position, direction, alternative = (
        field.cpu().numpy().reshape(-1, dims) for field in (fix.position, fix.direction, fix.alternative)
    )
    covariance = frame.upright(position, fix.covariance.cpu().numpy().reshape(-1, dims, dims))
    rejected = fix.rejected.cpu().numpy().reshape(len(position), fix.rejected.shape[-1])
    azimuth = np.degrees(np.arctan2(direction[:, 1], direction[:, 0]))
    with np.errstate(invalid="ignore"):  # an infinite covariance has no shape
        major, minor, turn = _ellipses(covariance)
    reason = pl.Series([None, *REASON_NAMES.categories[1:]], dtype=REASON_NAMES)
    return pl.DataFrame(
        {
            **position_columns(position, frame),
            **spread_columns(covariance),
            "status": pl.Series(STATUS_NAMES.categories, dtype=STATUS_NAMES).gather(fix.status.cpu().numpy().ravel()),
            "rejected": name_lists(rejected, names, slots),
            "azimuth": _angles(azimuth, 360),
            "elevation": _known(np.degrees(np.arcsin(_in_three(direction)[2].clip(-1, 1)))).round(3),
            **({"bearing": _angles(90 - azimuth, 360)} if frame.is_map else {}),
            "ellipse_major": _known(major).round_sig_figs(5),
            "ellipse_minor": _known(minor).round_sig_figs(5),
            "ellipse_azimuth": _angles(turn, 180),
            **position_columns(alternative, frame, "alternative_"),
            "time": _known(fix.time.cpu().numpy().ravel()),
            "reason": reason.gather(fix.reason.cpu().numpy().ravel()),
            "spare": fix.spare.cpu().numpy().ravel(),
            "azimuth_std": _known(fix.azimuth_std.cpu().numpy().ravel()).round_sig_figs(4),
            "elevation_std": _known(fix.elevation_std.cpu().numpy().ravel()).round_sig_figs(4),
            "alternative_azimuth": _angles(fix.alternative_azimuth.cpu().numpy().ravel(), 360),
        }
    )


def with_residuals(rows: pl.DataFrame, fix: Fix, measured: np.ndarray | None) -> pl.DataFrame:
    """``measured`` ``(fixes, residuals)`` is the sensor or the pair of each residual. None is all sensors in turn."""
    if not fix.residuals.numel() or (measured is not None and measured.shape != fix.residuals.shape):
        return rows.with_columns(
            pl.lit(None, pl.List(pl.Float32)).alias(RESIDUALS), pl.lit(None, pl.List(pl.Int32)).alias(MEASURED)
        )
    sensors = (
        pl.lit(None, pl.List(pl.Int32)) if measured is None else pl.Series(measured.astype(np.int32)).arr.to_list()
    )
    residuals = pl.Series(RESIDUALS, fix.residuals.float().cpu().numpy()).arr.to_list()
    return rows.with_columns(residuals, sensors.alias(MEASURED))


def in_own_units(rows: pl.DataFrame, frame: Frame | None) -> pl.DataFrame:
    """Rows as they leave the program: lengths in the sensor table's units, under headings like ``x (ft)``.

    Until then they are in metres, under plain headings, and that is how a table in metres stays.
    """
    rows = rows.drop(HIDDEN, strict=False)
    if frame is None:
        return rows
    units = dict.fromkeys(("ellipse_major", "ellipse_minor"), frame.units[0])
    for own, axis, unit in zip(frame.axes, "xyz", (frame.units[0], *frame.units), strict=True):
        units |= dict.fromkeys((own, f"alternative_{own}", f"std_{axis}"), unit) | {f"velocity_{axis}": f"{unit}/s"}
    units = {name: unit for name, unit in units.items() if name in rows.columns and unit not in ("m", "m/s")}

    def converted(name: str) -> pl.Expr:
        values = pl.col(name) / METRES[units[name].removesuffix("/s")]
        return (
            values.round(FINE_PLACES) if name.removeprefix("alternative_") in frame.axes else values.round_sig_figs(5)
        )

    return rows.with_columns(map(converted, units)).rename({name: f"{name} ({unit})" for name, unit in units.items()})


def position_columns(points: np.ndarray, frame: Frame, prefix: str = "") -> dict[str, pl.Series]:
    own = zip(frame.axes, _in_three(frame.from_local(points)), strict=True)
    return {prefix + axis: _known(values).round(PLACES.get(axis, FINE_PLACES)) for axis, values in own}


def spread_columns(covariance: np.ndarray) -> dict[str, pl.Series]:
    std = np.sqrt(_in_three(np.diagonal(covariance, axis1=1, axis2=2)).clip(0))
    return {f"std_{axis}": _known(values).round_sig_figs(5) for axis, values in zip("xyz", std, strict=True)}


def _ellipses(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The horizontal 95% ellipses' semi-axes, and the major one's degrees anticlockwise from +x."""
    xx, yy, xy = covariance[:, 0, 0], covariance[:, 1, 1], covariance[:, 0, 1]
    mean, gap = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    turn = np.where(np.isfinite(mean), np.degrees(np.arctan2(2 * xy, xx - yy)) / 2, np.nan)
    return ELLIPSE_SCALE * np.sqrt(mean + gap), ELLIPSE_SCALE * np.sqrt((mean - gap).clip(0)), turn


def name_lists(chosen: np.ndarray, names: list[str], slots: np.ndarray | None) -> pl.Series:
    rows, columns = np.nonzero(chosen)
    mentions = pl.DataFrame({"row": rows, "name": pl.Series(names).gather(columns if slots is None else slots[chosen])})
    joined = mentions.group_by("row").agg(pl.col("name").unique(maintain_order=True).str.join(";")).sort("row")
    return pl.repeat(None, len(chosen), dtype=pl.String, eager=True).scatter(joined["row"], joined["name"])


def _in_three(vectors: np.ndarray) -> np.ndarray:
    """``(rows, dims)`` as ``(3, rows)``."""
    return np.pad(vectors.T, ((0, 3 - vectors.shape[1]), (0, 0)), constant_values=np.nan)


def _angles(degrees: np.ndarray, period: int) -> pl.Series:
    return _known((degrees.round(3) % period).round(3))


def _known(values: np.ndarray) -> pl.Series:
    return pl.Series(np.where(np.isfinite(values), values, np.nan), nan_to_null=True)


def with_columns(rows: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """``rows``, each followed by its own row of an event table's other columns."""
    # GIS programs do not tell Elevation from elevation, and GeoJSON output has a property called feature.
    taken = {"feature", *HIDDEN, *rows.columns}
    names = {name: f"event_{name}" for name in others.columns if name.lower() in taken}
    others = others.drop(set(names.values()), strict=False).rename(names)
    return rows.hstack(others)


def fine_column(values: np.ndarray) -> pl.Series:
    """To six places, the microsecond or the micrometre."""
    return _known(values).round(FINE_PLACES)
