// Turns a drag on the heat map into the URL of that region, and outlines the region that the URL has.
// @ts-check
"use strict";

/** @typedef {{x: number, y: number}} Point  In the units of the SVG. */

/** @param {HTMLElement} surface */
function follow(surface) {
  /** @type {(name: string) => number} */
  const data = (name) => Number(surface.dataset[name]);
  const across = [data("left"), data("right")];
  const up = [data("bottom"), data("top")];
  const times = [data("since"), data("until")];
  // The latency axis counts doublings of a nanosecond.
  const doublings = [data("lowest"), data("highest")];
  /** @type {(value: number, from: number[], to: number[]) => number} */
  const scale = (value, [a, b], [c, d]) => c + (d - c) * Math.min(1, Math.max(0, (value - a) / (b - a)));

  const box = surface.appendChild(document.createElement("div"));
  /** @type {(a: Point, b: Point) => void} */
  const outline = (a, b) => {
    const width = data("width");
    const height = width * surface.clientHeight / surface.clientWidth;
    box.className = "selection";
    box.style.left = `${100 * Math.min(a.x, b.x) / width}%`;
    box.style.top = `${100 * Math.min(a.y, b.y) / height}%`;
    box.style.width = `${100 * Math.abs(a.x - b.x) / width}%`;
    box.style.height = `${100 * Math.abs(a.y - b.y) / height}%`;
  };

  const url = new URL(location.href);
  if (url.searchParams.has("from") && url.searchParams.has("to")) {
    /** @type {(time: string, latency: string, edge: number) => Point} */
    const corner = (time, latency, edge) => ({
      x: scale(Number(url.searchParams.get(time)), times, across),
      y: scale(Math.log2(Number(url.searchParams.get(latency) ?? edge)), doublings, up),
    });
    outline(corner("from", "min", 0), corner("to", "max", Infinity));
  }

  /** @type {(event: PointerEvent) => Point} */
  const pointOf = (event) => {
    const area = surface.getBoundingClientRect();
    const zoom = data("width") / area.width;
    return { x: (event.clientX - area.left) * zoom, y: (event.clientY - area.top) * zoom };
  };
  /** @type {Point | null} */
  let start = null;
  surface.addEventListener("pointerdown", (event) => {
    start = event.button === 0 ? pointOf(event) : null;
    surface.setPointerCapture(event.pointerId);
  });
  surface.addEventListener("pointermove", (event) => start && outline(start, pointOf(event)));
  surface.addEventListener("pointerup", (event) => {
    const [first, last] = [start, pointOf(event)];
    start = null;
    if (!first || Math.abs(first.x - last.x) < 3) return;
    const [from, to] = [first.x, last.x].sort((a, b) => a - b).map((x) => scale(x, across, times));
    const [low, high] = [first.y, last.y].sort((a, b) => b - a).map((y) => scale(y, up, doublings));
    url.searchParams.set("from", from.toFixed());
    url.searchParams.set("to", to.toFixed());
    // A drag that is level takes every latency, and one that reaches an edge takes all beyond it.
    const isLevel = Math.abs(first.y - last.y) < 6;
    for (const [name, doubling, edge] of [["min", low, doublings[0]], ["max", high, doublings[1]]]) {
      if (isLevel || doubling === edge) url.searchParams.delete(String(name));
      else url.searchParams.set(String(name), (2 ** Number(doubling)).toFixed());
    }
    url.hash = "heat-map";
    location.assign(url);
  });
}

document.querySelectorAll(".heat-map .surface").forEach((it) => it instanceof HTMLElement && follow(it));
