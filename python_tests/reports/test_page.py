"""The page, as headless Chromium lays it out and paints it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from fsl_fast.reports.tables import result_tables
from python_tests.reports.cases import COLOURS, MODEL, STRAYS

# The page runs no script, so the one that reads it is in a page around it.
READER = """<!doctype html><body style="margin: 0">
<iframe src="report.html" width="1200" height="2400" style="border: 0"></iframe><pre hidden></pre>
<script>onload = () => {
  const frame = document.querySelector("iframe"), page = frame.contentDocument;
  const all = (selector, within = page) => [...within.querySelectorAll(selector)];
  const cells = table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent));
  const picture = figure => ({box: figure.firstChild.getBoundingClientRect(), caption: figure.textContent});
  const found = {
    tables: all(".results").map(cells),
    confusion: cells(page.querySelector("[open] .confusion")),
    episode: all("[open] .episode tbody tr").map(row => (
      {name: row.cells[0].textContent, queries: all("figure", row.cells[2]).map(picture)})),
    tags: all("*").map(element => element.localName),
    fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    key: all(".key span").map(name => name.textContent),
    curves: all("polyline").map(line => line.getBoundingClientRect().width),
  };
  frame.width = 360;
  all("details").forEach(it => { it.wasOpen = it.open; it.open = true });
  found.overflow = page.documentElement.scrollWidth - frame.contentWindow.innerWidth;
  all("details").forEach(it => it.open = it.wasOpen);
  frame.width = 1200;
  document.querySelector("pre").textContent = JSON.stringify(found);
}</script>"""


@pytest.fixture(scope="module")
def browsed(reported, tmp_path_factory):
    """What the reader found, and a screenshot. The page is copied away from all other files."""
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    folder = tmp_path_factory.mktemp("browser")
    shutil.copy(reported[1] / "report.html", folder)
    (folder / "reader.html").write_text(READER)
    options = [
        *("--headless", "--disable-gpu", "--hide-scrollbars", "--window-size=1200,2400"),
        *("--no-sandbox", "--disable-dev-shm-usage"),  # containers run as root, with little shared memory
        *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
        *(f"--user-data-dir={folder / 'profile'}", f"--screenshot={folder / 'page.png'}", "--dump-dom"),
    ]
    done = subprocess.run(["chromium", *options, (folder / "reader.html").as_uri()], capture_output=True, check=True)
    found = json.loads(html.unescape(re.search(r'<pre hidden="">(.*?)</pre>', done.stdout.decode())[1]))
    return found, np.asarray(Image.open(folder / "page.png").convert("RGB"))


def test_in_a_browser(browsed, reported):
    """One test, since each process that runs a part of it would start a browser of its own."""
    found, screenshot = browsed
    assert found["tables"] == [[it.labels + it.figures, *it.lines] for it in result_tables(reported[0])]
    assert not {"script", "img", "b", "link", "a"} & set(found["tags"])
    assert (found["fetched"], found["overflow"]) == (0, 0)
    assert found["key"] == [MODEL, "projected"]
    assert len(found["curves"]) == 4
    assert min(found["curves"]) > 100

    names, colours = list(COLOURS), np.array(list(COLOURS.values()))
    headings, first, *others = found["confusion"]
    assert headings == ["", *names]
    assert others == [[names[1], "", "100", ""], [names[2], "", "", "100"]]
    assert first[0] == names[0]
    assert (int(first[2]), first[3]) == (pytest.approx(100 * STRAYS / 14, abs=8), "")

    numbers = {line["name"][3:]: line["name"][0] for line in found["episode"]}
    strays = 0
    for line in found["episode"]:
        assert len(line["queries"]) == 7
        for query in line["queries"]:
            x, y = round(query["box"]["x"]), round(query["box"]["y"])
            centre, edge = screenshot[y + 28, x + 28].astype(int), screenshot[y + 1, x + 28].astype(int)
            distances = abs(colours - centre).max(1)
            painted = names[distances.argmin()]
            wrong = painted != line["name"][3:]
            assert distances.min() < 12
            assert query["caption"] == (f"as {numbers[painted]}" if wrong else "")
            assert (abs(edge - centre).max() > 50) == wrong
            strays += wrong
    assert strays
