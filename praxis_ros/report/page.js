"use strict";
// Draws what page.py embedded. Text reaches the page only through textContent and fillText.
const data = JSON.parse(document.getElementById("data").textContent);
const style = getComputedStyle(document.documentElement);
const colour = (name) => style.getPropertyValue(`--${name}`);
const whole = [0, Math.max(data.seconds, 0.1)];
const MARGIN = { left: 46, right: 8, top: 10, bottom: 18 };
const FEW_STOPS = 4; // more than this in view are only marks, and do not cross the chart
const FEW_DOTS = 40; // more than this are drawn small, behind the lines
let span = whole; // the stretch of time that the charts show
let cursor = data.cursor ?? data.pictures[data.pictures.length >> 1]?.[0] ?? 0;
let selecting = null; // where a drag began, s
const painters = [];

let requested = false;
function repaint() {
  if (requested) return;
  requested = true;
  requestAnimationFrame(() => {
    requested = false;
    painters.forEach((paint) => paint());
  });
}

function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.lineJoin = pen.lineCap = "round";
  return { pen, width, height };
}

// A null breaks the line.
function stroke(pen, points, name, width = 1, alpha = 1) {
  Object.assign(pen, { strokeStyle: colour(name), lineWidth: width, globalAlpha: alpha });
  pen.beginPath();
  points.forEach((point, index) => {
    if (!point) return;
    if (!points[index - 1]) pen.moveTo(point[0] - 0.01, point[1]);
    pen.lineTo(...point);
  });
  pen.stroke();
  pen.globalAlpha = 1;
}

function dot(pen, [x, y], name, radius) {
  pen.fillStyle = colour(name);
  pen.beginPath();
  pen.arc(x, y, radius, 0, 7);
  pen.fill();
}

function label(pen, text, x, y, align) {
  Object.assign(pen, { fillStyle: colour("faint"), textAlign: align });
  pen.fillText(text, x, y);
}

