// Which rows are shown, and in what colours.

const SYMBOLS = { circle: "●", diamond: "◆", square: "■", plus: "✚", x: "✖", star: "★", ray: "╱" };

/** A list of tick boxes. Each counts its rows that pass all the other filters. */
class Facet {
  constructor(id, numberOf) {
    Object.assign(this, { id, numberOf, entries: [] });
  }

  add(name, symbol, colour) {
    const label = element("label", "", byId(this.id).querySelector(".list"));
    const box = Object.assign(element("input", "", label), { type: "checkbox", checked: true });
    const [key, , counter] = [element("b", symbol, label), element("span", name, label), element("small", "", label)];
    this.entries.push({ name, symbol, colour, box, key, counter, count: null, shade: null });
  }

  show(counts, isColoured) {
    this.entries.forEach((entry, number) => {
      const shade = isColoured ? entry.colour : "#000000";
      if (entry.count !== counts[number]) entry.counter.textContent = format((entry.count = counts[number]));
      if (entry.shade !== shade) entry.key.style.color = entry.shade = shade;
    });
  }
}

class Filters {
  constructor(page, kept) {
    const { calls } = (this.page = page);
    this.groups = new Facet("groups", (row) => calls.group[row]);
    this.statuses = new Facet("statuses", (row) => calls.status[row]);
    this.reviews = new Facet("reviews", (row) => page.review.kind[row]);
    this.facets = [this.groups, this.statuses, this.reviews];
    for (const { name, colour } of page.groups) this.groups.add(name, "●", colour);
    for (const { name, shape, colour } of page.statuses) this.statuses.add(name, SYMBOLS[shape], colour);
    for (const [name, symbol] of REVIEWS) this.reviews.add(name, symbol);
    byId("groups").querySelector("legend").textContent = page.label ?? "label";
    byId("filters").hidden = !page.order.length;
    byId("audible").parentNode.hidden = !Object.keys(page.excerpts).length;
    byId("colour").add(new Option(page.label ?? "label", "group"));
    byId("colour").add(new Option("status", "status", false, page.label === null));
    if (!byId("times").hidden) byId("colour").add(new Option("time"));

    for (const { id, entries } of this.facets) {
      const off = new Set(kept?.off[id]);
      for (const entry of entries) entry.box.checked = !off.has(entry.name);
    }
    if (kept) [byId("colour").value, byId("outlines").checked, byId("audible").checked] = kept.choices;
    byId("filters").addEventListener("input", ({ target }) => target.closest("#times") || this.changed());
    for (const id of ["all", "none"]) {
      byId(id).onclick = () => {
        for (const { box } of this.groups.entries) box.checked = id === "all";
        this.changed();
      };
    }
  }

  changed() {
    const { memory, times } = this.page;
    const off = this.facets.map(({ id, entries }) => [id, entries.filter(({ box }) => !box.checked).map(({ name }) => name)]);
    const choices = [byId("colour").value, byId("outlines").checked, byId("audible").checked];
    memory.keep("filters", { off: Object.fromEntries(off), choices, stretch: [times.from, times.to] });
    this.apply();
  }

  apply() {
    const { page, facets } = this;
    const { calls, times, excerpts } = page;
    const ticked = facets.map(({ entries }) => entries.map(({ box }) => box.checked));
    const [counts, onlyAudible] = [ticked.map((boxes) => boxes.map(() => 0)), byId("audible").checked];
    page.shown = page.order.filter((row) => {
      if (!times.holds(calls.time[row]) || (onlyAudible && !(row in excerpts))) return false;
      let failed = 0;
      for (let at = 0; at < facets.length; at++) failed += !ticked[at][facets[at].numberOf(row)];
      for (let at = 0; at < facets.length && failed < 2; at++) {
        const number = facets[at].numberOf(row);
        if (!failed || !ticked[at][number]) counts[at][number]++;
      }
      return !failed;
    });
    this.scheme = byId("colour").value;
    this.shareColours();
    facets.forEach((facet, at) => facet.show(counts[at], facet === { group: this.groups, status: this.statuses }[this.scheme]));
    byId("ramp").hidden = this.scheme !== "time";
    byId("groups").hidden = byId("colour").options[0].hidden = page.label === null && page.groups.length < 2;
    if (page.order.length) byId("count").textContent = `${format(page.shown.length)} of ${format(page.order.length)} rows`;
    if (page.chosen !== null && !page.shown.includes(page.chosen)) page.choose(null);
    else page.draw();
  }

  /** Colours repeat in a long list. A ticked label whose own is taken gets one that no ticked label has. */
  shareColours() {
    const { groups, palette } = this.page;
    const ticked = indices(groups).filter((number) => this.groups.entries[number].box.checked);
    const [owned, taken] = [new Set(ticked.map((number) => groups[number].colour)), new Set()];
    const free = palette.filter((colour) => !owned.has(colour));
    this.groups.entries.forEach((entry, number) => {
      const own = groups[number].colour;
      entry.colour = entry.box.checked && taken.has(own) ? (free.shift() ?? own) : own;
      if (entry.box.checked) taken.add(own);
    });
  }

  colour(row) {
    const { calls, times } = this.page;
    if (this.scheme === "group") return this.groups.entries[calls.group[row]].colour;
    return this.scheme === "status" ? this.page.statuses[calls.status[row]].colour : times.colour(calls.time[row]);
  }
}
