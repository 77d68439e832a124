"""Extraction of earlier releases from git, for tests of the data that they stored."""

import subprocess

from tests.helpers.harness import ROOT, skip_unless


def extract_commit(commit, directory):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    skip_unless(archive.returncode == 0, "the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    return directory
