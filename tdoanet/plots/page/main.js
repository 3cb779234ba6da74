// The page: its rows, which of them is chosen, and what the pointer and the keys do.

const PICK_PIXELS = 14;

class Page {
  constructor(contents) {
    Object.assign(this, contents, { chosen: null, sensor: null, shown: [], isPosing: false });
    const { time } = this.calls;
    this.order = indices(time).sort((a, b) => (time[a] ?? Infinity) - (time[b] ?? Infinity) || a - b);
    this.memory = new Memory(this.digest);
  }

  async start() {
    document.title = byId("title").textContent = byId("picture-title").value = this.title;
    for (const note of this.notes) element("p", note, byId("notes"));
    this.plot = (await Bokeh.embed.embed_item(this.figure, "map")).roots[0].model;
    const kept = this.memory.entries();
    this.review = new Review(this, kept);
    this.times = new Times(this, kept.filters?.stretch);
    this.filters = new Filters(this, kept.filters);
    this.details = new Details(this);
    this.sound = new Sound(this);
    this.view = new View(this);
    this.addControls();
    drawSensors(this);
    this.details.showOverview();
    this.filters.apply();
    document.body.dataset.ready = "true";
  }

  layer(name) {
    return this.plot.document.get_model_by_name(name);
  }

  /** Give the layer `name` a mark for each item. `columns` maps each of its columns to a function of the item. */
  fill(name, items, columns) {
    const layer = this.layer(name);
    if (!items.length && !layer.get_length()) return;
    layer.data = Object.fromEntries(Object.entries(columns).map(([column, value]) => [column, items.map((item) => value(item))]));
  }

  isRay(row) {
    return this.calls.centreX[row] !== null;
  }

  draw() {
    [this.crowded, this.hasOutlines] = ["", byId("outlines").checked];
    this.view.update();
    drawMarks(this);
    drawDirections(this, this.calls.track ? drawTracks(this) : []);
    byId("hint").textContent = this.crowded;
  }

  addControls() {
    const [menu, { view }] = [byId("sensor"), this];
    this.sensors.name.forEach((name, index) => menu.add(new Option(name, index)));
    menu.onchange = () => this.chooseSensor(menu.value ? Number(menu.value) : null);
    byId("previous").onclick = () => this.step(-1);
    byId("next").onclick = () => this.step(1);
    byId("previous").hidden = byId("next").hidden = byId("save-table").hidden = !this.order.length;
    byId("save-picture").onclick = () => savePicture(this);
    const count = this.sensors.name.length;
    const stepSensor = (by) => this.chooseSensor(((this.sensor === null ? Math.min(by, 0) : this.sensor + by) + count) % count);
    const keys = {
      arrowleft: () => this.step(-1),
      arrowright: () => this.step(1),
      "shift arrowleft": () => view.move(-1, 0, 1),
      "shift arrowright": () => view.move(1, 0, 1),
      "shift arrowup": () => view.move(0, 1, 1),
      "shift arrowdown": () => view.move(0, -1, 1),
      "+": () => view.move(0, 0, 1.5),
      "=": () => view.move(0, 0, 1.5),
      "-": () => view.move(0, 0, 1 / 1.5),
      0: () => Bokeh.index.get_one(this.plot).reset(),
      s: () => stepSensor(1),
      "shift s": () => stepSensor(-1),
      r: () => this.review.mark(RIGHT),
      w: () => this.review.mark(WRONG),
      u: () => this.review.mark(UNMARKED),
      l: () => [byId("relabel").focus(), byId("relabel").select()],
      escape: () => this.choose(null),
    };
    document.addEventListener("keydown", (event) => {
      const [key, { target }] = [event.key.toLowerCase(), event];
      const isOwn = target.matches("input[type=text], select") || (key.startsWith("arrow") && target.matches("input[type=range], audio"));
      if (isOwn && key === "escape") target.blur();
      const action = keys[event.shiftKey && `shift ${key}`] ?? keys[key];
      if (isOwn || !action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    });
  }

  step(by) {
    const place = this.shown.indexOf(this.chosen);
    if (this.shown.length) this.choose(this.shown.at((place < 0 ? Math.min(by, 0) : place + by) % this.shown.length), true);
  }

  choose(row, reveal = false) {
    [this.chosen, this.sensor, byId("sensor").value] = [row, null, ""];
    if (reveal) this.view.reveal(this.calls.x[row], this.calls.y[row]);
    if (row === null) this.details.showOverview();
    else this.details.showRow(row);
    this.sound.show(row);
    this.draw();
  }

  chooseSensor(sensor) {
    this.choose(null);
    if (sensor === null) return;
    byId("sensor").value = this.sensor = sensor;
    this.view.reveal(this.sensors.x[sensor], this.sensors.y[sensor]);
    this.details.showSensor(sensor);
    this.draw();
  }

  /** The row or the sensor whose mark is nearest to a point, if any is within reach. */
  nearest(east, north) {
    let [best, least] = [{}, PICK_PIXELS * this.view.pixel];
    const consider = (kind, index, distance) => distance <= least && ([best, least] = [{ [kind]: index }, distance]);
    const from = (xs, ys, index) => (xs[index] === null || Math.abs(xs[index] - east) > least ? Infinity : Math.hypot(xs[index] - east, ys[index] - north));
    const { calls, sensors } = this;
    for (const row of this.shown) {
      consider("row", row, from(calls.otherX, calls.otherY, row));
      consider("row", row, this.isRay(row) ? distanceToRay(calls, row, east, north) : from(calls.x, calls.y, row));
    }
    // A sensor wins over the rays that cross it.
    const bias = best.row !== undefined && this.isRay(best.row) ? (PICK_PIXELS * this.view.pixel) / 2 : 0;
    least += bias;
    sensors.name.forEach((_, sensor) => from(sensors.x, sensors.y, sensor) < least && consider("sensor", sensor, from(sensors.x, sensors.y, sensor)));
    return best;
  }

  hover(east, north) {
    const { row, sensor } = this.nearest(east, north);
    byId("hint").textContent = row === undefined ? (this.sensors.name[sensor] ?? this.crowded) : this.details.describe(row);
  }

  tap(east, north) {
    document.activeElement.blur();
    const { row, sensor } = this.nearest(east, north);
    if (sensor !== undefined) this.chooseSensor(sensor);
    if (row === undefined) return;
    // An animal often calls from one perch, so each further click takes the next row on that spot.
    const { x, y } = this.calls;
    const isHere = (other) => x[other] !== null && Math.hypot(x[other] - x[row], y[other] - y[row]) <= SPOT_PIXELS * this.view.pixel;
    const here = this.shown.filter(isHere);
    this.choose(here.includes(this.chosen) ? here[(here.indexOf(this.chosen) + 1) % here.length] : row);
  }
}

async function openPage() {
  const packed = await fetch(`data:application/gzip;base64,${byId("contents").textContent}`);
  window.page = new Page(await new Response(packed.body.pipeThrough(new DecompressionStream("gzip"))).json());
  await page.start();
}

openPage();