function roundSteps(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

const short = (value) => String(Number(value.toPrecision(6)));

function nearest(times, time) {
  let best = 0;
  times.forEach((t, index) => {
    if (Math.abs(t - time) < Math.abs(times[best] - time)) best = index;
  });
  return best;
}

function legend(figure, lines) {
  return lines.map((line) => {
    const entry = figure.querySelector("figcaption").appendChild(document.createElement("span"));
    entry.style.color = `var(--${line.colour})`;
    entry.textContent = line.name;
    return entry;
  });
}

function valueRange(chart, times) {
  let [low, high] = chart.from_zero ? [0, chart.limit ?? 0] : [Infinity, -Infinity];
  for (const line of chart.lines) {
    line.low.forEach((value, index) => {
      if (value === null || times[index] < span[0] || times[index] > span[1]) return;
      low = Math.min(low, value);
      high = Math.max(high, (line.high ?? line.low)[index]);
    });
  }
  if (low > high) return [0, 1];
  const near = chart.bounds.filter((v) => v > low - (high - low) / 4 && v < high + (high - low) / 4);
  [low, high] = [Math.min(low, ...near), Math.max(high, ...near)];
  const room = Math.max((high - low) * 0.08, Math.abs(high) * 1e-3) || 1;
  return [chart.from_zero && low === 0 ? 0 : low - room, high + room];
}

function timeChart(figure, chart) {
  const canvas = figure.querySelector("canvas");
  const { times, gap } = data.clocks[chart.clock];
  const entries = legend(figure, chart.lines);
  painters.push(() => {
    const { pen, width, height } = surface(canvas);
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const [low, high] = valueRange(chart, times);
    const x = (t) => MARGIN.left + ((t - span[0]) / (span[1] - span[0])) * (right - MARGIN.left);
    const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - MARGIN.top);
    const upright = (t, ...look) => stroke(pen, [[x(t), MARGIN.top], [x(t), bottom]], ...look);
    const level = (v, ...look) => stroke(pen, [[MARGIN.left, y(v)], [right, y(v)]], ...look);
    for (const value of roundSteps(low, high, 4)) {
      level(value, "grid");
      label(pen, short(value), MARGIN.left - 6, y(value) + 4, "right");
    }
    for (const t of roundSteps(...span, width / 60)) {
      if (x(t) < width - 16) label(pen, `${short(t)} s`, x(t), height - 3, "center");
    }
    pen.beginPath();
    pen.rect(MARGIN.left - 3, 0, right - MARGIN.left + 6, bottom + 3);
    pen.clip();
    const stops = data.stops.filter((t) => t >= span[0] && t <= span[1]);
    for (const t of stops) {
      stroke(pen, [[x(t), 1], [x(t), 5]], "bad", 1.5);
      if (stops.length <= FEW_STOPS) upright(t, "bad", 1, 0.5);
    }
    pen.setLineDash([4, 4]);
    [chart.limit, ...chart.bounds].forEach((v) => v !== null && v >= low && v <= high && level(v, "bad"));
    pen.setLineDash([]);
    const at = nearest(times, cursor);
    chart.lines.forEach((line, number) => {
      const points = line.low.flatMap((value, i) => {
        if (value === null) return [null];
        const ends = [value, ...(line.high ? [line.high[i]] : [])].map((v) => [x(times[i]), y(v)]);
        return times[i] - times[i - 1] > gap ? [null, ...ends] : ends;
      });
      if (line.dots) {
        const dots = points.filter((point) => point && point[0] >= MARGIN.left - 1 && point[0] <= right + 1);
        const many = dots.length > FEW_DOTS;
        pen.globalCompositeOperation = many && !chart.from_zero ? "destination-over" : "source-over";
        dots.forEach((point) => dot(pen, point, line.colour, many ? 1.3 : 2.5));
        pen.globalCompositeOperation = "source-over";
      } else stroke(pen, points, line.colour, 1.5);
      const value = (line.high ?? line.low)[at] ?? null;
      const text = value?.toFixed(Math.min(Math.max(2 - Math.floor(Math.log10(high - low)), 0), 9));
      entries[number].textContent = `${line.name} ${text ?? ""}`;
    });
    upright(cursor, "ink", 1, 0.35);
    if (selecting !== null) upright(selecting, "ink", 1, 0.35);
  });

  const timeAt = (event) => {
    const share = (event.offsetX - MARGIN.left) / (canvas.clientWidth - MARGIN.left - MARGIN.right);
    return span[0] + Math.min(Math.max(share, 0), 1) * (span[1] - span[0]);
  };
  const on = (name, act) => canvas.addEventListener(name, (event) => (act(event), repaint()));
  on("pointermove", (event) => (cursor = timeAt(event)));
  on("pointerdown", (event) => (selecting = timeAt(event)));
  on("pointerleave", () => (selecting = null));
  on("dblclick", () => (span = whole));
  on("pointerup", (event) => {
    const ends = [selecting ?? timeAt(event), timeAt(event)].sort((a, b) => a - b);
    if (ends[1] - ends[0] > Math.max((span[1] - span[0]) / 100, 0.2)) span = ends;
    selecting = null;
  });
}

function pictures(image) {
  const slider = document.getElementById("time");
  const times = data.pictures.map(([time]) => time);
  slider.max = times.length - 1;
  slider.addEventListener("input", () => ((cursor = times[slider.value]), repaint()));
  painters.push(() => {
    const index = nearest(times, cursor);
    if (image.dataset.index !== String(index)) image.src = data.pictures[index][1];
    slider.value = image.dataset.index = index;
    slider.nextElementSibling.textContent = `${times[index].toFixed(1)} s`;
  });
}

