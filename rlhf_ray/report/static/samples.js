// The section of samples: chooses a step, and ties its table, filters and group together.
// The page's address names the step and the prompt, as in #kind=eval&step=20&prompt=math/7.
"use strict";

const MAX_LISTED_STEPS = 12;

class SamplesSection {
  #source;
  #overview = null;
  #place = null; // {kind, step}
  #stepTable = null;
  #chosenKey = null;
  #table = new SampleTable((sample) => this.#chooseSample(sample));
  #filters;
  #following;
  #tableRequest = new NewestRequest();
  #filterRequest = new NewestRequest();
  #groupRequest = new NewestRequest();

  constructor(source) {
    this.#source = source;
    this.#filters = new SampleFilters(source, () => this.#filterSamples());
    this.#following = new FollowingPanel(source);
    byId("kind").onchange = () => {
      this.#chosenKey = null;
      this.#following.close();
      this.openStep(this.#place.step, byId("kind").value);
    };
    byId("step").onchange = () => this.#openTypedStep();
    byId("previous-step").onclick = () => this.#moveBy(-1);
    byId("next-step").onclick = () => this.#moveBy(1);
    byId("step-slider").oninput = () => {
      byId("step").value = this.#steps[byId("step-slider").valueAsNumber];
    };
    byId("step-slider").onchange = () => this.openStep(byId("step").valueAsNumber);
    addEventListener("hashchange", () => this.#openAddress());
  }

  get #steps() {
    return this.#overview.steps[this.#place.kind];
  }

  show(overview) {
    this.#overview = overview;
    for (const option of byId("kind").options) {
      option.disabled = !overview.steps[option.value].length;
    }
    byId("samples").hidden = !this.#kindsWithSteps().length;
    if (this.#place) {
      this.#showStepRange();
    } else {
      this.#openAddress();
    }
  }

  // The nearest step that has samples is opened.
  async openStep(near, kind = this.#place?.kind) {
    if (!this.#overview.steps[kind]?.length) {
      return;
    }
    const isNewest = this.#tableRequest.start();
    this.#filterRequest.start();
    this.#groupRequest.start();
    this.#place = { kind, step: nearestStep(this.#overview.steps[kind], near) };
    this.#stepTable = null;
    byId("kind").value = kind;
    byId("step").value = this.#place.step;
    this.#showStepRange();
    this.#writeAddress();
    this.#table.showLoading();
    let table;
    try {
      table = await this.#source.readTable(this.#place);
    } catch (error) {
      if (isNewest()) {
        this.#table.clear();
        byId("group").replaceChildren();
        byId("table-status").textContent = error.message;
      }
      return;
    }
    if (isNewest()) {
      this.#stepTable = table;
      this.#filters.offerColumns(table.columns);
      await this.#filterSamples();
    }
    if (isNewest()) {
      await this.#showGroup(table.samples.find((sample) => sample.key === this.#chosenKey) ?? this.#table.firstSample);
    }
  }

  #kindsWithSteps() {
    return Object.keys(this.#overview.steps).filter((kind) => this.#overview.steps[kind].length);
  }

  #openAddress() {
    const asked = new URLSearchParams(location.hash.slice(1));
    const kinds = this.#kindsWithSteps();
    const kind = kinds.includes(asked.get("kind")) ? asked.get("kind") : kinds[0];
    if (kind) {
      const step = Number.parseInt(asked.get("step"));
      this.#chosenKey = asked.get("prompt");
      this.openStep(Number.isNaN(step) ? this.#overview.steps[kind].at(-1) : step, kind);
    }
  }

  // The first step that is opened is the latest, and stays out of the address so that a reload opens the latest again.
  #writeAddress() {
    const address = new URLSearchParams(this.#place);
    if (this.#chosenKey !== null) {
      address.set("prompt", this.#chosenKey);
    }
    if (location.hash || byId("table-status").textContent) {
      history.replaceState(null, "", `#${address}`);
    }
  }

  // The arrows of the input change it by 1, which must lead to the next step even if that is further.
  #openTypedStep() {
    const typed = byId("step").valueAsNumber;
    if (Math.abs(typed - this.#place.step) === 1) {
      this.#moveBy(typed - this.#place.step);
    } else {
      this.openStep(Number.isNaN(typed) ? this.#place.step : typed);
    }
  }

  #moveBy(places) {
    this.openStep(this.#steps[this.#steps.indexOf(this.#place.step) + places] ?? this.#place.step);
  }

  #showStepRange() {
    const position = this.#steps.indexOf(this.#place.step);
    byId("step-slider").max = this.#steps.length - 1;
    byId("step-slider").value = position;
    byId("previous-step").disabled = position <= 0;
    byId("next-step").disabled = position === this.#steps.length - 1;
    byId("held-steps").textContent = this.#describeHeldSteps();
  }

  #describeHeldSteps() {
    const all = this.#overview.runSteps?.[this.#place.kind] ?? this.#steps;
    if (all.length === this.#steps.length) {
      return "";
    }
    let text = `This page holds ${this.#steps.length} of ${formatCount(all.length)} steps`;
    if (this.#steps.length <= MAX_LISTED_STEPS) {
      text += `: ${this.#steps.join(", ")}`;
    } else {
      text += `, spread from ${this.#steps[0]} to ${this.#steps.at(-1)}`;
    }
    return `${text}. To see them all, run rlhf-ray report RUN --serve.`;
  }

  async #filterSamples() {
    const table = this.#stepTable;
    if (!table) {
      return;
    }
    const isNewest = this.#filterRequest.start();
    this.#table.showLoading();
    const matching = await this.#filters.apply(this.#place, table.samples);
    if (isNewest()) {
      this.#table.show(table, matching, this.#filters.findAbsentColumns());
    }
  }

  async #chooseSample(sample) {
    this.#chosenKey = sample.key;
    this.#writeAddress();
    await this.#showGroup(sample, sample.index);
    byId("group").scrollIntoView({ block: "nearest" });
  }

  async #showGroup(sample, chosenIndex) {
    const isNewest = this.#groupRequest.start();
    const place = this.#place;
    const samples = sample ? await this.#source.readGroup(place, sample.key) : [];
    if (!isNewest()) {
      return;
    }
    this.#table.markGroup(sample?.key);
    byId("group").replaceChildren();
    if (samples.length) {
      const title = element("h3", {}, `Prompt ${sample.key} at step ${formatCount(place.step)}`);
      const follow = element("button", {}, "Follow through the run");
      follow.onclick = () => this.#following.follow(place.kind, sample.key, this.#steps);
      const remark = element("small", {}, "The prompt is as the model saw it. What it sampled is shaded.");
      byId("group").append(element("div", { className: "toolbar" }, title, follow, remark));
      byId("group").append(drawGroup(samples, chosenIndex));
    }
  }
}
