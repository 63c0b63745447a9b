"""Faster equals of the layers' plain arithmetic, and every private operator of torch that we use.

A kernel is called like a layer's forward, so its first argument is a context, which most ignore.
"""
