"""Opening a report in a real browser. Without Chromium the tests fail: `scripts/browser` installs it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from data_pipeline.cohort import Hierarchy

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
HOSTILE_CASES = (
    "<script>alert(1)</script>",
    "=cmd()",
    "../x",
    '"><img src=x onerror=alert(1)>',
    "{{ 7*7 }}",
    "</svg></details><b>",
)
HOSTILE_LABELS = Hierarchy(("$\\frac{$", "<b>&", "@SUM(A1)", "_甲状腺"), ("+good", "../bad"), (0, 0, 1, 1))
BROKEN_PICTURES = """async () => {
    const sources = [...document.querySelectorAll("img, image")].map(node => node.src || node.href.baseVal);
    const decoded = await Promise.allSettled(sources.map(src => Object.assign(new Image(), {src}).decode()));
    return decoded.filter(result => result.status !== "fulfilled").length;
}"""


@contextmanager
def opened(report, width=1280):
    """Yields the report's page with everything unfolded. It must load offline, ask for nothing and log nothing."""
    problems, address = [], report.resolve().as_uri()
    with sync_playwright() as playwright:
        # With none on the PATH, Playwright takes its own.
        browser = playwright.chromium.launch(executable_path=next(filter(None, map(shutil.which, BROWSERS)), None))
        page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
        page.on("console", lambda message: problems.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: problems.append(f"error: {error}"))
        page.on("request", lambda request: request.url == address or problems.append(f"request: {request.url}"))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.evaluate(BROKEN_PICTURES) == 0, "a picture does not decode"
        yield page
    assert not problems, problems


def check_report(report, *texts):
    """Checks that a report is sound in the browser, and shows each of `texts` letter for letter. Returns its text."""
    with opened(report) as page:
        assert page.locator("script, iframe, object, link, b, [onerror]").count() == 0, "text has become markup"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page is too wide"
        shown = page.locator("body").text_content()
    assert [text for text in texts if text not in shown] == []
    return shown
