"""Prints the boxes that OpenCV 4 finds with the trained weights. It does not use torchcaffe.

python opencv_boxes.py WEIGHTS IMAGE...
"""

import sys

import cv2

net = cv2.dnn.readNetFromCaffe("deploy.prototxt", sys.argv[1])
for path in sys.argv[2:]:
    picture = cv2.imread(path)
    height, width = picture.shape[:2]
    net.setInput(cv2.dnn.blobFromImage(picture, size=(64, 64), mean=(128, 128, 128)))
    print(path)
    for _, label, score, *corners in sorted(net.forward()[0, 0].tolist(), key=lambda row: -row[2]):
        if score >= 0.5:
            pixels = [
                f"{x * side:6.0f}" for x, side in zip(corners, (width, height) * 2, strict=True)
            ]
            print(f"{score:14.6f}", *pixels, f"{label:3.0f}")