// An orthographic view, z up. A path's points are [time, x, y, z], or null at a break.
function space(canvas, { axes, unit, paths, boxes, steps }) {
  const view = { turn: -2.2, tilt: 0.45 };
  const keys = paths.map(({ name, colour }) => ({ name, colour: `c${colour}` }));
  if (boxes.length) keys.push({ name: boxes[0].name, colour: "c4" });
  if (steps.length) keys.push({ name: "over a limit", colour: "bad" });
  legend(canvas.parentElement, keys);
  const fitsBoxes = document.getElementById("whole");
  fitsBoxes?.addEventListener("change", repaint);
  const moved = [...paths.flatMap((path) => path.points).filter(Boolean), ...steps.flat()];
  const edgesOf = (corners, axis) =>
    corners.flatMap((corner, n) => (n >> axis & 1 ? [] : [[corner, corners[n | 1 << axis]]]));
  painters.push(() => {
    const { pen, width, height } = surface(canvas);
    const all = moved.map((point) => point.slice(1));
    if (fitsBoxes?.checked) all.push(...boxes.flatMap((box) => box.corners));
    const extreme = (pick) =>
      [0, 1, 2].map((axis) => all.reduce((best, point) => pick(best, point[axis]), all[0][axis]));
    const room = fitsBoxes?.checked ? 0 : 5;
    const [low, high] = [extreme(Math.min).map((v) => v - room), extreme(Math.max).map((v) => v + room)];
    const corners = [0, 1, 2, 3, 4, 5, 6, 7].map((n) => low.map((v, a) => (n >> a & 1 ? high[a] : v)));
    const flat = (point) => {
      const [x, y, z] = point.map((value, axis) => value - (low[axis] + high[axis]) / 2);
      const depth = x * Math.sin(view.turn) + y * Math.cos(view.turn);
      const up = z * Math.cos(view.tilt) + depth * Math.sin(view.tilt);
      return [x * Math.cos(view.turn) - y * Math.sin(view.turn), -up];
    };
    const reach = (axis) => Math.max(...corners.map((corner) => Math.abs(flat(corner)[axis])));
    const scale = Math.min((width / 2 - 60) / reach(0), (height / 2 - 14) / reach(1));
    const place = (point) => flat(point).map((v, axis) => v * scale + [width, height][axis] / 2);
    axes.forEach((name, axis) => {
      const edges = edgesOf(corners, axis).map((edge) => edge.map(place));
      edges.forEach((edge) => stroke(pen, edge, "grid"));
      const middles = edges.map(([a, b]) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2]);
      const [x, y] = middles.sort((a, b) => (axis === 2 ? a[0] - b[0] : b[1] - a[1]))[0];
      const text = `${name} ${Math.round(high[axis] - low[axis])} ${unit}`;
      label(pen, text, x + (x < width / 2 ? -6 : 6), y + 12, x < width / 2 ? "right" : "left");
    });
    for (const box of boxes) {
      const edges = [0, 1, 2].flatMap((axis) => edgesOf(box.corners, axis));
      edges.forEach((edge) => stroke(pen, edge.map(place), "c4", 1, 0.7));
    }
    const inSpan = (point) => point && point[0] >= span[0] && point[0] <= span[1];
    for (const { points, colour: number } of paths) {
      const placed = points.map((point) => (inSpan(point) ? place(point.slice(1)) : null));
      stroke(pen, placed, `c${number}`, 1.5, 0.85);
      const at = nearest(points.map((point) => point?.[0] ?? Infinity), cursor);
      if (placed[at]) dot(pen, placed[at], `c${number}`, 4);
    }
    steps.forEach((step, rank) => {
      if (!inSpan(step[0])) return;
      const ends = step.map((point) => place(point.slice(1)));
      stroke(pen, ends, "bad", rank ? 1.2 : 3);
      dot(pen, ends[1], "bad", rank ? 2 : 4.5);
    });
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!event.buttons) return;
    view.turn += event.movementX / 100;
    view.tilt = Math.min(Math.max(view.tilt + event.movementY / 100, -1.57), 1.57);
    repaint();
  });
}

function showMoment(row) {
  cursor = Number(row.dataset.time);
  span = [Math.max(cursor - 2, whole[0]), Math.min(cursor + 2, whole[1])];
  document.querySelector("section.side, figure.chart")?.scrollIntoView({ behavior: "smooth" });
  repaint();
}

for (const row of document.querySelectorAll("tr[data-time]")) {
  row.addEventListener("click", () => getSelection().isCollapsed && showMoment(row));
  row.addEventListener("keydown", (event) => event.key === "Enter" && showMoment(row));
}
document.querySelectorAll("figure.chart").forEach((figure, n) => timeChart(figure, data.charts[n]));
if (data.pictures.length) pictures(document.getElementById("picture"));
if (data.space) space(document.getElementById("space"), data.space);
addEventListener("resize", repaint);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);
painters.forEach((paint) => paint());
document.body.dataset.painted = painters.length;
