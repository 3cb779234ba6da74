// The chosen row's spectrograms, which zoom in time, and its sound.

const STRIP_HEIGHT = 58;
const MOST_ZOOM = 24;

class Sound {
  constructor(page) {
    this.page = page;
    const [audio, window] = [byId("audio"), byId("window")];
    const point = (share) => (byId("cursor").style.left = `${100 * share}%`);
    const follow = () => {
      point(audio.currentTime / audio.duration);
      if (!audio.paused) requestAnimationFrame(follow);
    };
    const across = ({ clientX }) => clientX - window.getBoundingClientRect().left;
    audio.onplaying = follow;
    window.onpointermove = (event) => {
      if (event.buttons && event.pointerType === "mouse") window.scrollLeft -= event.movementX;
      point((across(event) + window.scrollLeft) / byId("strips").clientWidth);
    };
    window.addEventListener("wheel", (event) => {
      if (Math.abs(event.deltaY) <= Math.abs(event.deltaX) || (this.zoom === 1 && event.deltaY > 0)) return;
      event.preventDefault();
      this.zoomBy(event.deltaY < 0 ? 1.25 : 0.8, across(event));
    });
    byId("closer").onclick = () => this.zoomBy(2);
    byId("farther").onclick = () => this.zoomBy(0.5);
    byId("take").onchange = () => this.load(true);
  }

  show(row) {
    const { excerpts, details, sensors } = this.page;
    const excerpt = (this.excerpt = excerpts[row]);
    byId("audio").pause();
    byId("excerpt").hidden = !excerpt;
    byId("silent").hidden = Boolean(excerpt) || row === null || byId("audible").parentNode.hidden;
    if (!excerpt) return;
    const residuals = new Map(details.residuals(row));
    byId("spectrograms").src = `data:image/jpeg;base64,${excerpt.picture}`;
    byId("strips").style.height = byId("recorders").style.height = `${STRIP_HEIGHT * excerpt.sensors.length}px`;
    byId("recorders").replaceChildren();
    excerpt.sensors.forEach((sensor, strip) => {
      const title = element("li", sensors.name[sensor] + excerpt.titles[strip], byId("recorders"));
      if (residuals.has(sensors.name[sensor])) element("span", `residual ${details.residualText(residuals.get(sensors.name[sensor]))}`, title);
    });
    byId("caption").textContent = excerpt.caption;
    this.zoom = 1;
    this.zoomBy(1);
    const take = Math.min(Math.max(byId("take").selectedIndex, 0), excerpt.sounds.length - 1);
    const names = [sensors.name[excerpt.sensors[0]], "all, lined up"];
    byId("take").replaceChildren(...excerpt.sounds.map((_, at) => new Option(names[at])));
    byId("take").selectedIndex = take;
    this.load(byId("autoplay").checked);
  }

  /** The moment that is `pixels` from the left stays there. The first zoom with none goes to the sharpest onset. */
  zoomBy(factor, pixels) {
    const [window, { seconds, onset }] = [byId("window"), this.excerpt];
    const [width, anchor] = [window.clientWidth, pixels ?? window.clientWidth / 2];
    const share = pixels === undefined && this.zoom === 1 ? onset / seconds : (window.scrollLeft + anchor) / (width * this.zoom);
    this.zoom = Math.min(Math.max(this.zoom * factor, 1), MOST_ZOOM);
    byId("strips").style.width = byId("ruler").style.width = `${100 * this.zoom}%`;
    window.scrollLeft = share * width * this.zoom - anchor;
    const step = roundStep((50 * seconds) / (width * this.zoom));
    byId("ruler").replaceChildren();
    for (const [time, text] of ticks(0, 1000 * seconds, 1000 * step)) {
      element("span", time ? text : "0 ms", byId("ruler")).style.left = `${time / seconds / 10}%`;
    }
    byId("strips").style.setProperty("--step", `${(100 * step) / seconds}%`);
  }

  load(play) {
    byId("audio").src = `data:audio/mpeg;base64,${this.excerpt.sounds[byId("take").selectedIndex]}`;
    // The promise is rejected when the next row is chosen before this one's sound has begun.
    if (play) byId("audio").play().catch(() => {});
  }
}
