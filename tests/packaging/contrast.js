// Text whose WCAG contrast with what lies behind it is under 4.5, and how much text was measured.
() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const remembering = (work, known = new Map()) => (key) => known.get(key) ?? known.set(key, work(key)).get(key);
  const rgba = remembering((colour) => { // A canvas reads every notation of a colour.
    canvas.clearRect(0, 0, 1, 1);
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255);
  });
  const over = (top, below, opacity) => below.map((value, i) => value + (top[i] - value) * top[3] * opacity);
  const luminance = (rgb) => rgb.reduce((sum, value, i) =>
    sum + [0.2126, 0.7152, 0.0722][i] * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4), 0.05);
  const behind = remembering((element) => {
    if (!element) return { colour: [1, 1, 1], opacity: 1 };
    const outer = behind(element.parentElement ?? element.getRootNode().host), style = getComputedStyle(element);
    const opacity = outer.opacity * style.opacity;
    return { colour: over(rgba(style.backgroundColor), outer.colour, opacity), opacity };
  });

  const faint = new Set();
  let measured = 0;
  function measure(element) {
    if (element.shadowRoot) [...element.shadowRoot.children].forEach(measure);
    [...element.children].forEach(measure);
    const words = [...element.childNodes].map((node) => node.nodeType == Node.TEXT_NODE ? node.data : "").join("");
    // The course's coloured symbols are icons beside words, and WCAG exempts what is disabled.
    if (!/[^\s✓✗▲●○]/.test(words) || element.matches(":disabled")) return;
    if (!element.checkVisibility({ visibilityProperty: true, opacityProperty: true })) return;
    const style = getComputedStyle(element), { colour, opacity } = behind(element);
    const ink = over(rgba(element instanceof SVGElement ? style.fill.replace("currentcolor", style.color) : style.color), colour, opacity);
    const [darker, lighter] = [luminance(ink), luminance(colour)].sort((a, b) => a - b);
    measured += 1;
    if (lighter / darker < 4.5) faint.add(`${(lighter / darker).toFixed(2)} ${element.localName}.${element.classList}: ${words.trim().slice(0, 30)}`);
  }
  measure(document.body);
  return { faint: [...faint], measured };
}
