"""Other libraries' formats, with one module or folder for each.

Each has a `FORMAT` (`format.py`) that says how its files are recognised, opened as a source and
perhaps written. `api/registry.py` lists those, and every public function then works on all of them.
They parse with `containers/`. `conventions/` has the ways in which programs arrange such files in a
folder, and `exports/` what every writer needs. Our own format is `native/`, one layer down.
"""
