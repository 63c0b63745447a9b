"""The commands that convert. `torchcaffe.cli` imports each when it is called."""
