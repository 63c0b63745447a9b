"""What a file may ask for. Each limit is checked before the work or memory that it guards."""

MAX_TEXT_BYTES = 32 * 2**20
MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own, for a binary file
MAX_NESTING = 32
MAX_LAYERS = 50_000
# A blob's, as in Caffe.
MAX_AXES = 32
MAX_COUNT = 2**31 - 1
# In all the parameters of a net, or of a weights file.
MAX_PARAMETERS = 2**32
