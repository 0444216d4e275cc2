"""The operators that TensorRT 10.15's ONNX parser supports, from docs/operators.md in onnx/onnx-tensorrt."""

import onnx

# The supported operators that our graphs use. Check a new operator against that list before adding it.
SUPPORTED = set(
    """Abs Add And AveragePool BatchNormalization Cast Clip Concat Conv Cos Div Equal Erf Exp Expand Flatten Floor
    Gather GatherElements GatherND Gemm GlobalAveragePool Greater GreaterOrEqual GridSample HardSigmoid HardSwish
    Identity InstanceNormalization LayerNormalization Less Log MatMul Max MaxPool Min Mul Neg Not Or Pad Pow
    ReduceMax ReduceMean ReduceSum Relu Reshape Resize Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tile TopK
    Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
RESIZE_COORDINATE_MODES = {b"half_pixel", b"pytorch_half_pixel", b"asymmetric", b"align_corners"}


def find_unsupported_nodes(model):
    """Return the nodes whose operator or attributes TensorRT does not support."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def is_accepted(node):
        options = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "Resize":
            return (
                not options.get("antialias")
                and options.get("mode", b"nearest") in (b"nearest", b"linear")
                and options.get("coordinate_transformation_mode", b"half_pixel") in RESIZE_COORDINATE_MODES
            )
        if node.op_type == "TopK":
            return options.get("sorted", 1) == 1 and onnx.numpy_helper.to_array(constants[node.input[1]]).item() < 3840
        if node.op_type.startswith("Reduce") or node.op_type.lower().endswith("squeeze"):
            return all(axes in constants for axes in node.input[1:])
        return set(options.get("dilations", [1])) == {1} if node.op_type.endswith("Pool") else True

    return [node for node in model.graph.node if node.op_type not in SUPPORTED or not is_accepted(node)]
