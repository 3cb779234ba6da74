// The panel that explains the chosen row or sensor.

const BAR_RANGE = 5; // A residual's bar is full at this many times the run's median residual.

class Details {
  constructor(page) {
    Object.assign(this, { page, columns: new Map(page.calls.table) });
    const sizes = thin(page.calls.residuals, 2000).flatMap((own) => own?.filter(Boolean).map(Math.abs) ?? []);
    this.typical = Float64Array.from(sizes).sort()[Math.floor(sizes.length / 2)];
  }

  describe(row) {
    const { calls, groups, statuses, times, label, review } = this.page;
    const name = (label !== null || review.kind[row] === RELABELLED) && groups[calls.group[row]].name;
    const time = calls.time[row] !== null && times.text(calls.time[row]) + times.suffix();
    return [name, statuses[calls.status[row]].name, time].filter(Boolean).join(" · ");
  }

  /** Show only the heading and these lines. */
  show(heading, lines) {
    byId("heading").textContent = heading;
    for (const id of ["reason", "summary", "marking", "fit"]) byId(id).hidden = true;
    byId("findings").replaceChildren();
    fillTable("row", lines);
  }

  /** With nothing chosen, a calibration shows what it found. */
  showOverview() {
    const { sensors, findings, order } = this.page;
    const columns = sensors.table.filter(([heading]) => sensors.calibrated.includes(heading));
    const lines = sensors.name.map((name, index) => [name, ...columns.map(([, cells]) => cells[index])]);
    if (!findings.length) return this.show(order.length ? "Click a mark" : "Click a sensor", []);
    this.show("The calibration", [["sensor", ...columns.map(([heading]) => heading)], ...lines]);
    for (const sentence of findings) element("p", sentence, byId("findings"));
  }

  showSensor(sensor) {
    const { name, table } = this.page.sensors;
    this.show(name[sensor], table.map(([heading, cells]) => [heading, cells[sensor]]));
  }

  showRow(row) {
    const { calls, reasons, units, review } = this.page;
    this.show(this.describe(row), calls.table.map(([heading, cells]) => [heading, cells[row] && `${cells[row]}${units[heading] ?? ""}`]));
    byId("reason").textContent = reasons[this.columns.get("reason")?.[row]] ?? "";
    byId("reason").hidden = byId("marking").hidden = false;
    fillTable("summary", this.summary(row));
    for (const [id, kind] of [["right", RIGHT], ["wrong", WRONG]]) byId(id).setAttribute("aria-pressed", review.kind[row] === kind);
    byId("relabel").value = review.cells(row)[1] ?? "";
    this.showResiduals(row);
  }

  /** A position has the decimal places that its error warrants. */
  summary(row) {
    const { measures, statuses, calls, review } = this.page;
    const read = (name) => {
      const [heading, unit] = measures[name] ?? [];
      const cell = this.columns.get(heading)?.[row];
      return cell ? { value: Number(cell), unit } : null;
    };
    const [major, minor, upward, azimuth, spread] = ["ellipse_major", "ellipse_minor", "std_z", "azimuth", "azimuth_std"].map(read);
    const places = minor?.value ? Math.min(Math.max(1 - Math.floor(Math.log10(minor.value)), 0), 6) : 2;
    const fixed = (name, digits) => read(name) && `${name} ${read(name).value.toFixed(digits + 5 * (read(name).unit === "°"))}${read(name).unit}`;
    const angle = (name) => read(name) && `${name} ${read(name).value.toFixed(1)}°`;
    const list = (parts) => parts.filter(Boolean).join(", ") || null;
    const position = list(this.page.coordinates.map((name) => fixed(name, places)));
    const ellipse = major && minor && `± ${figures(major.value, 2)} by ${figures(minor.value, 2)}${major.unit}`;
    const height = upward?.value && `± ${figures(1.96 * upward.value, 2)}${upward.unit} in height`;
    return [
      ["position", position],
      ["direction", position ? null : list([angle("bearing") ?? angle("azimuth"), angle("elevation")])],
      ["95% error", position ? (list([ellipse, height]) ?? "unknown") : azimuth && (spread ? `± ${figures(1.96 * spread.value, 2)}°` : "unknown")],
      ["status", statuses[calls.status[row]].name],
      ["review", review.cells(row)[0]],
    ];
  }

  /** A row's residuals by name: a sensor's, or a pair's as "first − second". */
  residuals(row) {
    const { calls, measurements } = this.page;
    const named = (calls.residuals[row] ?? []).map((seconds, slot) => [measurements[calls.measured[row]?.[slot] ?? slot], seconds]);
    return named.filter(([name, seconds]) => name !== undefined && seconds !== null);
  }

  residualText(seconds) {
    const [factor, unit] = timeUnit(this.typical || Math.abs(seconds) || 1e-3);
    return `${seconds < 0 ? "−" : "+"}${Math.abs(factor * seconds).toFixed(2)} ${unit}`;
  }

  showResiduals(row) {
    const [own, rejected] = [this.residuals(row), this.columns.get("rejected")?.[row]?.split(";") ?? []];
    const lines = fillTable("residuals", own.map(([name, seconds]) => [name + (rejected.includes(name) ? " (rejected)" : ""), this.residualText(seconds), ""]));
    lines.forEach((line, at) => {
      const share = Math.min(Math.abs(own[at][1]) / (BAR_RANGE * this.typical), 1) || 0;
      Object.assign(element("i", "", line.lastChild), { className: share < 1 ? "bar" : "bar full" }).style.width = `${100 * share}%`;
    });
    byId("fit").hidden = !own.length;
    const usual = this.typical ? ` This run's median is ${this.residualText(this.typical).slice(1)}; a red bar is over ${BAR_RANGE} times that.` : "";
    byId("fit-note").textContent = `How much later each heard the sound than this fix implies.${usual}`;
  }
}
