// The layers of positions, ellipses and sensors.

const MOST_MARKS = 1500; // more are drawn as one image, which pans as fast for any number
const PAN_PIXELS = 150; // drawn beyond each edge, for the start of a pan
const MOST_OUTLINES = 1000; // in view; more ellipses, rays or alternatives would hide the map
const MOST_NAMES = 60; // of sensors in view
// The pixels of each shape in that image, by their steps from its middle.
const STAMPS = {
  circle: (across, up) => Math.hypot(across, up) < 2.5,
  diamond: (across, up) => across + up === 3,
  x: (across, up) => across === up,
  plus: (across, up) => !across || !up,
  square: (across, up) => Math.max(across, up) === 2,
};

function drawMarks(page) {
  const { view, calls, chosen, review } = page;
  const { x, y, major, minor, turn, otherX, otherY, status, track } = calls;
  const [colour, at] = [(row) => page.filters.colour(row), { x: (row) => x[row], y: (row) => y[row] }];
  const shape = (row) => page.statuses[status[row]].shape;

  const around = page.shown.filter((row) => view.holds(x[row], y[row], PAN_PIXELS * view.pixel));
  const near = around.filter((row) => !page.isRay(row));
  const isCrowd = near.length > MOST_MARKS;
  const size = track || isCrowd ? 5 : near.length > 300 ? 7 : 9;
  drawCrowd(page, isCrowd ? near : []);
  page.fill("points", isCrowd ? [] : near, {
    ...at,
    color: colour,
    marker: shape,
    size: (row) => (shape(row) === "circle" ? size : 1.3 * size),
    line_width: (row) => (shape(row) === "x" ? 2.5 : 0),
  });
  const reviewed = around.filter((row) => (page.isPosing ? review.kind[row] === WRONG : review.kind[row]));
  page.fill("reviews", reviewed, { ...at, text: (row) => REVIEWS[review.kind[row]][1] });
  const others = page.shown.filter((row) => view.holds(otherX[row], otherY[row]) && !page.isRay(row));
  page.fill("alternatives", thin(others, MOST_OUTLINES), { x: (row) => otherX[row], y: (row) => otherY[row], line_color: colour });

  const isSeen = (row) => view.holds(x[row], y[row]) && 2 * major[row] > size * view.pixel && !(track?.[row] >= 0);
  const outlined = near.filter((row) => hasOutline(page, row) && isSeen(row));
  const ellipses = outlined.length > MOST_OUTLINES ? [] : outlined;
  if (ellipses !== outlined) page.crowded = `${format(outlined.length)} ellipses are in view: zoom in or filter to see them.`;
  const own = chosen === null || page.isPosing || x[chosen] === null ? [] : [chosen];
  page.fill("ellipses", [...ellipses, ...own.filter((row) => major[row] !== null)], {
    ...at,
    width: (row) => 2 * major[row],
    height: (row) => 2 * minor[row],
    angle: (row) => radians(turn[row]),
    line_color: (row) => (own.includes(row) ? "#000000" : colour(row)),
  });
  drawChosen(page, own.filter((row) => !page.isRay(row)));

  const { sensors } = page;
  const named = indices(sensors.name).filter((index) => view.holds(sensors.x[index], sensors.y[index]));
  page.fill("names", named.length > MOST_NAMES ? [] : named, {
    x: (index) => sensors.x[index],
    y: (index) => sensors.y[index],
    text: (index) => sensors.name[index],
  });
}

function hasOutline({ calls: { major }, view, hasOutlines }, row) {
  return hasOutlines && major[row] !== null && major[row] < view.size / 2;
}

/** A ring round the chosen row or sensor, and lines from a row to its other position and to its recorders. */
function drawChosen(page, rows) {
  const { calls, sensors, sensor } = page;
  const here = rows.map((row) => [calls.x[row], calls.y[row]]);
  const place = (index) => [sensors.x[index], sensors.y[index]];
  const ends = rows.flatMap((row) => [[calls.otherX[row], calls.otherY[row]], ...(page.excerpts[row]?.sensors ?? []).map(place)]);
  page.fill("chosen", sensor === null || page.isPosing ? here : [place(sensor)], { x: ([x]) => x, y: ([, y]) => y });
  page.fill("links", ends.filter(([x]) => x !== null), { xs: ([x]) => [here[0][0], x], ys: ([, y]) => [here[0][1], y] });
}

function drawCrowd(page, rows) {
  const [{ x, y, status }, { view }, margin] = [page.calls, page, PAN_PIXELS + 4];
  const [width, height] = view.sides.map((side) => (rows.length ? Math.ceil(side) + 2 * margin : 1));
  const [left, bottom] = [view.left - margin * view.pixel, view.bottom - margin * view.pixel];
  const layer = page.layer("crowd");
  const image = new layer.data.image[0].constructor(width * height, [height, width]);
  const steps = [-3, -2, -1, 0, 1, 2, 3];
  const stamps = page.statuses.map(({ shape }) =>
    steps.flatMap((up) => steps.filter((across) => STAMPS[shape]?.(Math.abs(across), Math.abs(up))).map((across) => up * width + across)),
  );
  const packed = new Map();
  for (const row of rows) {
    const colour = page.filters.colour(row);
    if (!packed.has(colour)) packed.set(colour, new Uint32Array(Uint8Array.of(...channels(colour), 255).buffer)[0]);
    const middle = Math.floor((y[row] - bottom) / view.pixel) * width + Math.floor((x[row] - left) / view.pixel);
    const value = packed.get(colour);
    for (const offset of stamps[status[row]]) image[middle + offset] = value;
  }
  layer.data = { image: [image], x: [left], y: [bottom], dw: [width * view.pixel], dh: [height * view.pixel] };
}

function drawSensors(page) {
  const { name, x, y, survey, radius } = page.sensors;
  const placed = indices(name).filter((index) => x[index] !== null);
  const at = { x: (index) => x[index], y: (index) => y[index] };
  page.fill("sensors", placed, at);
  if (radius) page.fill("circles", placed.filter((index) => radius[index]), { ...at, radius: (index) => radius[index] });
  if (!survey) return;
  const moved = placed.filter((index) => survey[0][index] !== null);
  const from = { x: (index) => survey[0][index], y: (index) => survey[1][index] };
  page.fill("survey", moved, from);
  page.fill("moves", moved, { x0: from.x, y0: from.y, x1: at.x, y1: at.y });
}
