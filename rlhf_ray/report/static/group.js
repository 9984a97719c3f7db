// Draws the samples of one prompt side by side. What they all share is said once, above them.
"use strict";

const MAX_INLINE_CHARACTERS = 28; // a longer text gets a block of its own
const NAMING_COLUMNS = ["set", "domain", "row", "prompt", "response"];
const LABELS_REMARK =
  "The report adds the label above each turn: it is not text that the model saw or wrote. " +
  "If a chat template marks the turns, its marks are not shown.";

// The best sample comes first. That of `chosenIndex` is outlined.
function drawGroup(samples, chosenIndex) {
  const ranked = samples.toSorted((one, other) => compareValues(one.values.reward, other.values.reward, true));
  const columns = orderColumns(samples).filter((name) => !NAMING_COLUMNS.includes(name));
  const isShared = (name) => samples.length > 1 && haveSame(samples, (sample) => wholeValue(sample, name));
  const sharedColumns = columns.filter((name) => name !== "reward" && isShared(name));
  const ownColumns = columns.filter((name) => !sharedColumns.includes(name));
  const samePrompt = haveSame(samples, (sample) => sample.texts.prompt);
  const sharedImages = countSharedImages(samples);

  const group = element("div");
  if (samePrompt || sharedImages) {
    group.append(drawPrompt(samePrompt ? samples[0].texts.prompt : "", samples[0].images.slice(0, sharedImages)));
  }
  const shared = listValues(sharedColumns, (name) => wholeValue(samples[0], name));
  if (shared) {
    group.append(element("p", { className: "shared" }, `All have: ${shared}`));
  }
  if (samples.some((sample) => sample.turns.length)) {
    group.append(element("p", { className: "labels-remark" }, LABELS_REMARK));
  }
  const cards = element("div", { className: "cards" });
  for (const sample of ranked) {
    const card = element("article", { className: "card" }, ...drawValues(sample, ownColumns));
    card.classList.toggle("favoured", sample.values.advantage > 0);
    card.classList.toggle("disfavoured", sample.values.advantage < 0);
    card.classList.toggle("chosen", sample.index === chosenIndex);
    if (!samePrompt) {
      card.append(drawPrompt(sample.texts.prompt, []));
    }
    card.append(drawResponse(sample), drawImages(sample.images.slice(sharedImages)));
    cards.append(card);
  }
  group.append(cards);
  return group;
}

// Such as "tokens 48 · truncated true". A column that is missing or empty is left out.
function listValues(columns, readValue) {
  const parts = [];
  for (const name of columns) {
    const text = formatValue(readValue(name));
    if (text) {
      parts.push(`${name} ${text}`);
    }
  }
  return parts.join(" · ");
}

// A missing value comes last in either direction.
function compareValues(one, other, descending) {
  if (one === undefined || other === undefined) {
    return (one === undefined) - (other === undefined);
  }
  const order = (one > other) - (one < other);
  return descending ? -order : order;
}

// The names that any sample has. A name that some lack stays after the one that it follows in the others.
function orderColumns(samples) {
  const names = [];
  for (const sample of samples) {
    let place = 0;
    for (const name of Object.keys(sample.values)) {
      if (!names.includes(name)) {
        names.splice(place, 0, name);
      }
      place = names.indexOf(name) + 1;
    }
  }
  return names;
}

function wholeValue(sample, name) {
  return sample.texts[name] ?? sample.values[name];
}

function haveSame(samples, readValue) {
  return samples.every((sample) => readValue(sample) === readValue(samples[0]));
}

// A sample's images start with those of its row.
function countSharedImages(samples) {
  let count = 0;
  while (count < samples[0].images.length && haveSame(samples, (sample) => sample.images[count])) {
    count += 1;
  }
  return count;
}

function drawValues(sample, columns) {
  const list = element("dl");
  const blocks = [];
  for (const name of columns) {
    const text = formatValue(wholeValue(sample, name));
    if (text.length > MAX_INLINE_CHARACTERS) {
      blocks.push(element("div", { className: "prose" }, element("b", {}, name), text));
    } else {
      list.append(element("dt", {}, name), element("dd", {}, text));
    }
  }
  return [list, ...blocks];
}

function drawPrompt(text, images) {
  const prose = element("div", { className: "prose" }, text ?? "");
  return element("div", { className: "prompt" }, prose, drawImages(images));
}

// What was trained is shaded.
function drawResponse(sample) {
  const prose = element("div", { className: "prose response" });
  if (!sample.turns.length) {
    prose.append(element("mark", {}, sample.texts.response ?? ""));
  }
  for (const turn of sample.turns) {
    prose.append(element("b", {}, turn.role), element(turn.trained ? "mark" : "span", {}, turn.text));
  }
  return prose;
}

function drawImages(images) {
  const holder = element("div", { className: "images" });
  for (const [place, image] of images.entries()) {
    holder.append(element("img", { src: `data:image/jpeg;base64,${image}`, alt: `image ${place + 1}` }));
  }
  return holder;
}
