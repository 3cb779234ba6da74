// The stretch of time that is shown, and the playhead within it. Times are in the table's own unit.

const PLAYBACK_SECONDS = [10, 60];
const TIME_COLOURS = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#e3cf1c"];
const DAY = 86400;

class Times {
  constructor(page, kept) {
    const timed = page.order.filter((row) => page.calls.time[row] !== null);
    [this.first, this.last] = timed.length ? [timed[0], timed.at(-1)].map((row) => page.calls.time[row]) : [0, 0];
    Object.assign(this, page.clock, { page, frame: null });
    this.places = Math.min(Math.max(0, Math.ceil(Math.log10(1000 / (this.last - this.first || 10)))), this.zone === null ? 9 : 3);
    byId("times").hidden = this.first === this.last;
    byId("times").querySelector("legend").textContent = `time${this.suffix() && ` (${this.suffix().trim()})`}`;
    byId("ramp").style.background = `linear-gradient(to right, ${TIME_COLOURS})`;
    this.addStretch();
    this.addPlayback();
    this.set(...(kept ?? [this.first, this.last]));
  }

  suffix() {
    return ` ${this.zone ?? this.unit}`.trimEnd();
  }

  text(time) {
    if (this.zone === null) return time.toFixed(this.places);
    const [date, clock] = new Date(time * 1000).toISOString().split("T");
    return `${date === "1970-01-01" ? "" : date} ${clock.slice(0, this.places ? 9 + this.places : 8)}`.trim(); // or a bare time of day
  }

  /** NaN unless it is a number or, for a clock, a date, a time, or both. A bare time is on the day of `near`. */
  parse(text, near) {
    if (this.zone === null) return Number(text.replace(",", "."));
    const [found, year, month, day, hours, minutes, seconds] =
      text.match(/^(?:(\d{4})[-/.](\d\d?)[-/.](\d\d?))?[T ]*(?:(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d*)?))?)?$/i) ?? [];
    if (!found || month > 12 || day > 31 || hours > 24) return NaN;
    const date = year ? Date.UTC(year, month - 1, day) / 1000 : DAY * Math.floor(near / DAY);
    return date + 3600 * (hours ?? 0) + 60 * (minutes ?? 0) + Number(seconds?.replace(",", ".") ?? 0);
  }

  holds(time) {
    return time === null ? this.isWhole() : this.from <= time && time <= (this.now ?? this.to);
  }

  isWhole() {
    return this.from <= this.first && this.to >= this.last && this.now === null;
  }

  colour(time) {
    if (time === null) return "#999999";
    return TIME_COLOURS[Math.round(((time - this.from) / (this.to - this.from) || 0) * (TIME_COLOURS.length - 1))];
  }

  set(from, to) {
    Object.assign(this, { from, to });
    for (const end of ["from", "to"]) {
      byId(end).value = (this[end] - this.first) / (this.last - this.first);
      byId(`${end}-text`).value = this.text(this[end]);
    }
    byId("time-problem").textContent = "";
    this.pause();
    this.seek(null);
  }

  addStretch() {
    const change = (from, to) => {
      this.set(from, to);
      this.page.filters.changed();
    };
    for (const [end, edge] of [["from", this.first], ["to", this.last]]) {
      const move = (time) => (end === "from" ? change(time, Math.max(time, this.to)) : change(Math.min(time, this.from), time));
      byId(end).oninput = ({ target: { valueAsNumber: share } }) => move(share < 1 ? this.first + share * (this.last - this.first) : this.last);
      byId(`${end}-text`).onchange = ({ target: { value } }) => {
        const time = value.trim() ? this.parse(value.trim(), this[end]) : edge;
        if (Number.isFinite(time)) move(time);
        else byId("time-problem").textContent = `“${value}” is not a time. Type one like ${this.text(edge)}.`;
      };
    }
    byId("whole").onclick = () => change(this.first, this.last);
  }

  /** Move the playhead. Null puts it away, which shows the whole stretch. */
  seek(now) {
    this.now = now === null || now >= this.to ? null : now;
    byId("playhead").value = this.now === null ? 1 : (this.now - this.from) / (this.to - this.from);
    byId("now").value = this.now === null ? "" : this.text(this.now);
  }

  pause() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    byId("play").textContent = "Play back";
  }

  addPlayback() {
    for (const seconds of PLAYBACK_SECONDS) byId("pace").add(new Option(`all in ${seconds} s`, seconds));
    const isShort = (this.last - this.first) * this.seconds <= PLAYBACK_SECONDS.at(-1);
    byId("pace").add(new Option("in real time", "", false, isShort && (this.last - this.first) * this.seconds > 1));
    byId("playhead").oninput = ({ target: { valueAsNumber: share } }) => {
      this.seek(share < 1 ? this.from + share * (this.to - this.from) : null);
      this.page.filters.apply();
    };
    byId("play").onclick = () => {
      if (this.frame !== null) return this.pause();
      let before = performance.now();
      const step = () => {
        const [now, pace] = [performance.now(), byId("pace").value];
        this.seek((this.now ?? this.from) + ((now - before) / 1000) * (pace ? (this.to - this.from) / pace : 1 / this.seconds));
        before = now;
        this.page.filters.apply();
        if (this.now === null) this.pause();
        else this.frame = requestAnimationFrame(step);
      };
      byId("play").textContent = "Pause";
      step();
    };
  }
}
