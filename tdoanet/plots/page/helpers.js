// Small tools of the other files. Users' text is only ever set as textContent.

const byId = (id) => document.getElementById(id);
const format = (count) => count.toLocaleString("en");
const thin = (items, most) => items.filter((_, index) => index % Math.ceil(items.length / most) === 0);
const indices = (items) => items.map((_, index) => index);
const radians = (degrees) => (degrees * Math.PI) / 180;
const figures = (value, count) => value.toLocaleString("en", { maximumSignificantDigits: count });
const channels = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
const pale = (colour) => `rgb(${channels(colour).map((level) => Math.round(0.22 * level + 0.78 * 255))})`;

function element(tag, text, parent) {
  const made = parent.appendChild(document.createElement(tag));
  made.textContent = text;
  return made;
}

/** Fill a table with lines of cells, of which the first is a heading. A line with nothing after that is left out. */
function fillTable(id, lines) {
  const kept = lines.filter(([, ...cells]) => cells.some((cell) => cell ?? false));
  byId(id).replaceChildren();
  byId(id).hidden = !kept.length;
  return kept.map(([heading, ...cells]) => {
    const line = element("tr", "", byId(id));
    element("th", heading, line);
    for (const cell of cells) element("td", cell ?? "", line);
    return line;
  });
}

/** The first of 1, 2, 5, 10, 20 and so on that is no smaller. */
function roundStep(least) {
  const decade = 10 ** Math.floor(Math.log10(least));
  return decade * [1, 2, 5, 10].find((factor) => factor * decade >= least);
}

/** Round numbers from `low` to `high`, each with its text. */
function ticks(low, high, step) {
  const [first, places] = [Math.ceil(low / step), Math.min(Math.max(0, -Math.floor(Math.log10(step))), 12)];
  const values = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
  return values.map((value) => [value, value.toFixed(places)]);
}

/** The factor and the name of the unit that suits so many seconds. */
function timeUnit(seconds) {
  return [[1, "s"], [1e3, "ms"], [1e6, "µs"]].find(([factor]) => factor * seconds >= 0.1) ?? [1e9, "ns"];
}

function download(name, blob) {
  Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(blob) }).click();
}

function say(message) {
  byId("message").textContent = message;
}

/** What the browser keeps of one run's page. Each mark is an entry of its own, so two tabs do not undo each other. */
class Memory {
  constructor(digest) {
    this.prefix = `tdoanet ${digest} `;
  }

  entries() {
    try {
      const keys = Object.keys(localStorage).filter((key) => key.startsWith(this.prefix));
      return Object.fromEntries(keys.map((key) => [key.slice(this.prefix.length), JSON.parse(localStorage[key])]));
    } catch {
      return {};
    }
  }

  /** Whether the browser took it. Null deletes the entry. */
  keep(name, value) {
    try {
      if (value === null) localStorage.removeItem(this.prefix + name);
      else localStorage.setItem(this.prefix + name, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }
}
