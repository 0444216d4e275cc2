"""The official implementations' detections, reproduced on the device in fp32."""

import torch

from align_det.engine.precision import Precision
from benchmarks.check_gpu.workspace import Workspace
from tests.helpers import assert_same_detections, build_loaded_model, build_official_checkpoint, load_golden

_FIELDS = ("boxes", "scores", "classes")
# By golden directory: the config, and the key of one field of one image's detections.
_MODELS = {
    "tood": ("tood_R50_1x", "det_{field}_{index}"),
    "ota": ("ota_fcos_R50_1x", "det_{field}_{index}"),
    "consistent_teacher": ("consistent_teacher_R50_10pct", "teacher.{index}.{field}"),
    "rank_detr": ("rank_detr_R50_12ep", "det_{field}_{index}"),
}
_CLIPPED = ("ota", "rank_detr")  # their official code clips the boxes to the image


def check_golden_detections(workspace: Workspace) -> str:
    precision, num_detections = Precision(torch.device(workspace.device), "fp32"), 0
    for method, (config, key) in _MODELS.items():
        print(method, flush=True)
        values = load_golden(f"{method}/model")
        model = (
            build_loaded_model(config, build_official_checkpoint(method), workspace.make_directory())
            .to(precision.device)
            .eval()
        )
        images = values["images"] if "images" in values else [values[x] for x in values if x.startswith("image_")]
        images = [image.flip(-1) if model.input_format == "BGR" else image for image in images]
        samples = [{"image": image.permute(2, 0, 1)} for image in images]
        with torch.no_grad(), precision.kernel_context():
            results = [x["instances"] for x in model(samples)] if method in _CLIPPED else model.predict(samples)
        for index, instances in enumerate(results):
            boxes, scores, classes = (values[key.format(field=field, index=index)] for field in _FIELDS)
            assert_same_detections(instances.to("cpu"), boxes, scores, classes.long())
            num_detections += len(boxes)
    return f"{num_detections} detections of {len(_MODELS)} models, within 0.02 pixels and 0.0001 in score"
