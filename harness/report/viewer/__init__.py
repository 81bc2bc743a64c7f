"""The viewer: a self-contained HTML page for browsing runs and sweeps.

`runs` converts runs to the page's data, `grids` does the same for sweeps, and `page` combines that data
with the script and styles in `assets/`.
"""
