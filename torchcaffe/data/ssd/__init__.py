"""The SSD fork's data: annotated records, their augmentation, and the files they are made from."""
