"""Size, time and memory of the report of a long run, written and served.

    python -m jobs.benchmarks.report [--steps 20000] [--samples 9000] [--tokens 1000] [--distinct 16] [--keep DIR]

The run is made up, and most of its step files are hard links: see report_run.py. The served page is timed in Chromium,
from the choice of a step until its table and its first group are shown. It needs `chromium` on PATH, and Linux.
"""

import argparse
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from .report_run import write_run

OPENED_STEPS = 10
WAIT_SECONDS = 600
# A new process would count the peak of its parent as its own, so the peak is read from /proc.
WRITE = """import sys, pathlib, rlhf_ray.report as report
report.write_report(pathlib.Path(sys.argv[1]))
print(open("/proc/self/status").read())"""


def parse_peak_mib(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024


def measure_written(run: Path, page: Page) -> None:
    start = time.monotonic()
    command = [sys.executable, "-c", WRITE, str(run)]
    status = subprocess.run(command, check=True, capture_output=True, text=True, timeout=WAIT_SECONDS).stdout
    seconds = time.monotonic() - start
    megabytes = (run / "report.html").stat().st_size / 1e6
    print(f"Written: {megabytes:.1f} MB, in {seconds:.1f} s and {parse_peak_mib(status):.0f} MiB.")
    start = time.monotonic()
    page.goto((run / "report.html").as_uri())
    page.wait_for_selector("#group .card")
    print(f"It opens in {time.monotonic() - start:.1f} s. {page.inner_text('#held-steps')}")


def measure_served(run: Path, page: Page, steps: int) -> None:
    command = [sys.executable, "-m", "rlhf_ray", "report", str(run), "--serve", "--port", "0"]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            page.goto(server.stdout.readline().split()[-1])
            page.wait_for_selector("#group .card")
            print(f"Served: {time.monotonic() - start:.1f} s from the command to the first page.")
            seconds = [
                open_step(page, step) for step in random.Random(0).sample(range(1, steps), OPENED_STEPS)
            ]
            print(f"A step opens in {statistics.median(seconds):.2f} s, and at most in {max(seconds):.2f} s.")
            for attempt in ("first", "second"):
                print(f"The {attempt} prompt is followed in {follow_prompt(page):.1f} s.", end=" ")
                print(page.inner_text("#following [role=status]"))
                page.click("#next-page")
            print(f"A search of a step takes {search_step(page):.2f} s.")
            print(
                f"The server's peak: {parse_peak_mib(Path(f'/proc/{server.pid}/status').read_text()):.0f} MiB."
            )
        finally:
            server.kill()


def open_step(page: Page, step: int) -> float:
    page.fill("#step", str(step))
    start = time.monotonic()
    page.press("#step", "Enter")
    # A locator would look only every half second.
    page.wait_for_function(
        "end => document.querySelector('#group h3')?.textContent.endsWith(end)", arg=f" {step:,}"
    )
    return time.monotonic() - start


def follow_prompt(page: Page) -> float:
    page.click("#sample-table tbody tr")
    page.wait_for_selector("#sample-table tr.chosen")
    start = time.monotonic()
    page.click("text=Follow through the run")
    page.wait_for_function(
        "() => document.querySelector('#following [role=status]').textContent.includes(' of ')"
    )
    return time.monotonic() - start


def search_step(page: Page) -> float:
    start = time.monotonic()
    page.fill("#sample-search", "a text that no sample has")
    page.wait_for_function(
        "() => document.querySelector('#table-status').textContent.startsWith('No sample')"
    )
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--samples", type=int, default=9000)
    parser.add_argument("--tokens", type=int, default=1000, help="of a response, on average")
    parser.add_argument("--distinct", type=int, default=16, help="step files that are no links")
    parser.add_argument("--keep", type=Path, help="a folder to keep the run in, or to take it from")
    options = parser.parse_args()
    chromium = shutil.which("chromium")
    if not chromium:
        parser.error("chromium is not on PATH. Install it, as with `apt-get install chromium`.")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        run = (options.keep or Path(scratch) / "run").absolute()
        if not run.exists():
            write_run(run, options.steps, options.samples, options.tokens, options.distinct)
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(WAIT_SECONDS * 1000)
        measure_written(run, page)
        measure_served(run, page, options.steps)


if __name__ == "__main__":
    main()
