"""One module per annotation format.

`find_splits` recognizes a format's standard layouts, and `search_splits` searches the whole directory tree. Both return
an empty dict for a source in another format. `UNUSED_REASONS` explains unused images and unused label files.
"""

from align_det.data.formats import coco, crowdhuman, cvat, labelme, voc, yolo

FILE_FORMATS = {"coco": coco, "voc": voc, "yolo": yolo, "crowdhuman": crowdhuman, "labelme": labelme, "cvat": cvat}
