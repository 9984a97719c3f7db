// One prompt through the run: its reward at each step that sampled it, and two of those steps side by side.
"use strict";

class FollowingPanel {
  #source;
  #request = new NewestRequest();

  constructor(source) {
    this.#source = source;
  }

  close() {
    this.#request.start();
    byId("following").replaceChildren();
  }

  // `steps` are all that the source has of this kind. Visits are shown as they are found.
  async follow(kind, key, steps) {
    const isNewest = this.#request.start();
    const status = element("span", { role: "status" }, "Looking…");
    const title = element("h3", {}, `Prompt ${key} through the run`);
    const close = element("button", { onclick: () => this.close() }, "Close");
    const earlier = new VisitColumn(this.#source, kind, key, "Earlier step");
    const later = new VisitColumn(this.#source, kind, key, "Later step");
    const chart = new LineChart("Mean reward of the prompt, between its lowest and highest", {
      onPick: (step) => later.choose(step),
    });
    byId("following").replaceChildren(
      element("div", { className: "toolbar" }, title, close, status),
      chart.figure,
      element("div", { className: "visits" }, earlier.element, later.element),
    );
    byId("following").scrollIntoView();

    const visits = [];
    let next = steps[0];
    while (next !== null) {
      const found = await this.#source.findVisits(kind, key, next);
      if (!isNewest()) {
        return;
      }
      next = found.next;
      visits.push(...found.visits);
      status.textContent = this.#describeProgress(visits.length, next, steps);
      const line = makeRewardLine(visits);
      chart.figure.hidden = !line.steps.length;
      if (line.steps.length) {
        chart.draw([line], { range: [steps[0], Math.max(steps.at(-1), steps[0] + 1)] });
      }
      earlier.addVisits(found.visits);
      later.addVisits(found.visits);
      if (visits.length) {
        earlier.chooseUnlessChosen(visits[0].step);
      }
    }
    later.element.hidden = visits.length < 2;
    if (visits.length > 1) {
      later.chooseUnlessChosen(visits.at(-1).step);
    }
  }

  #describeProgress(count, next, steps) {
    if (next !== null) {
      return `Found in ${formatCount(count)} steps so far. Looking at step ${formatCount(next)}…`;
    }
    const among = this.#source.live ? "steps" : "steps that this page holds";
    return `Found in ${formatCount(count)} of the ${formatCount(steps.length)} ${among}.`;
  }
}

// The prompt's group at one step, which a list of its visits chooses.
class VisitColumn {
  #select;
  #holder = element("div");
  #request = new NewestRequest();
  #readGroup;
  #steps = [];
  #chosen = false;

  constructor(source, kind, key, label) {
    this.#readGroup = (step) => source.readGroup({ kind, step }, key);
    this.#select = element("select", { ariaLabel: label, onchange: () => this.choose(Number(this.#select.value)) });
    this.element = element("div", {}, this.#select, this.#holder);
  }

  addVisits(visits) {
    for (const visit of visits) {
      const rewards = knownRewards(visit);
      const remark = rewards.length ? `: mean reward ${formatNumber(meanOf(rewards))}` : "";
      this.#select.append(element("option", { value: visit.step }, `Step ${formatCount(visit.step)}${remark}`));
      this.#steps.push(visit.step);
    }
  }

  chooseUnlessChosen(step) {
    if (!this.#chosen) {
      this.choose(step);
    }
  }

  async choose(near) {
    const isNewest = this.#request.start();
    const step = nearestStep(this.#steps, near);
    this.#chosen = true;
    this.#select.value = step;
    const samples = await this.#readGroup(step);
    if (isNewest() && samples.length) {
      this.#holder.replaceChildren(drawGroup(samples));
    }
  }
}

function knownRewards(visit) {
  return visit.rewards.filter((reward) => reward !== null);
}

function meanOf(numbers) {
  return numbers.reduce((sum, number) => sum + number) / numbers.length;
}

function makeRewardLine(visits) {
  const line = { kind: "train", merged: 1, steps: [], values: [], lows: [], highs: [] };
  for (const visit of visits) {
    const rewards = knownRewards(visit);
    if (rewards.length) {
      line.steps.push(visit.step);
      line.values.push(meanOf(rewards));
      line.lows.push(Math.min(...rewards));
      line.highs.push(Math.max(...rewards));
    }
  }
  line.latest = line.values.at(-1);
  return line;
}
