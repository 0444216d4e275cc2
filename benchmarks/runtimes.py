"""OpenVINO and OpenCV as runtimes for `load_exported`, for the benchmarks and the tests."""

import cv2
import numpy as np
import openvino
import torch

from align_det.inference.onnx_model import Session, create_ort_session


def create_openvino_session(content: bytes | openvino.Model, precision: str = "f32") -> Session:
    """Left to itself, it computes in bf16 on a CPU that has that, box coordinates included."""
    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = core.read_model(content) if isinstance(content, bytes) else content
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


def create_opencv_session(content: bytes) -> Session:
    network = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))

    def run(feed):
        network.setInput(feed["images"])
        return network.forward(["boxes", "scores", "classes"])

    return run


RUNTIMES = {"ONNX Runtime": create_ort_session, "OpenVINO": create_openvino_session, "OpenCV": create_opencv_session}
