// The run as a written page holds it. served_source.js describes the methods.
"use strict";

class WrittenSource {
  live = false;
  #data;

  constructor(data) {
    this.#data = data;
    for (const tables of Object.values(data.tables)) {
      Object.values(tables).forEach(restoreShared);
    }
  }

  // `steps` are those that the page holds, and `runSteps` all that the run has.
  async readOverview() {
    const steps = {};
    for (const [kind, tables] of Object.entries(this.#data.tables)) {
      steps[kind] = Object.keys(tables).map(Number);
    }
    return { ...this.#data.overview, steps, runSteps: this.#data.overview.steps };
  }

  async readChart(name) {
    return this.#data.charts[name];
  }

  async readTable({ kind, step }) {
    return this.#data.tables[kind][step];
  }

  async searchSamples(place, text, column) {
    const table = await this.readTable(place);
    const wanted = text.toLowerCase();
    const found = [];
    for (const sample of table.samples) {
      if (searchedTexts(sample, column).some((each) => each.toLowerCase().includes(wanted))) {
        found.push(sample.index);
      }
    }
    return found;
  }

  async readGroup(place, key) {
    const table = await this.readTable(place);
    return table.samples.filter((sample) => sample.key === key);
  }

  async findVisits(kind, key) {
    const visits = [];
    for (const step of Object.keys(this.#data.tables[kind]).map(Number)) {
      const samples = await this.readGroup({ kind, step }, key);
      if (samples.length) {
        visits.push({ step, rewards: samples.map((sample) => sample.values.reward ?? null) });
      }
    }
    return { visits, next: null };
  }
}

// The page has each prompt and image of a step once, and a sample has their places.
function restoreShared(table) {
  for (const sample of table.samples) {
    sample.texts.prompt = table.shared[sample.prompt];
    sample.images = sample.images.map((place) => table.shared[place]);
  }
}

function searchedTexts(sample, column) {
  if (!column) {
    return [...Object.values(sample.texts), ...sample.turns.map((turn) => turn.text)];
  }
  if (column === "response" && sample.turns.length) {
    return sample.turns.filter((turn) => turn.trained).map((turn) => turn.text);
  }
  return [sample.texts[column] ?? ""];
}
