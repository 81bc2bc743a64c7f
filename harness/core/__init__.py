"""The design's words as frozen types, and the errors. No files, sockets, clocks or globals."""
