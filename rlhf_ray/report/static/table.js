// The table of a step's samples, which sorts them and shows a page at a time.
"use strict";

const PAGE_SAMPLES = 16;
const PREVIEW_CHARACTERS = 120; // of a text, as in samples.py
const ALWAYS_SHOWN = ["row", "prompt", "response", "reward"];
const ELASTIC_COLUMNS = ["prompt", "response"]; // take the width that the others leave

class SampleTable {
  #onChoose;
  #table = null;
  #columns = [];
  #matching = [];
  #absentColumns = [];
  #sorted = [];
  #sort = null; // {column, descending}
  #page = 0;
  #chosenKey = null;

  // `onChoose(sample)` is called on a click in a line.
  constructor(onChoose) {
    this.#onChoose = onChoose;
    byId("previous-page").onclick = () => this.#turnPage(-1);
    byId("next-page").onclick = () => this.#turnPage(1);
  }

  showLoading() {
    byId("sample-table").classList.add("loading");
    byId("table-status").textContent = "Reading…";
  }

  clear() {
    this.#table = null;
    for (const id of ["sample-table", "table-status", "same-for-all"]) {
      byId(id).replaceChildren();
    }
  }

  // `matching` are those of the table's samples that pass the filters. `absentColumns` are filtered by, but not in it.
  show(table, matching, absentColumns) {
    this.#table = table;
    this.#matching = matching;
    this.#absentColumns = absentColumns;
    this.#chooseColumns();
    this.#sortSamples();
  }

  get firstSample() {
    return this.#sorted[0];
  }

  markGroup(key) {
    this.#chosenKey = key;
    this.#draw();
  }

  // A column with one value for the whole step is told below the table.
  #chooseColumns() {
    const samples = this.#table.samples;
    const sameColumns = [];
    this.#columns = [];
    for (const name of Object.keys(this.#table.columns)) {
      const mayGoOn = samples[0]?.values[name]?.length >= PREVIEW_CHARACTERS;
      if (ALWAYS_SHOWN.includes(name) || mayGoOn || !haveSame(samples, (sample) => sample.values[name])) {
        this.#columns.push(name);
      } else {
        sameColumns.push(name);
      }
    }
    const same = listValues(sameColumns, (name) => samples[0]?.values[name]);
    const subject = samples.length < this.#table.total ? "All that this page holds" : "All";
    byId("same-for-all").textContent = same ? `${subject} have: ${same}` : "";
  }

  #sortBy(column) {
    const again = this.#sort?.column === column;
    this.#sort = { column, descending: again ? !this.#sort.descending : this.#table.columns[column] !== "text" };
    this.#sortSamples();
  }

  #sortSamples() {
    this.#sorted = [...this.#matching];
    if (this.#sort) {
      const { column, descending } = this.#sort;
      this.#sorted.sort((one, other) => compareValues(one.values[column], other.values[column], descending));
    }
    this.#page = 0;
    this.#draw();
  }

  #turnPage(pages) {
    this.#page += pages;
    this.#draw();
  }

  #draw() {
    if (!this.#table) {
      return;
    }
    const start = this.#page * PAGE_SAMPLES;
    const shown = this.#sorted.slice(start, start + PAGE_SAMPLES);
    const head = element("tr", {}, ...this.#columns.map((name) => this.#drawHeading(name)));
    const body = element("tbody", {}, ...shown.map((sample) => this.#drawLine(sample)));
    byId("sample-table").replaceChildren(element("thead", {}, head), body);
    byId("sample-table").classList.remove("loading");
    byId("previous-page").disabled = start === 0;
    byId("next-page").disabled = start + PAGE_SAMPLES >= this.#sorted.length;
    byId("table-status").textContent = this.#describePage(start, shown.length);
  }

  #describePage(start, count) {
    const held = this.#table.samples.length;
    let text = "No sample matches.";
    if (count) {
      const filtered = this.#sorted.length < held ? " that match" : "";
      text = `${formatCount(start + 1)} to ${formatCount(start + count)} of ${formatCount(this.#sorted.length)}${filtered}.`;
    }
    for (const name of this.#absentColumns) {
      text += ` These samples have no column ${name}: click its filter to remove it.`;
    }
    if (held < this.#table.total) {
      text += ` This page holds ${formatCount(held)} of the step's ${formatCount(this.#table.total)} samples.`;
    }
    return text;
  }

  #drawHeading(name) {
    const button = element("button", { onclick: () => this.#sortBy(name) }, name);
    const heading = element("th", { className: this.#table.columns[name] }, button);
    if (this.#sort?.column === name) {
      heading.ariaSort = this.#sort.descending ? "descending" : "ascending";
    }
    return heading;
  }

  #drawLine(sample) {
    const line = element("tr", { tabIndex: 0, onclick: () => this.#onChoose(sample) });
    line.onkeydown = (event) => {
      if (event.key === "Enter") {
        this.#onChoose(sample);
      }
    };
    line.classList.toggle("chosen", sample.key === this.#chosenKey);
    for (const name of this.#columns) {
      const text = formatValue(sample.values[name]);
      const cell = element("td", { className: this.#table.columns[name], title: text }, text);
      cell.classList.toggle("elastic", ELASTIC_COLUMNS.includes(name));
      line.append(cell);
    }
    return line;
  }
}
