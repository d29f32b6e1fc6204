// Makes each "cell 8, line 6" in a result a link to that line.
function linkCitations(result) {
  const walker = document.createTreeWalker(result, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const text of texts) {
    if (text.parentElement.closest("a, script, style, textarea, label")) continue;
    const parts = text.data.split(/\b(cell \d+, line \d+)/);
    if (parts.length > 1) text.replaceWith(...parts.map((part, i) => (i % 2 ? citation(part) : part)));
  }
}

function citation(words) {
  const id = `cell-${words.match(/\d+/g).join("-")}`;
  if (!document.getElementById(id)) return words;
  return Object.assign(document.createElement("a"), { href: `#${id}`, textContent: words });
}

document.querySelectorAll(".cell_output").forEach(linkCitations);
