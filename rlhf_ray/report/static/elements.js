// Builds elements and formats numbers. Text enters the page only as text nodes, so it never becomes markup.
"use strict";

function byId(id) {
  return document.getElementById(id);
}

// `properties` are those of the DOM element, such as className and onclick. A child is an element or a text.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// An option for each of [value, label].
function fillSelect(select, options) {
  select.replaceChildren();
  for (const [value, label] of options) {
    select.append(element("option", { value }, label));
  }
}

function formatCount(count) {
  return count.toLocaleString("en-US");
}

function formatNumber(value) {
  const size = Math.abs(value);
  if (size >= 1e6 && size < 1e15) {
    return value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 4 });
  }
  if (size >= 1e15 || (size > 0 && size < 1e-3)) {
    return Number(value.toPrecision(3)).toExponential();
  }
  return value.toLocaleString("en-US", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

// Of a sample's column, which the sample may lack.
function formatValue(value) {
  if (value === undefined) {
    return "";
  }
  if (typeof value === "number" && !Number.isInteger(value)) {
    return formatNumber(value);
  }
  return String(value);
}

function showProblem(message) {
  byId("problem").textContent = message;
  byId("problem").hidden = !message;
}

// The one of the rising `steps` that is nearest to `step`.
function nearestStep(steps, step) {
  let nearest = steps[0];
  for (const candidate of steps) {
    if (Math.abs(candidate - step) < Math.abs(nearest - step)) {
      nearest = candidate;
    }
  }
  return nearest;
}

// Answers may come in any order. `start()` gives a function that tells whether its request is still the newest.
class NewestRequest {
  #count = 0;

  start() {
    this.#count += 1;
    const own = this.#count;
    return () => own === this.#count;
  }
}
