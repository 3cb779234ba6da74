// Tracks: a path in a band that its 95% ellipses sweep, and a head where it is now.

const MOST_BAND_STEPS = 5000; // in view; more would make playback stutter
const SPOT_PIXELS = 3; // marks closer than this look like one
const BAND_CORNERS = 16;

/** Returns the row at the head of each track that has not ended. */
function drawTracks(page) {
  const { view, filters, times } = page;
  const { x, y, major, time, track } = page.calls;
  const rowsOf = new Map();
  for (const row of page.shown.filter((row) => track[row] >= 0 && x[row] !== null)) {
    if (!rowsOf.has(track[row])) rowsOf.set(track[row], []);
    rowsOf.get(track[row]).push(row);
  }
  const colour = (row) => (filters.scheme === "group" ? filters.colour(row) : "#666666");
  // A path keeps its ends, and each row whose place or ellipse can be told from the last one kept.
  const paths = [...rowsOf.values()].map((rows) => {
    const kept = [];
    for (const row of rows.filter((row) => !page.isRay(row) && page.review.kind[row] !== WRONG)) {
      const last = kept.at(-1);
      const change = Math.hypot(x[row] - x[last], y[row] - y[last], major[row] - major[last]);
      if (!kept.length || row === rows.at(-1) || change > SPOT_PIXELS * view.pixel) kept.push(row);
    }
    return kept;
  });
  page.fill("paths", paths.filter((rows) => rows.length), {
    xs: (rows) => rows.map((row) => x[row]),
    ys: (rows) => rows.map((row) => y[row]),
    color: (rows) => colour(rows[0]),
  });
  const steps = paths
    .flatMap((rows) => rows.map((row, index) => [rows[Math.max(index - 1, 0)], row]))
    .filter((step) => step.every((row) => hasOutline(page, row)) && step.some((row) => view.holds(x[row], y[row])));
  if (steps.length > MOST_BAND_STEPS) page.crowded = "Zoom in or filter to see the bands.";
  const bands = steps.length > MOST_BAND_STEPS ? [] : steps.map((step) => ({ row: step[1], corners: hull(page.calls, step) }));
  page.fill("bands", bands, {
    xs: (band) => band.corners.map((corner) => corner[0]),
    ys: (band) => band.corners.map((corner) => corner[1]),
    color: (band) => pale(colour(band.row)),
  });
  page.ends ??= new Map(page.order.filter((row) => time[row] !== null).map((row) => [track[row], time[row]]));
  const heads = [...rowsOf.values()].map((rows) => rows.at(-1));
  const live = heads.filter((row) => times.now === null || page.ends.get(track[row]) >= times.now);
  page.fill("heads", live.filter((row) => !page.isRay(row)), { x: (row) => x[row], y: (row) => y[row], fill_color: colour });
  return live;
}

/** The convex hull of some rows' ellipses: in each direction, the point of any that reaches farthest. */
function hull({ x, y, major, minor, turn }, rows) {
  return Array.from({ length: BAND_CORNERS }, (_, corner) => {
    const direction = (2 * Math.PI * corner) / BAND_CORNERS;
    const points = rows.map((row) => {
      const angle = radians(turn[row]);
      const phase = Math.atan2(minor[row] * Math.sin(direction - angle), major[row] * Math.cos(direction - angle));
      const [along, across] = [major[row] * Math.cos(phase), minor[row] * Math.sin(phase)];
      const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
      return [x[row] + along * cos - across * sin, y[row] + along * sin + across * cos];
    });
    const reach = ([east, north]) => east * Math.cos(direction) + north * Math.sin(direction);
    return points.reduce((best, point) => (reach(point) > reach(best) ? point : best));
  });
}
