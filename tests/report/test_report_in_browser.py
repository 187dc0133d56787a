"""The pages in Chromium, at desktop and phone widths."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By

from nucfl.compare.formats import write_page
from nucfl.compare.results import RunResult, build_tables
from nucfl.report import write_report
from nucfl.use.audit import audit_file
from nucfl.use.audit.outputs import RiskOptions
from nucfl.use.audit.page import write_audit

pytestmark = pytest.mark.slow

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


@pytest.fixture(scope="module", autouse=True)
def rendered(render):
    """The pages are made once for the module, before any test's mark is read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", render)
        yield


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, Service(path)) as driver:
        yield driver


@pytest.fixture(scope="module")
def pages(make_run, measured, hostile_names, tmp_path_factory):
    """Each page alone in a folder, so that it can lean on no file beside it."""
    work, alone = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("alone")
    rng = np.random.default_rng(0)
    np.savez(work / "<b>.npz", logits=rng.normal(0, 3, (400, 3)), labels=rng.integers(0, 3, 400))
    run = make_run(hostile_names, notes=hostile_names, left_out=dict.fromkeys(hostile_names, "<i>"))
    cells = [SimpleNamespace(setting="<s>", method=name, variants=[]) for name in hostile_names]
    metrics = measured(2)["raw"]
    tables = build_tables(
        cells, [RunResult("<s>", name, "", 0, metrics, run) for name in hostile_names]
    )
    names = np.resize(hostile_names, 400)
    risks = {"probs": rng.random(400), "labels": rng.integers(0, 2, 400), "where": names}
    np.savez(work / "risks.npz", **risks, classes=hostile_names[:2])
    options = RiskOptions(hostile_names[1], ["where"], "where")
    written = {
        "risks": write_audit(
            audit_file(work / "risks.npz", None, None, 20, options), work / "risks"
        ),
        "run": write_report(run),
        "many": write_report(make_run([f"site-{n}" for n in range(1000)])),
        "audit": write_audit(audit_file(work / "<b>.npz", None, None, 20), work / "audit"),
        "comparison": write_page("<b>", tables, hostile_names, work),
    }
    return {name: shutil.copy(page, alone / f"{name}.html") for name, page in written.items()}


def show(browser, page, width):
    screen = {"width": width, "height": 740, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(page.as_uri())


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize(
    ("name", "plots"), [("run", 8), ("many", 8), ("audit", 4), ("risks", 9), ("comparison", 2)]
)
def test_a_page_stands_alone_and_fits_the_screen(browser, pages, name, plots, width):
    show(browser, pages[name], width)
    ask = browser.execute_script
    images = ask("return [...document.images].map(i => [i.naturalWidth, i.clientWidth, i.alt])")
    assert len(images) == plots
    assert all(natural and 300 <= shown <= width and alt for natural, shown, alt in images)
    assert ask("return document.documentElement.scrollWidth") <= width
    assert ask("return document.querySelectorAll('script, b, i, s').length") == 0
    assert ask("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_the_verdict_is_on_a_phones_first_screen(browser, pages, hostile_names):
    show(browser, pages["run"], 360)
    headline = browser.find_element(By.CSS_SELECTOR, "#verdict h2")
    assert headline.text.startswith("After temperature scaling")
    assert headline.rect["y"] + headline.rect["height"] < 740
    assert hostile_names[0] in browser.find_element(By.ID, "sites").text


def test_the_many_better_sites_open_on_a_click(browser, pages):
    show(browser, pages["many"], 1280)
    last = browser.find_element(By.CSS_SELECTOR, "#sites details tbody tr:last-child")
    assert browser.find_element(By.CLASS_NAME, "worst").text.startswith("site-999 (worst)")
    assert not last.is_displayed()
    browser.find_element(By.CSS_SELECTOR, "#sites summary").click()
    assert last.is_displayed()
