"""Another name under which scripts reach Net and the solvers."""

from ._caffe import *  # noqa: F403
