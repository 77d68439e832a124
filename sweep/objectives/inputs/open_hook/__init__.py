"""This directory is put on a command's PYTHONPATH, so it contains only `sitecustomize`."""
