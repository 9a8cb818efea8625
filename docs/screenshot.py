"""Retake docs/images/job.png from a database of real jobs. Needs Chromium, and no GPU.

python -m docs.screenshot WARPTUNE_DB [--job ID] [--out docs/images/job.png]
"""

import argparse
import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright
from tests.client.hosting import launch_chromium, serving

from warptune_service.service import Service
from warptune_service.settings import Settings


def most_telling_job(service: Service) -> str:
    """Of the finished jobs, one with a vendor time and the most trials."""
    jobs = [
        job for job in service.jobs("succeeded", limit=1000).items if job.kernel and not job.kernel.buckets
    ]
    if not jobs:
        raise SystemExit("the database holds no finished job")
    return max(jobs, key=lambda job: (bool(job.kernel.vendor), job.trials_done)).id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", type=Path, help="an SQLite file, which is only read")
    parser.add_argument("--job", help="a job's id")
    parser.add_argument("--out", type=Path, default=Path("docs/images/job.png"))
    options = parser.parse_args()
    if not options.database.is_file():
        parser.error(f"{options.database} is no file")
    with tempfile.TemporaryDirectory() as home:
        settings, shot = Settings(home=home), Path(home, "job.png")
        with contextlib.closing(sqlite3.connect(options.database)) as database:
            database.execute("VACUUM INTO ?", [str(settings.database)])
        with Service(settings) as service, serving(service) as url, sync_playwright() as playwright:
            page = launch_chromium(playwright, shutil.which("chromium")).new_page()
            page.set_viewport_size({"width": 1000, "height": 900})
            page.goto(f"{url}/ui/jobs/{options.job or most_telling_job(service)}")
            chart = page.locator("#search").bounding_box()
            page.screenshot(
                path=shot, clip={"x": 0, "y": 0, "width": 1000, "height": chart["y"] + chart["height"] + 18}
            )
        options.out.parent.mkdir(parents=True, exist_ok=True)
        Image.open(shot).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
            options.out, optimize=True
        )
    print(f"{options.out}: {options.out.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    main()
