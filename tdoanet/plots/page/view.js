// What part of the map is in view, and its axes, scale and background.

const SETTLE_MS = 120; // after the last pan or zoom, until the layers are filled for the new view
const TICK_PIXELS = 85;
const PLANE_METRES = 20000; // Farther than this from its middle, the metres of a Mercator map are not true.
const KEY_PAN = 0.2; // of the view

class View {
  constructor(page) {
    Object.assign(this, { page, ranges: [page.plot.x_range, page.plot.y_range], sides: null, isHome: true });
    const [menu, names] = [byId("background"), Object.keys(page.backgrounds)];
    for (const name of names) menu.add(new Option(`${name}, online`, name));
    menu.parentNode.hidden = !names.length;
    menu.value = "";
    menu.onchange = () => {
      for (const name of names) page.layer(name).visible = name === menu.value;
      byId("credit").textContent = page.backgrounds[menu.value] ?? "";
    };
  }

  changed() {
    clearTimeout(this.settling);
    this.settling = setTimeout(() => this.page.draw(), SETTLE_MS);
  }

  /** Give both axes one scale. When the frame changes size, a view that the user has moved keeps its own. */
  update() {
    const { width, height } = Bokeh.index.get_one(this.page.plot).frame.bbox;
    const [sides, { corners }] = [[width, height].map((side) => Math.max(side, 1)), this.page];
    let limits = this.limits();
    this.isHome = `${limits}` === `${corners}` || (this.isHome && `${limits}` === this.fitted);
    if (this.isHome) limits = corners;
    if (this.isHome || `${sides}` === `${this.sides}` || `${limits}` !== this.fitted) {
      this.pixel = Math.max(...limits.map(([start, end], axis) => (end - start) / sides[axis]));
    }
    this.sides = sides;
    this.centre(limits.map(([start, end]) => (start + end) / 2));
    this.drawAxes();
  }

  limits() {
    return this.ranges.map(({ start, end }) => [start, end]);
  }

  centre(middle) {
    this.ranges.forEach((range, axis) => {
      const half = (this.pixel * this.sides[axis]) / 2;
      const [start, end] = [middle[axis] - half, middle[axis] + half];
      if (Math.abs(start - range.start) + Math.abs(end - range.end) > this.pixel / 2) range.setv({ start, end });
    });
    [[this.left, this.right], [this.bottom, this.top]] = this.limits();
    [this.fitted, this.size] = [`${this.limits()}`, this.pixel * Math.min(...this.sides)];
  }

  holds(x, y, margin = 0) {
    return x !== null && x > this.left - margin && x < this.right + margin && y > this.bottom - margin && y < this.top + margin;
  }

  goTo(x, y) {
    this.isHome = false;
    this.centre([x, y]);
  }

  reveal(x, y) {
    if (x !== null && !this.holds(x, y, -this.size / 30)) this.goTo(x, y);
  }

  /** By steps across and up, and a factor of zoom. */
  move(across, up, zoom) {
    const step = KEY_PAN * this.size;
    this.pixel /= zoom;
    this.goTo((this.left + this.right) / 2 + across * step, (this.bottom + this.top) / 2 + up * step);
    this.page.draw();
  }

  drawAxes() {
    const { mercator, axes } = this.page;
    const inDegrees = mercator && Math.max(...this.limits().flat().map(Math.abs)) > PLANE_METRES;
    const angle = (metres, axis) => (metres / mercator.scale + mercator.origin[axis]) / mercator.radius;
    const toDegrees = (metres, axis) => (axis ? Math.atan(Math.sinh(angle(metres, 1))) : angle(metres, 0)) / radians(1);
    const toMetres = (degrees, axis) =>
      (mercator.radius * (axis ? Math.asinh(Math.tan(radians(degrees))) : radians(degrees)) - mercator.origin[axis]) * mercator.scale;
    const inHemisphere = ([degrees, text], axis) => {
      const turned = axis ? degrees : degrees - 360 * Math.round(degrees / 360);
      return [toMetres(degrees, axis), `${Math.abs(turned).toFixed(text.split(".")[1]?.length)}°${["EW", "NS"][axis][+(turned < 0)]}`];
    };
    this.limits().forEach((limits, axis) => {
      const [low, high] = inDegrees ? limits.map((end) => toDegrees(end, axis)) : limits;
      // They go on past the edges, for the length of a drag.
      const around = ticks(2 * low - high, 2 * high - low, roundStep(((high - low) * TICK_PIXELS) / this.sides[axis] || 1));
      const shown = inDegrees ? around.filter(([degrees]) => !axis || Math.abs(degrees) < 90).map((tick) => inHemisphere(tick, axis)) : around;
      const model = this.page.layer(["across", "up"][axis]);
      if (`${shown.map(([at]) => at)}` === `${model.ticker.ticks}`) return;
      model.ticker.ticks = shown.map(([at]) => at);
      model.setv({ major_label_overrides: new Map(shown), axis_label: inDegrees ? ["longitude", "latitude"][axis] : `${axes[axis]} (m)` });
    });
    const stretch = mercator ? mercator.scale * Math.cosh(angle((this.bottom + this.top) / 2, 1)) : 1;
    this.page.layer("scale").end = (this.right - this.left) / stretch;
  }
}
