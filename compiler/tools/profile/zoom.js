// Bars are placed in percentages of their lanes, so zooming only has to widen the lanes.
for (const timeline of document.querySelectorAll(".timeline")) {
  const view = timeline.querySelector(".view");
  const lanes = timeline.querySelector(".lanes");
  const range = timeline.querySelector("output");
  const milliseconds = 1e3 * Number(timeline.dataset.seconds);
  const mostZoom = 4096;
  let zoom = 1;

  const showRange = () => {
    const first = (milliseconds * view.scrollLeft) / Math.max(view.scrollWidth, 1);
    range.textContent = `${first.toFixed(3)} to ${(first + milliseconds / zoom).toFixed(3)} ms`;
  };
  const zoomBy = (factor, fixedX = view.clientWidth / 2) => {
    const share = (view.scrollLeft + fixedX) / view.scrollWidth;
    zoom = Math.min(Math.max(zoom * factor, 1), mostZoom);
    lanes.style.width = `${100 * zoom}%`;
    view.scrollLeft = share * view.scrollWidth - fixedX;
    showRange();
  };
  const pointerX = (event) => event.clientX - view.getBoundingClientRect().left;

  for (const button of timeline.querySelectorAll("button")) {
    button.addEventListener("click", () => zoomBy(Number(button.value)));
  }
  view.addEventListener("dblclick", (event) => zoomBy(4, pointerX(event)));
  view.addEventListener("scroll", showRange);
  view.addEventListener(
    "wheel",
    (event) => {
      if (event.ctrlKey || event.metaKey) {
        event.preventDefault();
        zoomBy(Math.exp(-event.deltaY / 200), pointerX(event));
      }
    },
    { passive: false },
  );
  showRange();
}
