"""Draws a box round each face in a picture, with an SSD face detector such as res10.

    python detect_faces.py deploy.prototxt res10.caffemodel photo.jpg boxes.png

This is an OpenCV 4 script. The two lines that name torchcaffe make it run on OpenCV 5.
"""

import argparse

import cv2
import numpy as np

import torchcaffe.dnn

torchcaffe.dnn.install()

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
for name in ("prototxt", "weights", "picture", "output"):
    parser.add_argument(name)
parser.add_argument("--size", type=int, nargs=2, default=(300, 300), metavar=("WIDTH", "HEIGHT"))
parser.add_argument("--mean", type=float, nargs=3, default=(104, 177, 123), metavar=("B", "G", "R"))
parser.add_argument("--confidence", type=float, default=0.5)
args = parser.parse_args()

picture = cv2.imread(args.picture)
if picture is None:
    parser.error(f"cannot read {args.picture}")
height, width = picture.shape[:2]

net = cv2.dnn.readNetFromCaffe(args.prototxt, args.weights)
net.setInput(cv2.dnn.blobFromImage(picture, 1.0, args.size, args.mean))
detections = net.forward()

for _, _, score, *corners in detections[0, 0]:
    if score > args.confidence:
        left, top, right, bottom = map(int, corners * np.array([width, height, width, height]))
        print(f"{score:.3f} {left} {top} {right} {bottom}")
        cv2.rectangle(picture, (left, top), (right, bottom), (0, 255, 0), 2)
if not cv2.imwrite(args.output, picture):
    parser.error(f"cannot write {args.output}")
