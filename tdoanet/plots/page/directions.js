// Bare directions. Each is a ray from the middle of its sensors to a compass round them, where its row's x and y lie.

const MOST_COMPASSES = 4; // With more groups of sensors, only the chosen row's is drawn.
const COMPASS_STEP = 30; // degrees
const RAY_STEP = 0.25; // degrees within which rays of one colour are drawn as one

function rayOf({ x, y, centreX, centreY }, row) {
  const [across, up] = [x[row] - centreX[row], y[row] - centreY[row]];
  return { x: centreX[row], y: centreY[row], radius: Math.hypot(across, up), angle: Math.atan2(up, across) };
}

/** How far a point is from a row's ray. All rays meet in the middle, so the inner quarter does not count. */
function distanceToRay({ x, y, centreX, centreY }, row, east, north) {
  const [across, up] = [x[row] - centreX[row], y[row] - centreY[row]];
  const share = Math.min(Math.max(((east - centreX[row]) * across + (north - centreY[row]) * up) / (across ** 2 + up ** 2), 0.25), 1);
  return Math.hypot(centreX[row] + share * across - east, centreY[row] + share * up - north);
}

/** The rays of `heads` are bold. */
function drawDirections(page, heads) {
  const { calls, filters } = page;
  const { x, y, otherX, otherY, centreX, centreY, spread } = calls;
  const [distinct, compasses] = [new Map(), new Map()];
  for (const row of page.shown.filter((row) => page.isRay(row))) {
    const ray = rayOf(calls, row);
    const centre = `${ray.x} ${ray.y}`;
    distinct.set(`${centre} ${Math.round(ray.angle / radians(RAY_STEP))} ${filters.colour(row)} ${calls.status[row]}`, row);
    compasses.set(centre, ray);
  }
  const own = page.chosen !== null && page.isRay(page.chosen) && !page.isPosing ? [page.chosen] : [];
  const bold = new Set([...heads.filter((row) => page.isRay(row)), ...own]);
  const rows = [...new Set([...thin([...distinct.values()], MOST_OUTLINES), ...bold])];
  const color = (row) => (own.includes(row) ? "#000000" : filters.colour(row));
  const from = { x0: (row) => centreX[row], y0: (row) => centreY[row], color };
  page.fill("rays", rows, {
    ...from,
    x1: (row) => x[row],
    y1: (row) => y[row],
    line_width: (row) => (bold.has(row) ? 3 : 1),
    line_dash: (row) => (page.statuses[calls.status[row]].shape === "ray" ? "solid" : "dashed"),
  });
  page.fill("mirrors", rows.filter((row) => otherX[row] !== null), { ...from, x1: (row) => otherX[row], y1: (row) => otherY[row] });
  const edge = (side) => (row) => rayOf(calls, row).angle + side * radians(Math.min(spread[row], 179.9));
  page.fill("wedges", rows.filter((row) => spread[row] !== null && (page.hasOutlines || own.includes(row))), {
    x: from.x0,
    y: from.y0,
    radius: (row) => rayOf(calls, row).radius,
    start_angle: edge(-1),
    end_angle: edge(1),
    color,
    fill_alpha: (row) => (own.includes(row) ? 0.2 : Math.max(0.02, 0.25 / Math.sqrt(rows.length))),
  });

  const rings = compasses.size > MOST_COMPASSES ? own.map((row) => rayOf(calls, row)) : [...compasses.values()];
  page.fill("compasses", rings, { x: (ring) => ring.x, y: (ring) => ring.y, radius: (ring) => ring.radius });
  const turns = Array.from({ length: 360 / COMPASS_STEP }, (_, index) => index * COMPASS_STEP);
  const points = rings.filter(({ radius }) => radius > 60 * page.view.pixel).flatMap((ring) => turns.map((turn) => ({ ...ring, turn })));
  const out = (axis, along, pixels) => (point) => point[axis] + (point.radius + pixels * page.view.pixel) * along(radians(point.turn));
  page.fill("notches", points, { x0: out("x", Math.cos, 0), y0: out("y", Math.sin, 0), x1: out("x", Math.cos, 5), y1: out("y", Math.sin, 5) });
  const name = ({ turn }) => (page.isMap ? ("ENWS"[turn / 90] ?? `${(450 - turn) % 360}°`) : `${turn}°`);
  page.fill("angles", points, { x: out("x", Math.cos, 20), y: out("y", Math.sin, 14), text: name });
}
