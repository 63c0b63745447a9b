"""The data layers of the video forks."""
