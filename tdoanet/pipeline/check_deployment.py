"""``tdoanet check``: recordings or a table → a verdict on each sensor."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from tdoanet.calibration.mistakes import Contradiction, clock_findings
from tdoanet.diagnosis import Finding, diagnose
from tdoanet.io import is_recording
from tdoanet.io.names import listed
from tdoanet.io.tables import FilePath, as_paths
from tdoanet.pipeline.calibrate_sensors import calibration_of
from tdoanet.pipeline.listening import audio_of
from tdoanet.pipeline.mistakes import diagnosed
from tdoanet.pipeline.output import PAGE_SUFFIXES, Output, guarded
from tdoanet.pipeline.site import SiteOptions, required
from tdoanet.pipeline.solve_table import event_seconds, event_table

log = logging.getLogger(__name__)

MINUTES = 4  # that are read of long recordings, or fewer where there are over 16 sensors


@guarded
def check(
    inputs: FilePath | Sequence[FilePath],
    *,
    sensors: FilePath | None = None,
    known: FilePath | None = None,
    reference: str | None = None,
    iq: bool | None = None,
    rate: float | None = None,
    tick_rate: float | None = None,
    tick_bits: int | None = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    collect: bool = True,
    **site_options: Any,
) -> pl.DataFrame:
    """A row for each finding, and one for each sensor that has none. The arguments are those of `calibrate`."""
    paths, out, options = as_paths(inputs), Output.of(output, plot, collect), SiteOptions(**site_options)
    out.refuse_geojson("a diagnosis is a table")
    if out.plot and out.plot.suffix.lower() in PAGE_SUFFIXES:
        raise ValueError(f"Cannot draw {plot}: a diagnosis is a picture. End the name with .png, .pdf or .svg.")
    survey, ticks = required(options.survey(sensors)), {"tick_rate": tick_rate, "tick_bits": tick_bits}
    if not any(map(is_recording, paths)):
        arrivals = options.arrivals(paths, survey, free_clocks=survey.clocks is None, **ticks)
        names, found = arrivals.names, diagnose(event_table(arrivals, survey, options, None, event_seconds(arrivals)))
        heard = [names[sensor] for sensor in np.unique(arrivals.slots[arrivals.slots >= 0])]
    else:
        recordings = options.recordings(paths, survey, iq, rate)
        deployment, minutes = options.of_recordings(recordings, survey.speed), 16 * MINUTES // len(recordings.names)
        found = diagnosed(audio_of(recordings), deployment, min(max(minutes, 1), MINUTES))
        names = heard = recordings.names
    findings = [_renumbered(one, names, survey.names) for one in found.findings]
    findings += [Finding("unheard", row) for row, name in enumerate(survey.names) if name not in heard]
    if known is not None or any(one.kind == "misfit" for one in findings):
        findings = _with_calibration(findings, paths, options, survey, known, reference, iq, rate, ticks)

    with out.open() as write:
        write(_rows(findings, survey.names))
    replace(found, findings=tuple(findings)).report(survey.names, outcome=False)
    judged = {survey.names[one.sensor] for one in findings if one.sensor >= 0}
    if unchecked := [
        name for name, is_checked in zip(names, found.checked, strict=True) if not is_checked and name not in judged
    ]:
        log.info(f"Too few sounds had a sensor to spare to test the position and clock of {listed(unchecked)}.")
    log.info(f"{len(findings) or 'No'} finding(s), from {len(found.times)} events.")
    if out.plot:
        from tdoanet.plots import save_figure
        from tdoanet.plots.diagnosis import diagnosis_figure

        save_figure(diagnosis_figure(found, names, survey.positions, survey.names, findings), out.plot)
    return out.table


def _renumbered(finding: Finding, names: list[str], survey: list[str]) -> Finding:
    sensor, other = (survey.index(names[one]) if one >= 0 else -1 for one in (finding.sensor, finding.other))
    return finding._replace(sensor=sensor, other=other)


def _with_calibration(findings: list[Finding], *arguments: Any) -> list[Finding]:
    """Clocks that all run free, and known sources, take a calibration to judge."""
    kept = [one for one in findings if one.kind != "misfit"]
    with suppress(ValueError):  # what cannot be calibrated keeps its misfit
        try:
            found = calibration_of(*arguments).found
        except Contradiction as error:
            return [*(one for one in kept if one.kind != error.finding.kind), error.finding]
        return findings if len(kept) == len(findings) else [*kept, *clock_findings(found)] or findings
    return findings


def _rows(findings: list[Finding], names: list[str]) -> pl.DataFrame:
    rows: list[tuple[Any, ...]] = [
        (None, one.kind, one.size, None, one.remedy)
        if one.sensor < 0 or one.kind == "order"
        else (names[one.sensor], one.kind, one.size, names[one.other] if one.other >= 0 else None, one.remedy)
        for one in findings
    ]
    rows += [(name, "ok", None, None, None) for name in names if all(row[0] != name for row in rows)]
    rows.sort(key=lambda row: names.index(row[0]) if row[0] else -1)
    schema = {"sensor": pl.String, "finding": pl.String, "size": pl.Float64, "other": pl.String, "remedy": pl.String}
    return pl.DataFrame(rows, schema, orient="row").with_columns(pl.col("size").fill_nan(None).round_sig_figs(4))
