// The map as a picture for a report: with a title, a legend and its scale, and without the marks of choosing.

const LEGEND_WIDTH = 240;
const LINE_HEIGHT = 19;
const TITLE_HEIGHT = 52;
const PICTURE_SCALE = 2;

/** Each line's symbol, its colour and its text. */
function legendLines(page) {
  const { filters, times, sensors } = page;
  const used = ({ entries }) => entries.filter(({ box, count }) => box.checked && count);
  const listed = (facet) => used(facet).map(({ symbol, shade, name, count }) => [symbol, shade, `${name} (${format(count)})`]);
  const drawn = (name, ...line) => (Object.values(page.layer(name).data)[0].length ? [line] : []);
  const ramp = TIME_COLOURS.map((colour, at) => ["●", colour, times.text(times.from + ((times.to - times.from) * at) / (TIME_COLOURS.length - 1))]);
  return [
    ["▲", "#000000", "sensor"],
    ...(sensors.survey ? [["△", "#555555", "as surveyed"]] : []),
    ...listed(filters.statuses).filter(([symbol]) => symbol !== SYMBOLS.star), // those rows have no place
    ...drawn("alternatives", "◇", "#000000", "other position that fits"),
    ...drawn("mirrors", "┄", "#000000", "other direction that fits"),
    ...drawn("ellipses", "⬭", "#000000", "95% ellipse"),
    ...drawn("circles", "○", "#000000", "95% circle"),
    ...drawn("bands", "▬", "#bbbbbb", "95% band"),
    ...drawn("wedges", "◀", "#bbbbbb", "95% interval"),
    ...drawn("reviews", REVIEWS[WRONG][1], "#000000", "marked wrong"),
    ...(filters.scheme === "group" ? [["", "", page.label ?? "label"], ...listed(filters.groups)] : []),
    ...(filters.scheme === "time" ? [["", "", byId("times").querySelector("legend").textContent], ...ramp] : []),
  ];
}

async function savePicture(page) {
  const [view, { times }] = [Bokeh.index.get_one(page.plot), page];
  page.isPosing = true;
  page.draw();
  // Bokeh's `ready` promise never settles once it has dropped a throttled paint, so the paint is made here.
  view.repaint();
  await new Promise(requestAnimationFrame);
  // Bokeh paints at the screen's density, which is too coarse for print.
  const density = Object.getOwnPropertyDescriptor(window, "devicePixelRatio");
  Object.defineProperty(window, "devicePixelRatio", { value: PICTURE_SCALE, configurable: true });
  const [map, lines] = [view.export("png", true).canvas, legendLines(page)];
  Object.defineProperty(window, "devicePixelRatio", density);
  page.isPosing = false;
  page.draw();

  const { width, height } = view.bbox;
  const most = Math.floor(height / LINE_HEIGHT) - 1;
  if (lines.length > most) lines.splice(most - 1, Infinity, ["", "", `and ${format(lines.length - most + 1)} more`]);
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [width + LEGEND_WIDTH, height + TITLE_HEIGHT + LINE_HEIGHT].map((side) => PICTURE_SCALE * side);
  const context = canvas.getContext("2d");
  const write = (text, x, y, colour = "#1a1a1a", font = "13px") => {
    Object.assign(context, { fillStyle: colour, font: `${font} system-ui, sans-serif` });
    context.fillText(text, x, y, width + LEGEND_WIDTH - x - 6);
  };
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.scale(PICTURE_SCALE, PICTURE_SCALE);
  context.drawImage(map, 0, TITLE_HEIGHT, width, height);
  const stretch = byId("times").hidden ? "" : `, from ${times.text(times.from)} to ${times.text(times.now ?? times.to)}${times.suffix()}`;
  write(byId("picture-title").value, 12, 24, "#1a1a1a", "bold 17px");
  write(byId("count").textContent + stretch, 12, 43, "#555555");
  write(byId("credit").textContent, 12, height + TITLE_HEIGHT + 12, "#555555", "11px");
  lines.forEach(([symbol, colour, text], at) => {
    const y = TITLE_HEIGHT + LINE_HEIGHT * (at + 1);
    write(symbol, width + 4, y, colour, "15px");
    write(text, width + (symbol ? 26 : 4), y, "#1a1a1a", symbol ? "13px" : "bold 13px");
  });
  try {
    canvas.toBlob((blob) => download(`${page.title}.png`, blob));
  } catch {
    say("The background's provider does not let its tiles be saved. Choose another background, or none.");
  }
}
