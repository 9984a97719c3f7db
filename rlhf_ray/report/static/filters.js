// The search and the filters above the table. They stay as they are from one step to the next.
"use strict";

const TYPING_MILLISECONDS = 250;

const TESTS_BY_TYPE = {
  number: ["≥", "≤", ">", "<", "=", "≠", "is missing"],
  boolean: ["is true", "is false"],
  text: ["contains", "lacks", "is", "is present", "is missing"],
};
// "contains" and "lacks" are the source's to answer, since the table has only the start of a text.
const VALUE_TESTS = {
  "≥": (value, given) => value >= Number(given),
  "≤": (value, given) => value <= Number(given),
  ">": (value, given) => value > Number(given),
  "<": (value, given) => value < Number(given),
  "=": (value, given) => showsAs(value, given),
  "≠": (value, given) => value !== undefined && !showsAs(value, given),
  is: (value, given) => value === given,
  "is true": (value) => value === true,
  "is false": (value) => value === false,
  "is present": (value) => value !== undefined,
  "is missing": (value) => value === undefined,
};

// The table rounds, so a number also equals what the table shows for it.
function showsAs(value, given) {
  return value === Number(given) || formatValue(value) === given;
}

class SampleFilters {
  #source;
  #onChange;
  #columns = {};
  #filters = []; // {column, test, given}

  constructor(source, onChange) {
    this.#source = source;
    this.#onChange = onChange;
    let timer = 0;
    byId("sample-search").oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(onChange, TYPING_MILLISECONDS);
    };
    byId("filter-column").onchange = () => this.#offerTests();
    byId("filter-test").onchange = () => this.#offerValue();
    byId("add-filter").onclick = () => this.#addFilter();
    byId("filter-value").oninput = () => byId("filter-value").setCustomValidity("");
    byId("filter-value").onkeydown = (event) => {
      if (event.key === "Enter") {
        this.#addFilter();
      }
    };
  }

  // `columns` has the type of each.
  offerColumns(columns) {
    if (JSON.stringify(columns) === JSON.stringify(this.#columns)) {
      return;
    }
    this.#columns = columns;
    fillSelect(byId("filter-column"), Object.keys(columns).map((name) => [name, name]));
    if ("reward" in columns) {
      byId("filter-column").value = "reward";
    }
    this.#offerTests();
  }

  // Those of a step's samples that pass the search and every filter.
  async apply(place, samples) {
    const filters = [...this.#filters];
    if (byId("sample-search").value) {
      filters.push({ column: "", test: "contains", given: byId("sample-search").value });
    }
    let kept = samples;
    for (const { column, test, given } of filters) {
      if (test in VALUE_TESTS) {
        kept = kept.filter((sample) => VALUE_TESTS[test](sample.values[column], given));
      } else {
        const found = new Set(await this.#source.searchSamples(place, given, column));
        kept = kept.filter((sample) => found.has(sample.index) === (test === "contains"));
      }
    }
    return kept;
  }

  // The columns that a filter names and the step lacks, as held-out samples lack `advantage`.
  findAbsentColumns() {
    const named = new Set(this.#filters.map((filter) => filter.column));
    return [...named].filter((name) => !Object.hasOwn(this.#columns, name));
  }

  #offerTests() {
    const type = this.#columns[byId("filter-column").value];
    fillSelect(byId("filter-test"), TESTS_BY_TYPE[type].map((test) => [test, test]));
    this.#offerValue();
  }

  #offerValue() {
    byId("filter-value").hidden = byId("filter-test").value.startsWith("is ");
  }

  #addFilter() {
    const input = byId("filter-value");
    const column = byId("filter-column").value;
    const given = input.hidden ? "" : input.value;
    const needsNumber = this.#columns[column] === "number";
    if (!input.hidden && (given.trim() === "" || (needsNumber && Number.isNaN(Number(given))))) {
      input.setCustomValidity(`Give a ${needsNumber ? "number" : "text"} to compare ${column} with.`);
      input.reportValidity();
      return;
    }
    const filter = { column, test: byId("filter-test").value, given };
    const chip = element("button", { title: "Remove this filter" }, `${column} ${filter.test} ${given} ×`);
    chip.onclick = () => {
      this.#filters.splice(this.#filters.indexOf(filter), 1);
      chip.remove();
      this.#onChange();
    };
    this.#filters.push(filter);
    byId("filters").append(chip);
    input.value = "";
    this.#onChange();
  }
}
