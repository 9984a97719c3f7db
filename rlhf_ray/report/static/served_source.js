// The run as `rlhf-ray report --serve` gives it. WrittenSource has the same methods.
//
// `place` is {kind, step}, and a kind is "samples" or "eval". A key names a prompt. samples.py describes a sample.
"use strict";

const ANSWER_MILLISECONDS = 120000;

class ServedSource {
  live = true;

  // Tiles, flags, the order of charts, events, and the steps that have samples.
  readOverview() {
    return this.#ask("overview", {});
  }

  // The lines of a chart, in as much detail as there is between two steps.
  readChart(name, first, last) {
    return this.#ask("chart", { name, first, last });
  }

  // {columns, total, samples}
  readTable(place) {
    return this.#ask("table", place);
  }

  // The indices of the samples that have the text in a column, or anywhere if the column is "".
  searchSamples(place, text, column) {
    return this.#ask("search", { ...place, text, column });
  }

  // The whole samples of a prompt.
  readGroup(place, key) {
    return this.#ask("group", { ...place, key });
  }

  // {visits, next}: some of the steps from `first` on that have the prompt, and where to go on, or null.
  findVisits(kind, key, first) {
    return this.#ask("visits", { kind, key, first });
  }

  async #ask(route, parameters) {
    let response;
    try {
      const signal = AbortSignal.timeout(ANSWER_MILLISECONDS);
      response = await fetch(`api/${route}?${new URLSearchParams(parameters)}`, { signal });
    } catch {
      throw new Error("The server does not answer. Is `rlhf-ray report --serve` still running?");
    }
    if (!response.ok) {
      throw new Error(await response.text());
    }
    return response.json();
  }
}
