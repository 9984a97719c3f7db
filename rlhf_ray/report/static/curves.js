// The section of curves. All charts share one zoom and one smoothing, and each is drawn only once it is in view.
"use strict";

const MAX_LISTED_EVENTS = 20;

class CurvesSection {
  #source;
  #onPick;
  #overview = null;
  #zoom = null;
  #entries = new Map(); // by a chart's figure: {name, chart, inView, stale, request}
  #observer = new IntersectionObserver((changes) => this.#noteInView(changes), { rootMargin: "600px" });

  // `onPick(step)` is called on a click in a chart.
  constructor(source, onPick) {
    this.#source = source;
    this.#onPick = onPick;
    byId("smoothing").oninput = () => this.#redraw();
    byId("chart-search").oninput = () => this.#layOut();
    byId("reset-zoom").onclick = () => this.#zoomTo(null);
  }

  show(overview) {
    const sameCharts = JSON.stringify(overview.sections) === JSON.stringify(this.#overview?.sections);
    this.#overview = overview;
    byId("curves").hidden = !overview.sections.length && !Object.keys(overview.unchanged).length;
    let help = "After what the run optimises come the curves that moved most. Drag to zoom.";
    if (overview.steps.samples?.length) {
      help += " Click to choose a step's samples.";
    }
    byId("curves-help").textContent = `${help} A band spans the steps that a point averages.`;
    this.#listEvents();
    if (!sameCharts) {
      this.#layOut();
    }
    this.#listUnchanged();
    this.#redraw();
  }

  #matchesSearch(name) {
    return name.toLowerCase().includes(byId("chart-search").value.trim().toLowerCase());
  }

  #layOut() {
    const holder = byId("chart-sections");
    const opened = [...holder.querySelectorAll("details[open]")].map((details) => details.dataset.title);
    const searching = byId("chart-search").value.trim() !== "";
    const earlier = new Map([...this.#entries.values()].map((entry) => [entry.name, entry]));
    holder.replaceChildren();
    for (const [title, names] of this.#overview.sections) {
      const found = names.filter((name) => this.#matchesSearch(name));
      const grid = searching && holder.firstChild ? holder.firstChild : element("div", { className: "charts" });
      for (const name of found) {
        grid.append((earlier.get(name) ?? this.#addChart(name)).chart.figure);
      }
      if (searching || !holder.firstChild) {
        holder.append(grid);
      } else {
        const summary = element("summary", {}, `${title} (${found.length})`);
        const details = element("details", { open: opened.includes(title) }, summary, grid);
        details.dataset.title = title;
        holder.append(details);
      }
    }
    this.#listUnchanged();
  }

  #addChart(name) {
    const chart = new LineChart(name, { onZoom: (range) => this.#zoomTo(range), onPick: this.#onPick });
    const entry = { name, chart, inView: false, stale: true, request: new NewestRequest() };
    this.#entries.set(chart.figure, entry);
    this.#observer.observe(chart.figure);
    return entry;
  }

  #listEvents() {
    const events = this.#overview.events;
    const line = byId("events");
    line.replaceChildren(events.length ? "Dashed lines: " : "");
    if (events.length > MAX_LISTED_EVENTS) {
      line.append(`${events.length - MAX_LISTED_EVENTS} earlier events. `);
    }
    for (const event of events.slice(-MAX_LISTED_EVENTS)) {
      line.append(element("span", { className: event.kind }, `${event.text}. `));
    }
  }

  #listUnchanged() {
    const found = Object.entries(this.#overview.unchanged).filter(([name]) => this.#matchesSearch(name));
    const texts = found.map(([name, value]) => `${name} = ${formatNumber(value)}`);
    byId("unchanged").textContent = texts.length ? `Unchanged: ${texts.join(", ")}.` : "";
  }

  #zoomTo(range) {
    this.#zoom = range;
    byId("reset-zoom").hidden = range === null;
    if (range) {
      byId("reset-zoom").textContent = `Steps ${range.map(formatCount).join(" to ")}: show all`;
    }
    this.#redraw();
  }

  #noteInView(changes) {
    for (const change of changes) {
      const entry = this.#entries.get(change.target);
      entry.inView = change.isIntersecting;
      this.#drawIfDue(entry);
    }
  }

  #redraw() {
    for (const entry of this.#entries.values()) {
      entry.stale = true;
      this.#drawIfDue(entry);
    }
  }

  async #drawIfDue(entry) {
    if (!entry.inView || !entry.stale || !entry.chart.figure.isConnected) {
      return;
    }
    entry.stale = false;
    const isNewest = entry.request.start();
    const range = this.#zoom ?? [0, Math.max(this.#overview.lastStep, 1)];
    const lines = await this.#source.readChart(entry.name, ...range);
    if (isNewest()) {
      entry.chart.draw(lines, { range, smoothing: byId("smoothing").valueAsNumber, events: this.#overview.events });
    }
  }
}
