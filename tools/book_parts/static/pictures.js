// A picture shrinks to fit the page. A tap, or Enter, opens it at its full size.
function makeEnlargeable(part) {
  // A stepper's stills are never shown once it runs, and a badge is a link.
  for (const picture of part.querySelectorAll("img:not(.gradclinic-enhanced *, a *, button *)")) {
    const button = Object.assign(document.createElement("button"), { className: "enlarge", title: "Enlarge" });
    button.setAttribute("aria-haspopup", "dialog");
    button.onclick = () => enlarge(picture);
    picture.replaceWith(button);
    button.append(picture);
  }
}

function enlarge({ src, alt }) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "enlarged", ariaLabel: "Picture" });
  const close = Object.assign(document.createElement("button"), { textContent: "Close" });
  const pane = Object.assign(document.createElement("div"), { tabIndex: 0, autofocus: true });
  pane.append(Object.assign(new Image(), { src, alt }));
  dialog.append(close, pane);
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  dialog.onkeydown = (event) => event.stopPropagation(); // or an arrow key turns the page
  document.body.append(dialog);
  dialog.showModal();
}

document.querySelectorAll(".bd-article").forEach(makeEnlargeable);
