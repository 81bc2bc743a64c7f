"""The viewer: one HTML page that holds its runs, its script and its styles."""
