// Starts the page, and keeps a served one up with its run.
"use strict";

const REFRESH_MILLISECONDS = 5000;

function showTiles(tiles) {
  byId("tiles").replaceChildren();
  for (const [title, figure, remark] of tiles) {
    const parts = [element("small", {}, title), element("b", {}, figure), element("small", {}, remark)];
    byId("tiles").append(element("div", {}, ...parts));
  }
}

function showFlags(flags) {
  byId("flags").replaceChildren();
  for (const flag of flags) {
    const title = element("b", {}, `${flag.title}.`);
    byId("flags").append(element("div", { className: "flag" }, title, ` ${flag.evidence} ${flag.advice}`));
  }
}

function startPage() {
  addEventListener("unhandledrejection", (event) => showProblem(event.reason.message));
  const source = byId("data") ? new WrittenSource(JSON.parse(byId("data").textContent)) : new ServedSource();
  // A comparison of runs has curves alone.
  const samples = byId("samples") && new SamplesSection(source);
  const curves = new CurvesSection(source, (step) => samples?.openStep(step));
  let shown = "";

  async function refresh() {
    try {
      const overview = await source.readOverview();
      showProblem("");
      if (JSON.stringify(overview) !== shown) {
        shown = JSON.stringify(overview);
        curves.show(overview);
        if (samples) {
          showTiles(overview.tiles);
          showFlags(overview.flags);
          samples.show(overview);
        }
      }
    } finally {
      if (source.live) {
        setTimeout(refresh, REFRESH_MILLISECONDS);
      }
    }
  }

  refresh();
}

startPage();
