// One chart, drawn by uPlot. Its caption reads out the latest values, or those under the pointer.
//
// A line is {kind, latest, merged, steps, values}, with `lows` and `highs` if it has a band.
"use strict";

const PLOT_HEIGHT = 160;
const MAX_DOTTED_POINTS = 40;
const AXIS_STYLE = {
  stroke: "#5b6472",
  font: "11px system-ui, sans-serif",
  grid: { stroke: "#eceef2", width: 1 },
  ticks: { show: false },
};
const STEP_INCREMENTS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].flatMap((unit) => [unit, 2 * unit, 5 * unit]);

class LineChart {
  #readout = element("span", { className: "readout" });
  #holder = element("div", { className: "plot" });
  #actions;
  #plot = null;
  #lines = [];
  #events = [];

  // `actions` may have onZoom(range), where null is all steps, and onPick(step).
  constructor(title, actions) {
    const caption = element("figcaption", {}, element("b", { title }, title), this.#readout);
    this.figure = element("figure", { ariaLabel: `${title} by step` }, caption, this.#holder);
    this.#actions = actions;
    new ResizeObserver(() => this.#fitWidth()).observe(this.#holder);
  }

  draw(lines, { range, smoothing = 0, events = [] }) {
    this.#lines = lines.map((line) => ({ ...line, smoothed: smoothLine(line, smoothing) }));
    this.#events = events;
    const tables = [];
    const series = [{}];
    const bands = [];
    for (const line of this.#lines) {
      const colour = colourOf(line.kind);
      const table = [line.steps, line.smoothed ?? line.values];
      series.push(styleLine(line, colour));
      if (line.lows) {
        table.push(line.highs, line.lows);
        bands.push({ series: [series.length, series.length + 1], fill: fade(colour, 0.16) });
        series.push(styleFaintLine("transparent"), styleFaintLine("transparent"));
      } else if (line.smoothed) {
        table.push(line.values);
        series.push(styleFaintLine(fade(colour, 0.25)));
      }
      tables.push(table);
    }
    this.#plot?.destroy();
    this.#plot = new uPlot(this.#makeOptions(series, bands, range), uPlot.join(tables), this.#holder);
    this.#listenForClicks(this.#plot);
    this.#readOut(null);
  }

  #makeOptions(series, bands, range) {
    return {
      width: this.#holder.clientWidth,
      height: PLOT_HEIGHT,
      padding: [6, 22, 0, 0],
      series,
      bands,
      legend: { show: false },
      scales: { x: { time: false, range }, y: { range: (_, lowest, highest) => chooseValueRange(lowest, highest) } },
      axes: [
        { ...AXIS_STYLE, size: 24, gap: 2, incrs: STEP_INCREMENTS, values: (_, ticks) => ticks.map(formatCount) },
        { ...AXIS_STYLE, size: 52, gap: 4, space: 26, values: (_, ticks) => ticks.map(formatNumber) },
      ],
      cursor: {
        y: false,
        points: { show: false },
        drag: { x: Boolean(this.#actions.onZoom), setScale: false, dist: 4 },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
      },
      hooks: {
        setCursor: [(plot) => this.#readOut(plot.cursor.left >= 0 ? plot.posToVal(plot.cursor.left, "x") : null)],
        setSelect: [(plot) => this.#zoomToSelection(plot)],
        draw: [(plot) => markEvents(plot, this.#events)],
      },
    };
  }

  #fitWidth() {
    const width = this.#holder.clientWidth;
    if (this.#plot && width && width !== this.#plot.width) {
      this.#plot.setSize({ width, height: PLOT_HEIGHT });
    }
  }

  #listenForClicks(plot) {
    let pressedAt = 0;
    plot.over.addEventListener("mousedown", (event) => {
      pressedAt = event.clientX;
    });
    plot.over.addEventListener("click", (event) => {
      if (Math.abs(event.clientX - pressedAt) < 4) {
        const left = event.clientX - plot.over.getBoundingClientRect().left;
        this.#actions.onPick?.(plot.posToVal(left, "x"));
      }
    });
  }

  #zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width > 0) {
      this.#actions.onZoom([Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))]);
    }
  }

  // Of each line, the point nearest to `pointed`, or the latest value if that is null.
  #readOut(pointed) {
    const parts = [];
    let shownStep = null;
    for (const line of this.#lines) {
      let text = formatNumber(line.latest);
      if (pointed !== null) {
        const step = nearestStep(line.steps, pointed);
        const place = line.steps.indexOf(step);
        text = formatNumber(line.values[place]);
        if (line.smoothed) {
          text += ` (smoothed ${formatNumber(line.smoothed[place])})`;
        }
        if (shownStep === null) {
          shownStep = step;
          const where = line.merged > 1 ? `${line.merged} steps around` : "step";
          parts.push(element("span", {}, `${where} ${formatCount(step)}`));
        } else if (step !== shownStep) {
          text += ` at ${formatCount(step)}`;
        }
      }
      const label = ["eval", "predicted"].includes(line.kind) ? `${line.kind} ` : "";
      parts.push(element("span", { className: line.kind }, label + text));
    }
    this.#readout.replaceChildren(...parts);
  }
}

// The ends of the axis of values. A constant lies in its middle, even if smoothing has left rounding errors in it.
function chooseValueRange(lowest, highest) {
  if (lowest === null) {
    return [null, null];
  }
  if (highest - lowest > 1e-12 * Math.abs(highest)) {
    return uPlot.rangeNum(lowest, highest, 0.1, true);
  }
  const margin = highest === 0 ? 0.1 : 0.1 * Math.abs(highest);
  return [highest - margin, highest + margin];
}

// A moving average with exponential weights that sum to 1, as TensorBoard's. Evaluations are few, and stay as they are.
function smoothLine(line, weight) {
  if (!weight || line.kind === "eval" || line.kind === "predicted") {
    return null;
  }
  let sum = 0;
  let total = 0;
  return line.values.map((value) => {
    sum = sum * weight + value;
    total = total * weight + 1;
    return sum / total;
  });
}

function styleLine(line, colour) {
  const dotted = line.steps.length === 1 || (line.kind !== "predicted" && line.steps.length <= MAX_DOTTED_POINTS);
  return {
    stroke: colour,
    width: 1.5,
    dash: line.kind === "predicted" ? [5, 4] : [],
    spanGaps: true,
    points: { show: dotted, size: line.kind === "eval" ? 6 : 4, fill: colour },
  };
}

function styleFaintLine(colour) {
  return { stroke: colour, width: 1, spanGaps: true, points: { show: false } };
}

function markEvents(plot, events) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
  for (const event of events) {
    const x = plot.valToPos(event.step, "x", true);
    if (x >= bbox.left && x <= bbox.left + bbox.width) {
      ctx.strokeStyle = colourOf(event.kind);
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
    }
  }
  ctx.restore();
}

const coloursByClass = new Map();

// As page.css gives it, in the form rgb(r, g, b).
function colourOf(className) {
  if (!coloursByClass.has(className)) {
    const probe = document.body.appendChild(element("span", { className }));
    coloursByClass.set(className, getComputedStyle(probe).color);
    probe.remove();
  }
  return coloursByClass.get(className);
}

function fade(colour, opacity) {
  return colour.replace(")", `, ${opacity})`);
}
