"""Pages about a workspace's search: served by `serve`, or written as one file by `report`."""
