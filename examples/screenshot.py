"""Take the README's screenshot of the demo: python -m examples.screenshot [OUTPUT_PATH]"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.browser import open_page
from tests.support.daemon import REPOSITORY_ROOT, DaemonProcess, wait_until

SCREENSHOT_STEP = 420  # Every fault has occurred by this step, and no run has finished.


def take_screenshot(output_path):
    with (
        tempfile.TemporaryDirectory() as working_directory,
        DaemonProcess(Path(working_directory), "demo", "--duration", "40") as demo,
        open_page(shutil.which("chromium"), height=1418) as page,
    ):

        def get_baseline_step():
            return demo.get_metrics()("trainer_global_step", run="baseline") or 0

        wait_until(lambda: get_baseline_step() >= SCREENSHOT_STEP)
        page.goto(f"{demo.url}/?run=grpo-dead-grader&run=lr-jump&run=lost-data")
        page.locator("tbody .sparkline .line").last.wait_for()
        page.screenshot(path=output_path)


if __name__ == "__main__":
    take_screenshot(sys.argv[1] if len(sys.argv) > 1 else REPOSITORY_ROOT / "docs/page.png")
